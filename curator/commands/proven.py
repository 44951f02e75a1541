"""Learn from the proven repairs of a run: as a data set, or by distilling them into an actor."""

import itertools
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, get_args

from actor_rl.trainer.metrics_log import Metrics
from curator.curators.chat_models import Model
from curator.plan.choices import Choices
from curator.plan.configs import plan_distillation
from curator.plan.runs import RunPlan, recorded_actor
from curator.repair.proven import HELD_OUT, Admission, Sieve, describe_left_out
from curator.session.session import Session
from curator.training.datasets import Continuation, Kind, Origin, continuations, trl_rows
from curator.training.held_out import untrainable
from curator.worlds import find_tasks
from replay.episode import Start
from replay.errors import BadInput
from replay.protocols import TaskSet
from replay.settings.schema import ActorSettings
from replay.store.output_folder import write_output
from replay.store.run import HEADER, Run, read_run
from replay.worlds.splits import TRAINED_ON


def sieve_of(plan: RunPlan, admission: Admission) -> tuple[Sieve, TaskSet]:
    """The world is read for its splits and its tools. It is not started."""
    run = plan.run
    if not run.header.actors:
        raise BadInput(f"nothing has been replayed in {run.folder}. Repair it first: curator repair {run.folder}")
    tasks = find_tasks(plan.engine)
    return Sieve(run, () if admission.held_out else untrainable(run, tasks), admission), tasks


class NothingToLearn(BadInput):
    pass


def nothing_to_learn(runs: Sequence[Run], what: str, left_out: Counter[str]) -> BadInput:
    advice = describe_left_out(left_out) or f" See what replay found with: curator report {runs[0].folder}"
    if not any(len(run.rows) for run in runs):
        advice = describe_left_out(left_out) or f" Repair it first: curator repair {runs[0].folder}"
    if HELD_OUT in left_out:
        advice += f" {TRAINED_ON}"
    return NothingToLearn(f"{', '.join(str(run.folder) for run in runs)} holds no {what}.{advice}")


@dataclass(frozen=True)
class Conversations:
    """The conversations of one run that may be trained on."""

    sieve: Sieve
    tasks: TaskSet
    origin: Origin

    def read(self, student: ActorSettings | None = None) -> Iterator[tuple[Continuation, Start, ActorSettings]]:
        """Each with where it starts, as the `student` would see that, or else the actor that played it."""
        recorded = cache(partial(recorded_actor, self.sieve.run))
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


_RUN_FILES = ("run", "trajectories", "branches", "proposals", "rows", "checks", "manifest", "footprint")


@dataclass(frozen=True)
class Distilled:
    final: Path
    conversations: int
    left_out: Counter[str]
    lines: list[Metrics]


async def distil_actor(
    chosen: Choices, session: Session, folders: Sequence[Path], admission: Admission, origin: Origin
) -> Distilled:
    """The plan is made here, since it depends on the first of the runs."""
    if not folders:
        raise BadInput("name at least one run to learn from")
    with ExitStack() as stack:
        runs = [stack.enter_context(read_run(folder)) for folder in folders]
        found = [Conversations(*sieve_of(RunPlan(run, chosen), admission), origin) for run in runs]
        config = plan_distillation(runs[0], chosen).settings
        shown, scenarios = [], set()
        for conversations in found:
            for continuation, start, _ in conversations.read(config.actor):
                shown.append((start, continuation.steps))
                scenarios.add(conversations.tasks.scenario(continuation.trajectory.task_id))
        left_out = sum((conversations.sieve.left_out for conversations in found), Counter[str]())
        if not shown:
            raise nothing_to_learn(runs, f"{found[0].wanted} to learn from", left_out)
    weights = Model(config.actor, "actor").weights
    assert weights
    from curator.training.actor import run_distillation

    lines = await run_distillation(config, weights, shown, scenarios, session.progress)
    return Distilled(Path(config.out, "final"), len(shown), left_out, lines)
