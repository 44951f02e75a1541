"""Evaluate systems on a frozen pool."""

from pathlib import Path

from curator.commands.check import check_before_paying
from curator.commands.scripts import is_script, script_of
from curator.commands.stored_runs import with_outside
from curator.curators.from_settings import CuratorModel
from curator.curators.plugins import OwnCurator, SingleHint
from curator.curators.protocol import CuratorSettings
from curator.evaluation.evaluation import SYSTEM_KEYS, EvalConfig, EvaluatedSystem, Evaluation, SystemSettings
from curator.evaluation.pool import Pool, read_pool
from curator.plan.configs import RecordedPlan
from curator.plan.resolver import curator_in
from curator.repair.rows import failed_ids
from curator.session.actor_setup import ActorSetup, recorded_setup
from curator.session.session import Session
from replay.errors import BadInput
from replay.files import portable_path
from replay.store.run import ActorEntry, read_run
from replay.worlds.footprint import FILE, Ledger, joint_footprint, write_footprint


async def evaluate_systems(plan: RecordedPlan[EvalConfig], session: Session) -> str | None:
    """Returns why the evaluation does not pass its gates, if it does not."""
    config = plan.settings
    out = Path(config.out)
    frozen, setups = read_pool(Path(config.pool)), []
    for name in _chosen_actors(frozen, config):
        entry = _remembering(out, name, frozen.header.actors[name])
        setups.append(recorded_setup(plan.actor(frozen.folder, name, entry), frozen.folder, entry))
        # Once it has begun, the evaluation knows better than the pool which files the world writes.
        Ledger(out if (out / FILE).exists() else frozen.folder, setups[-1].settings.engine).require_playable()
    systems = [_evaluated(name, settings, setups[0]) for name, settings in config.systems.items()]
    evaluation = Evaluation(config, frozen, systems)

    with session.write_run(out) as run:
        evaluation.start(run)
        write_footprint(out, joint_footprint([frozen.folder]))
        for setup in setups:
            setup.bind(run)
            setup.warn_if_greedy()
            await check_before_paying(run, setup.settings, failed_ids(run, setup.name), session.progress)
        unanswered = await evaluation.propose(
            run, [setup.name for setup in setups], session.meter(setups[0].settings), session.progress
        )
        for setup in setups:
            async with session.replayer(setup, run) as replayer:
                await evaluation.replay(replayer, unanswered, session.progress)
        return evaluation.finish(run)


def _remembering(out: Path, name: str, pooled: ActorEntry) -> ActorEntry:
    """With the `outside` that an earlier command gave this evaluation."""
    if not (out / FILE).exists():
        return pooled
    with read_run(out) as run:
        engine = run.header.actors.get(name, pooled).settings.get("engine")
    return with_outside(pooled, engine["outside"]) if isinstance(engine, dict) and engine.get("outside") else pooled


def _chosen_actors(frozen: Pool, config: EvalConfig) -> list[str]:
    known, chosen = frozen.header.actors, config.actor.name
    chosen = chosen if not chosen or chosen in known else portable_path(chosen)
    for name in (*config.actors, *([chosen] if chosen else [])):
        if name not in known:
            raise BadInput(f"{frozen.folder} has no actor {name!r}. Its actors are: {', '.join(known)}")
    return [chosen] if chosen else list(known)


def _evaluated(name: str, settings: SystemSettings, setup: ActorSetup) -> EvaluatedSystem:
    if bool(settings.name) == bool(settings.hint):
        kinds = "an adapter, a chat model, or a model of its `url`"
        raise BadInput(f"the system {name!r} needs a `name`: {kinds}. Or give it a `hint`, and no name.")
    model: CuratorModel | OwnCurator
    if settings.hint:
        model = OwnCurator(SingleHint(settings.hint))
    elif is_script(settings):
        model = script_of(settings, setup)
    else:
        model = curator_in(setup.settings.engine, curator_of_system(settings))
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


def curator_of_system(settings: SystemSettings) -> CuratorSettings:
    return CuratorSettings.model_validate(settings.model_dump(exclude_unset=True, exclude=set(SYSTEM_KEYS)))
