"""Train a curator: on labels, or on live replay."""

import logging
from contextlib import AsyncExitStack, ExitStack
from dataclasses import replace
from pathlib import Path

from actor_rl.recipe import CHECKPOINT
from actor_rl.trainer.metrics_log import Metrics, check_trackers
from curator.commands.proven import sieve_of
from curator.curators.protocol import GENERAL_PROMPTS
from curator.plan.choices import Choices
from curator.plan.configs import RecordedPlan
from curator.plan.runs import RunPlan
from curator.repair.proven import Admission, describe_left_out
from curator.repair.rows import failed_ids
from curator.session.actor_setup import ActorSetup, recorded_setup
from curator.session.session import Session
from curator.training.folder import training_folder
from curator.training.held_out import untrainable
from curator.training.label_files import Labels, find_labels
from curator.training.recipes import DpoConfig, GrpoConfig, SftConfig
from curator.training.run_labels import labels_of_run
from curator.training.scoring import RepairScorer
from curator.worlds import find_tasks
from replay.errors import BadInput, Fatal
from replay.progress import Progress
from replay.protocols import Facts
from replay.records import Trajectory
from replay.settings.loader import Table
from replay.store.output_folder import require_same
from replay.store.run import HEADER, read_run, write_run
from replay.worlds.footprint import Ledger
from replay.worlds.splits import INSIST, TRAINED_ON

log = logging.getLogger(__name__)


def train_offline(config: SftConfig | DpoConfig, progress: Progress) -> Path:
    """By SFT or DPO. Returns the adapter's folder."""
    labels = labels_for(config)
    from curator.training.offline import train_dpo, train_sft

    return train_dpo(config, labels, progress) if isinstance(config, DpoConfig) else train_sft(config, labels, progress)


async def train_by_grpo(plan: RecordedPlan[GrpoConfig], session: Session) -> list[Metrics]:
    """On the failures in the label folders, each replayed by the actor that made it."""
    config = plan.settings
    labels = labels_for(config)
    start = labels.curator(config.curator)
    check_trackers(config.train.trackers)
    actors: list[tuple[ActorSetup, list[Trajectory]]] = []
    for folder, manifest in labels.manifests.items():
        with read_run(folder) as run:
            for name, entry in run.header.actors.items():
                failed = [t for t in map(run.find, failed_ids(run, name)) if t.steps and t.task_id in manifest.tasks]
                actors.append((setup := recorded_setup(plan.actor(folder, name, entry), folder, entry), failed))
                Ledger(folder, setup.settings.engine).require_playable()
                now, first = (_engine_facts(own) for own in (setup, actors[0][0]))
                require_same(folder, "another engine than the first labels", now, first, "Train on them apart.")
    if not (count := sum(len(failed) for _, failed in actors)):
        raise BadInput("the labels hold no failure to train on")

    async with AsyncExitStack() as stack:
        await stack.enter_async_context(session.engine(actors[0][0]))
        from curator.training.grpo import Failure, train_grpo
        from curator.training.lineage import Lineage

        arguments = {"seed": config.seed} | config.train.facts("train")
        lineage = Lineage("grpo", start, labels, arguments, config.system, start.system, count)
        stack.enter_context(training_folder(Path(config.out), lineage.facts, CHECKPOINT))
        failures: list[Failure] = []
        for number, (setup, failed) in enumerate(actors, start=1):
            run = stack.enter_context(write_run(Path(config.out, "replays", str(number))))
            setup.bind(run)
            replayer = await stack.enter_async_context(session.replayer(setup, run))
            scorer = RepairScorer(replayer, config.train.baseline, config.train.early_stop)
            failures += [Failure(trajectory, scorer) for trajectory in failed]
        return await train_grpo(config, lineage, failures, session.progress)


def _engine_facts(setup: ActorSetup) -> Facts:
    return {key: value for key, value in setup.facts.items() if key.startswith("engine.")}


def labels_for(config: SftConfig | DpoConfig | GrpoConfig) -> Labels:
    chosen = Choices.of(config)

    def derive(folder: Path) -> Labels:
        with read_run(folder) as run:
            sieve, tasks = sieve_of(RunPlan(run, chosen), Admission(held_out=config.include_held_out))
            labels = labels_of_run(sieve, tasks.scenario)
            if not labels.manifests[folder].tasks and sieve.left_out:
                raise _only_held_out(folder)
            if sieve.left_out:
                log.info(
                    "%s:%s", folder, describe_left_out(sieve.left_out).replace("--include-held-out", "include_held_out")
                )
            return labels

    labels = find_labels(config.labels, derive)
    for folder in () if config.include_held_out else labels.manifests.keys() - labels.derived.keys():
        labels = _without_held_out(labels, folder, chosen)
    return replace(labels, prompts=_prompts_of(labels, chosen))


def _prompts_of(labels: Labels, chosen: Choices) -> Table:
    """Those that `repair` uses on the same failures. Labels of several kinds of world get the general ones."""
    found = []
    for folder in labels.manifests:
        if (folder / HEADER).is_file():
            with read_run(folder) as run:
                found += [RunPlan(run, chosen).curator_prompts] if run.header.actors else []
    return GENERAL_PROMPTS if any(own != found[0] for own in found) else next(iter(found), {})


def _without_held_out(labels: Labels, folder: Path, chosen: Choices) -> Labels:
    """A task may have been moved to another split since it was labelled, and earlier releases labelled any task."""
    manifest = labels.manifests[folder]
    with ExitStack() as stack:
        try:
            run = stack.enter_context(read_run(folder))
            tasks = find_tasks(RunPlan(run, chosen).engine) if run.header.actors else None
        except (BadInput, Fatal):
            tasks = None  # SFT and DPO need no world, so labels may be taken to a machine that lacks it.
        held = (untrainable(run, tasks) if tasks else set(manifest.held_out)).intersection(manifest.tasks)
    if not held:
        return labels
    if len(held) == len(manifest.tasks):
        raise _only_held_out(folder)
    log.info("%s: Left out: %d task(s) that are held out, or are for validation.", folder, len(held))
    return labels.without(folder, held, set(map(tasks.scenario, held & tasks.task_ids())) if tasks else ())


def _only_held_out(folder: Path) -> BadInput:
    return BadInput(f"{folder} has only Dev, validation or other held-out tasks. {TRAINED_ON} {INSIST}")
