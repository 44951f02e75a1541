"""Label failures, and train a curator on live replay."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from actor_rl.trainer.metrics_log import Metrics, check_trackers
from curator.curators.from_settings import CuratorModel, find_curator
from curator.curators.protocol import CuratorSettings
from curator.jobs.actor_setup import ActorSetup, recorded_setup, setup_for
from curator.jobs.job import Job
from curator.jobs.resolver import curator_for
from curator.jobs.reuse import labels_for
from curator.repair.earlier import reused_in
from curator.repair.rows import failed_ids
from curator.starter.teacher import ScriptedTeacher, names_scripted
from curator.training.folder import training_folder
from curator.training.label_files import Manifest
from curator.training.labelling import TEACHER_TEMPERATURE, LabelConfig, Teacher, label
from curator.training.recipes import GrpoConfig
from curator.training.scoring import RepairScorer
from replay.errors import BadInput
from replay.protocols import Facts
from replay.records import Trajectory
from replay.settings.layers import Layers, Source
from replay.store.output_folder import require_same
from replay.store.run import read_run, write_run
from replay.worlds.splits import training_tasks, untrainable_tasks


async def label_failures(job: Job, actor: str | None = None) -> tuple[Manifest, list[str]]:
    """`actor` is the actor's name in the run. Also returns why work was quarantined."""
    given = job.chosen.read(LabelConfig)
    setup, config = setup_for(folder := Path(given.out), LabelConfig, job.chosen, tasks=given.tasks)
    setup = ActorSetup(config, actor) if actor else setup
    task_ids = training_tasks(setup.tasks, config.tasks, include_held_out=config.include_held_out)
    scenarios = {task_id: setup.tasks.scenario(task_id) for task_id in task_ids}
    # For a trainer on a machine that lacks the world.
    held_out = untrainable_tasks(setup.tasks) if config.include_held_out else ()
    model = None if is_scripted(config.teacher, setup) else _sampled(config.teacher, setup)
    learner = config.student and _sampled(config.student, setup)
    with write_run(folder) as run:
        setup.bind(run)
        async with (
            setup.replayer(run, job.engine) as replayer,
            _teacher(model, config.seed) as teacher,
            _teacher(learner, config.seed) if learner else nullcontext() as student,
        ):
            labelled = await label(replayer, teacher, config, scenarios, job.progress, student, held_out)
        job.progress.reused.update(reused_in(run))
        return labelled


def is_scripted(settings: CuratorSettings, setup: ActorSetup) -> bool:
    """Refuses the scripted teacher for tasks that it does not know."""
    scripted = names_scripted(settings.name, settings.url)
    if scripted and not setup.is_starter:
        raise BadInput(
            "the scripted teacher knows only the starter tasks. Give --teacher, with --teacher-url for a server."
        )
    return scripted


def _sampled(settings: CuratorSettings, setup: ActorSetup) -> CuratorModel:
    chosen = Layers.of(settings).add(Source.COMMAND, {"temperature": TEACHER_TEMPERATURE})
    setup.warn_if_out_of_depth(model := find_curator(curator_for(setup.settings.engine, chosen)))
    return model


@asynccontextmanager
async def _teacher(model: CuratorModel | None, seed: int) -> AsyncIterator[Teacher]:
    if model is None:
        name = ScriptedTeacher.name
        yield Teacher(name, ScriptedTeacher(seed), {"teacher": name, "seed": seed}, CuratorSettings(name=name))
        return
    async with model.open() as curator:
        yield Teacher(model.settings.name, curator, model.facts(), model.settings)


async def train_by_grpo(job: Job) -> list[Metrics]:
    """On the failures in the label folders, each replayed by the actor that made it."""
    config = job.chosen.read(GrpoConfig)
    labels = labels_for(config)
    start = find_curator(labels.curator(config.curator))
    check_trackers(config.train.trackers)
    actors: list[tuple[ActorSetup, list[Trajectory]]] = []
    for folder, manifest in labels.manifests.items():
        with read_run(folder) as run:
            for name, entry in run.header.actors.items():
                failed = [t for t in map(run.find, failed_ids(run, name)) if t.steps and t.task_id in manifest.tasks]
                actors.append((setup := recorded_setup(folder, name, entry, job.chosen), failed))
                now, first = (_engine_facts(own) for own in (setup, actors[0][0]))
                require_same(folder, "another engine than the first labels", now, first, "Train on them apart.")
    if not (count := sum(len(failed) for _, failed in actors)):
        raise BadInput("the labels hold no failure to train on")

    async with AsyncExitStack() as stack:
        job = replace(job, engine=await stack.enter_async_context(job.engine_of(actors[0][0])))
        from actor_rl.trainer.loop import CHECKPOINT
        from curator.training.grpo import Failure, train_grpo
        from curator.training.lineage import Lineage

        arguments = {"seed": config.seed} | config.train.facts("train")
        lineage = Lineage("grpo", start, labels, arguments, config.system, start.system, count)
        stack.enter_context(training_folder(Path(config.out), lineage.facts, CHECKPOINT))
        failures: list[Failure] = []
        for number, (setup, failed) in enumerate(actors, start=1):
            run = stack.enter_context(write_run(Path(config.out, "replays", str(number))))
            setup.meter = actors[0][0].meter
            setup.bind(run)
            replayer = await stack.enter_async_context(setup.replayer(run, job.engine))
            scorer = RepairScorer(replayer, config.train.baseline, config.train.early_stop)
            failures += [Failure(trajectory, scorer) for trajectory in failed]
        return await train_grpo(config, lineage, failures, job.progress)


def _engine_facts(setup: ActorSetup) -> Facts:
    return {key: value for key, value in setup.facts.items() if key.startswith("engine.")}
