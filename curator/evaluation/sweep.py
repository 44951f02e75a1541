"""The pass rate from every checkpoint of one trajectory."""

from collections.abc import Sequence

from pydantic import BaseModel

from curator.repair.repeats import episode_digest
from replay.branching.replayer import Replayer
from replay.branching.scheduling import for_each, together
from replay.progress import Progress
from replay.records import Branch, Record, Trajectory


class Rate(BaseModel):
    passed: int
    judged: int
    quarantined: int
    distinct: int
    """How many of the judged branches repeat no other."""

    @classmethod
    def of(cls, branches: Sequence[Branch]) -> "Rate":
        verdicts = [branch.verdict.passed for branch in branches if branch.verdict]
        distinct = {episode_digest(branch.trajectory_id, branch) for branch in branches if branch.verdict}
        lost = len(branches) - len(verdicts)
        return cls(passed=sum(verdicts), judged=len(verdicts), quarantined=lost, distinct=len(distinct))


class Point(BaseModel):
    step_id: int
    base: Rate
    hint: Rate | None
    fault: str | None


class Sweep(Record):
    trajectory_id: str
    hint: str | None
    seeds: list[int]
    steps: list[Point]
    last_recoverable: int | None
    """The last checkpoint from which any branch passed."""


async def sweep(
    replayer: Replayer, trajectory: Trajectory, hint: str | None, seeds: Sequence[int], progress: Progress
) -> Sweep:
    points: list[Point] = []
    advance = progress.stage("Sweeping checkpoints", len(trajectory.steps))

    async def measure(step_id: int) -> None:
        sides = (None, hint) if hint else (None,)
        branches = await together(replayer.branch(trajectory, step_id, seed, side) for side in sides for seed in seeds)
        bases, hints = branches[: len(seeds)], branches[len(seeds) :]
        fault = next((branch.fault for branch in branches if branch.fault), None)
        points.append(Point(step_id=step_id, base=Rate.of(bases), hint=Rate.of(hints) if hint else None, fault=fault))
        advance(1)

    await for_each(range(len(trajectory.steps)), measure, max(1, replayer.settings.concurrency // len(seeds)))
    points.sort(key=lambda point: point.step_id)
    recoverable = [point.step_id for point in points if point.base.passed or (point.hint and point.hint.passed)]
    last = max(recoverable, default=None)
    return Sweep(trajectory_id=trajectory.id, hint=hint, seeds=list(seeds), steps=points, last_recoverable=last)
