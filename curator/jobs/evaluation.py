"""Evaluate systems on a frozen pool."""

from pathlib import Path

from curator.curators.from_settings import CuratorModel, find_curator
from curator.curators.plugins import OwnCurator
from curator.evaluation.evaluation import SYSTEM_KEYS, EvalConfig, EvaluatedSystem, Evaluation, SystemSettings
from curator.evaluation.pool import Pool, read_pool
from curator.jobs.actor_setup import ActorSetup, recorded_setup
from curator.jobs.curators import is_scripted
from curator.jobs.job import Job
from curator.jobs.resolver import curator_for
from curator.repair.earlier import reused_in
from curator.starter.teacher import ScriptedTeacher
from replay.errors import BadInput
from replay.files import portable_path
from replay.settings.layers import Layers
from replay.store.run import write_run


async def evaluate_systems(job: Job) -> str | None:
    """Returns why the evaluation does not pass its gates, if it does not."""
    config = job.chosen.read(EvalConfig)
    frozen, setups = read_pool(Path(config.pool)), []
    chosen = job.chosen.without("actor") + job.chosen.section("actor").without("name").under("actor")
    for name in _chosen_actors(frozen, config):
        setups.append(recorded_setup(frozen.folder, name, frozen.header.actors[name], chosen))
    systems = [_evaluated(name, settings, setups[0]) for name, settings in config.systems.items()]
    evaluation = Evaluation(config, frozen, systems)

    with write_run(Path(config.out)) as run:
        evaluation.start(run)
        for setup in setups:
            setup.meter = setups[0].meter
            setup.bind(run)
            setup.warn_if_greedy()
        unanswered = await evaluation.propose(run, [setup.name for setup in setups], setups[0].meter, job.progress)
        for setup in setups:
            async with setup.replayer(run, job.engine) as replayer:
                await evaluation.replay(replayer, unanswered, job.progress)
        job.progress.reused.update(reused_in(run))
        return evaluation.finish(run)


def _chosen_actors(frozen: Pool, config: EvalConfig) -> list[str]:
    known, chosen = frozen.header.actors, config.actor.name
    chosen = chosen if not chosen or chosen in known else portable_path(chosen)
    for name in (*config.actors, *([chosen] if chosen else [])):
        if name not in known:
            raise BadInput(f"{frozen.folder} has no actor {name!r}. Its actors are: {', '.join(known)}")
    return [chosen] if chosen else list(known)


def _evaluated(name: str, settings: SystemSettings, setup: ActorSetup) -> EvaluatedSystem:
    if not settings.name:
        raise BadInput(f"the system {name!r} needs a `name`: an adapter, a chat model, or a model of its `url`")
    model: CuratorModel | OwnCurator
    if is_scripted(settings, setup):
        model = OwnCurator(ScriptedTeacher(setup.settings.seed))
    else:
        model = find_curator(curator_for(setup.settings.engine, Layers.of(settings).without(*SYSTEM_KEYS)))
    setup.warn_if_out_of_depth(model)
    declared = None
    if settings.trained_on is not None:
        scenarios = {setup.tasks.scenario(task_id) for task_id in setup.tasks.task_ids()}
        others = ",".join(entry for entry in settings.trained_on if entry not in scenarios)
        declared = {
            *settings.trained_on,
            *map(setup.tasks.scenario, setup.tasks.select(others) if others else ()),
        } & scenarios
    return EvaluatedSystem(name, settings, model, declared)
