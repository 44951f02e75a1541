"""What a repaired run is good for afterwards: a data set, a distilled actor, and labels for a curator."""

import itertools
import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, get_args

from actor_rl.trainer.metrics_log import Metrics
from curator.curators.chat_models import Model
from curator.curators.plugins import OWN
from curator.jobs.job import Job
from curator.jobs.resolver import record_of, resolve, run_engine
from curator.jobs.worlds import STARTER, find_tasks
from curator.repair.proven import HELD_OUT, Admission, Sieve, describe_left_out
from curator.training.datasets import Continuation, Kind, Origin, continuations, trl_rows
from curator.training.held_out import untrainable
from curator.training.label_files import Labels, find_labels
from curator.training.recipes import DistilConfig, DpoConfig, GrpoConfig, SftConfig
from curator.training.run_labels import labels_of_run
from replay.episode import Start
from replay.errors import BadInput, Fatal
from replay.protocols import TaskSet
from replay.settings.layers import Layers, Source
from replay.settings.loader import read_toml
from replay.settings.schema import ActorSettings, PlaySettings
from replay.store.output_folder import write_output
from replay.store.run import HEADER, Run, read_run
from replay.worlds.splits import INSIST, TRAINED_ON

log = logging.getLogger(__name__)

_STARTER_RECIPE = Path("configs/starter/distil.toml")
_CONVERSATION = ("prompt", "output_chars", "code_rule", "cut_reply", "reply_suffix", "output_template", "strip_output")
"""The settings that another model takes over from the run's actor, since they shaped what it is to learn from."""


def sieve_of(run: Run, chosen: Layers, admission: Admission) -> tuple[Sieve, TaskSet]:
    """The world is read for its splits and its tools. It is not started."""
    if not run.header.actors:
        raise BadInput(f"nothing has been replayed in {run.folder}. Repair it first: curator repair {run.folder}")
    tasks = find_tasks(run_engine(run, chosen))
    return Sieve(run, () if admission.held_out else untrainable(run, tasks), admission), tasks


def nothing_to_learn(runs: Sequence[Run], what: str, left_out: Counter[str]) -> BadInput:
    advice = describe_left_out(left_out) or f" See what replay found with: curator report {runs[0].folder}"
    if not any(len(run.rows) for run in runs):
        advice = describe_left_out(left_out) or f" Repair it first: curator repair {runs[0].folder}"
    if HELD_OUT in left_out:
        advice += f" {TRAINED_ON}"
    return BadInput(f"{', '.join(str(run.folder) for run in runs)} holds no {what}.{advice}")


@dataclass(frozen=True)
class Conversations:
    """Those that can be learned from one run."""

    sieve: Sieve
    tasks: TaskSet
    origin: Origin

    def read(self, student: ActorSettings | None = None) -> Iterator[tuple[Continuation, Start, ActorSettings]]:
        """Each with where it starts, as the `student` would see that, or else the actor that played it."""
        recorded = cache(lambda name: record_of(self.sieve.run, name)[1].read(PlaySettings).actor)
        for own in continuations(self.sieve, self.origin):
            actor = student or recorded(own.trajectory.actor)
            yield own, own.start(self.tasks.task, actor), actor

    def __post_init__(self) -> None:
        if self.origin not in get_args(Origin):
            raise BadInput(f"conversations come from repairs, passes or both, not {self.origin!r}")

    def rows(self, kind: Kind, *, per_step: bool) -> Iterator[dict[str, Any]]:
        if kind not in ("sft", "preferences"):
            raise BadInput(f"a data set is sft or preferences, not {kind!r}")
        if kind == "preferences" and self.origin != "repairs":
            raise BadInput("an unaided pass has no failing continuation, so preferences come from repairs alone")
        rows = (row for own in self.read() for row in trl_rows(*own, kind, per_step=per_step))
        if (first := next(rows, None)) is None:
            raise nothing_to_learn([self.sieve.run], f"{self.wanted} to learn from", self.sieve.left_out)
        return itertools.chain([first], rows)

    @property
    def wanted(self) -> str:
        return {"repairs": "proven repair", "passes": "unaided pass"}.get(self.origin, "proven repair or pass")


def write_dataset(found: Conversations, kind: Kind, out: Path, *, per_step: bool) -> int:
    """Returns how many rows `out` has."""
    refuse_run_file(out)
    rows, counter = found.rows(kind, per_step=per_step), itertools.count()
    lines = (json.dumps(row).encode() + b"\n" for row, _ in zip(rows, counter, strict=False))
    write_output(out, lines, "dataset")
    return next(counter)


def refuse_run_file(out: Path) -> None:
    """A run's own files may be empty or missing, and are still not to be taken."""
    if (out.resolve().parent / HEADER).is_file() and out.resolve().stem in _RUN_FILES:
        raise BadInput(f"{out} is another kind of file, and stays as it is. Choose a new name.")


_RUN_FILES = ("run", "trajectories", "branches", "proposals", "rows", "checks", "manifest")


async def distil_actor(
    job: Job, folders: Sequence[Path], admission: Admission, origin: Origin
) -> tuple[int, Counter[str], list[Metrics]]:
    """Returns how many conversations it learned from, what it left out, and the metrics."""
    if not folders:
        raise BadInput("name at least one run to learn from")
    with ExitStack() as stack:
        runs = [stack.enter_context(read_run(folder)) for folder in folders]
        found = [Conversations(*sieve_of(run, job.chosen.only("engine"), admission), origin) for run in runs]
        config = _distil_config(runs[0], job.chosen)
        shown, scenarios = [], set()
        for conversations in found:
            for own, start, _ in conversations.read(config.actor):
                shown.append((start, own.steps))
                scenarios.add(conversations.tasks.scenario(own.trajectory.task_id))
        left_out = sum((own.sieve.left_out for own in found), Counter[str]())
        if not shown:
            raise nothing_to_learn(runs, f"{found[0].wanted} to learn from", left_out)
    model = Model(config.actor, "actor")
    model.refuse_mismatches()
    assert model.weights
    from curator.training.actor import run_distillation

    return len(shown), left_out, await run_distillation(config, model.weights, shown, scenarios, job.progress)


def _distil_config(run: Run, chosen: Layers) -> DistilConfig:
    _, record = record_of(run, next(iter(run.header.actors)))
    played, engine = record.section("actor"), run_engine(run, chosen.only("engine"))
    if "name" in chosen.section("actor").given():
        played = played.only(*_CONVERSATION)
    elif (actor := played.read(ActorSettings)).url or actor.name.startswith(OWN):
        raise BadInput(f"{run.folder} was played by {actor.name}, whose weights are not here. Give some as --actor.")
    layers = Layers().add(Source.RUN, {"engine": engine.model_dump(mode="json")}) + chosen
    layers += played.without("vllm", "device", "lessons").under("actor")
    config = resolve(DistilConfig, layers)
    if config.actor.url:
        raise BadInput("an actor is trained from its weights, not behind a server. Leave out --actor-url.")
    provenance = Model(config.actor, "actor").provenance
    if engine.root == STARTER and provenance and provenance.starter:
        return resolve(DistilConfig, layers.add(Source.WORLD, read_toml(_STARTER_RECIPE), str(_STARTER_RECIPE)))
    return config


def labels_for(config: SftConfig | DpoConfig | GrpoConfig) -> Labels:
    chosen = Layers.of(config).only("engine")

    def derive(folder: Path) -> Labels:
        with read_run(folder) as run:
            sieve, tasks = sieve_of(run, chosen, Admission(held_out=config.include_held_out))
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
    return labels


def _without_held_out(labels: Labels, folder: Path, chosen: Layers) -> Labels:
    """A task may have been moved to another split since it was labelled, and earlier releases labelled any task."""
    manifest = labels.manifests[folder]
    with ExitStack() as stack:
        try:
            run = stack.enter_context(read_run(folder))
            tasks = find_tasks(run_engine(run, chosen)) if run.header.actors else None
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
