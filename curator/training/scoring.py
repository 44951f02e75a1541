"""What a repair is worth in training, and how few branches it takes to find that out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from curator.repair.leaks import leaks_in
from replay.branching.replayer import BranchKey, Replayer
from replay.branching.scheduling import together
from replay.branching.utility import SCORE_WEIGHT, exceeds, utility, worth
from replay.records import Branch, Pair, Repair, Trajectory, Verdict

HIGHEST = 1 + SCORE_WEIGHT
LOWEST = -HIGHEST

Baseline = Annotated[
    Literal["step", "failure"],
    Field(description="What HINT is measured against: BASE from its own `step`, or the verdict of the `failure`."),
]
EarlyStop = Annotated[bool, Field(description="Stop replaying a repair once its outcome is decided.")]


@dataclass(frozen=True)
class Score:
    reward: float | None
    """U over `pairs`; the lowest reward for a repair that is invalid or cheats; None if a branch is quarantined."""
    pairs: Sequence[Pair] = ()


class RepairScorer:
    def __init__(self, replayer: Replayer, baseline: Baseline = "step", early_stop: bool = False) -> None:
        self.replayer, self.baseline, self.early_stop = replayer, baseline, early_stop
        self.faults: list[str] = []

    async def reward(self, trajectory: Trajectory, repair: Repair | None, seeds: Sequence[int]) -> float | None:
        """With `early_stop`, a repair whose first HINT fails is scored on that seed alone."""
        if repair is None:
            return LOWEST
        trial = Trial(self, trajectory)
        async with self.replayer.checkpoint(trajectory, repair.step_id):
            if self.early_stop:
                first = await trial.score(repair, seeds[:1])
                if not (first.pairs and first.pairs[0].hint and first.pairs[0].hint.passed):
                    return first.reward
            return (await trial.score(repair, seeds)).reward


@dataclass
class Trial:
    """The branches of one failure that have been asked for so far.

    What the run holds from before is not looked at, so that a continued run decides as an undisturbed one does.
    """

    scorer: RepairScorer
    trajectory: Trajectory
    _branches: dict[BranchKey, Branch] = field(default_factory=dict)
    _lost: set[Repair] = field(default_factory=set)

    async def score(self, repair: Repair, seeds: Sequence[int]) -> Score:
        """Under every seed."""
        if not self._leaks(repair):
            await together(self._play(key) for key in self._keys(repair, seeds))
        return self.so_far(repair, seeds)

    async def opens_well(self, repair: Repair, seeds: Sequence[int]) -> bool:
        """Whether its first HINT passes."""
        if not self._leaks(repair):
            await self._play(self._keys(repair, seeds)[0])
        first = self._verdict(self._keys(repair, seeds)[0])
        return bool(first and first.passed)

    def might_exceed(self, repair: Repair, seeds: Sequence[int], threshold: float) -> bool:
        return exceeds(self._bounds(repair, seeds)[1], threshold)

    async def decide(self, repair: Repair, seeds: Sequence[int], threshold: float) -> bool:
        """Whether U under every seed exceeds `threshold`. It plays no branch that could not change the answer."""
        async with self.scorer.replayer.checkpoint(self.trajectory, repair.step_id):
            for key in self._keys(repair, seeds):
                least, most = self._bounds(repair, seeds)
                if self._spoiled(repair, seeds) or exceeds(least, threshold) or not exceeds(most, threshold):
                    break
                await self._play(key)
        return not self._spoiled(repair, seeds) and exceeds(self._bounds(repair, seeds)[0], threshold)

    def so_far(self, repair: Repair, seeds: Sequence[int]) -> Score:
        """Over the seeds of which both sides are known."""
        if spoiled := self._spoiled(repair, seeds):
            return spoiled
        pairs = [pair for pair in self._pairs(repair, seeds) if pair.hint and pair.base]
        return Score(utility(pairs), pairs)

    def _spoiled(self, repair: Repair, seeds: Sequence[int]) -> Score | None:
        played = [self._branches[key] for key in self._keys(repair, seeds) if key in self._branches]
        if fault := next((branch.fault for branch in played if branch.fault), None):
            if repair not in self._lost:
                self._lost.add(repair)
                self.scorer.faults.append(fault)
            return Score(None)
        cheats = self._leaks(repair) or any(branch.flags for branch in played if branch.hint is not None)
        return Score(LOWEST) if cheats else None

    def _bounds(self, repair: Repair, seeds: Sequence[int]) -> tuple[float, float]:
        """The least and the most that U can still come to."""

        def mean(unknown_hint: float, unknown_base: float) -> float:
            return sum(
                (worth(pair.hint) if pair.hint else unknown_hint) - (worth(pair.base) if pair.base else unknown_base)
                for pair in self._pairs(repair, seeds)
            ) / len(seeds)

        return mean(0, HIGHEST), mean(HIGHEST, 0)

    def _pairs(self, repair: Repair, seeds: Sequence[int]) -> list[Pair]:
        at, hint = repair.step_id, repair.repair_hint
        return [Pair(seed=s, hint=self._verdict((at, s, hint)), base=self._verdict((at, s, None))) for s in seeds]

    def _keys(self, repair: Repair, seeds: Sequence[int]) -> list[BranchKey]:
        hints = (repair.repair_hint, None) if self.scorer.baseline == "step" else (repair.repair_hint,)
        return [(repair.step_id, seed, hint) for seed in seeds for hint in hints]

    def _verdict(self, key: BranchKey) -> Verdict | None:
        if key[2] is None and self.scorer.baseline == "failure":
            return self.trajectory.verdict
        return self._branches[key].verdict if key in self._branches else None

    def _leaks(self, repair: Repair) -> bool:
        return leaks_in(self.scorer.replayer.engine, repair.repair_hint, self.trajectory)

    async def _play(self, key: BranchKey) -> None:
        if key not in self._branches:
            self._branches[key] = await self.scorer.replayer.branch(self.trajectory, *key)
