"""Sorts the repairs of one failure into SFT examples and DPO pairs, by replay."""

from collections.abc import Sequence
from dataclasses import dataclass

from curator.training.label_files import Example, Preference
from curator.training.rewards import training_seeds
from curator.training.scoring import Score, Trial
from replay.branching.scheduling import together
from replay.branching.utility import exceeds
from replay.records import Repair


@dataclass(frozen=True)
class Sorted:
    examples: list[Example]
    preferences: list[Preference]
    scores: dict[Repair, Score]


class Sorter:
    """An example's U exceeds `meaningful`, and is above 0 under fresh seeds. A failure gives at most `most`."""

    def __init__(self, seed: int, meaningful: float, most: int, count: int = 3) -> None:
        self.seeds, self._fresh = (training_seeds(use, seed, count=count) for use in ("labelling", "confirmation"))
        self._meaningful, self._most = meaningful, most

    async def sort(self, trial: Trial, repairs: Sequence[Repair]) -> Sorted:
        choose = self._first_good if trial.scorer.early_stop else self._best
        good, rivals = await choose(trial, repairs)
        scores, failure = {repair: trial.so_far(repair, self.seeds) for repair in repairs}, trial.trajectory
        examples = [
            Example.of(failure, repair, scores[repair].reward or 0, trial.so_far(repair, self._fresh).reward or 0)
            for repair in good
        ]
        preferences = [
            example.against(repair, reward)
            for example in examples
            for repair in rivals
            if (reward := scores[repair].reward) is not None and not exceeds(reward, 0)
        ]
        return Sorted(examples, preferences, scores)

    async def _best(self, trial: Trial, repairs: Sequence[Repair]) -> tuple[list[Repair], Sequence[Repair]]:
        """Every repair under every seed, and the best first."""
        scores = await together(trial.score(repair, self.seeds) for repair in repairs)
        good: list[Repair] = []
        for repair, score in sorted(zip(repairs, scores, strict=True), key=lambda own: -round(own[1].reward or 0, 9)):
            if not exceeds(score.reward, self._meaningful) or len(good) == self._most:
                break
            if exceeds((await trial.score(repair, self._fresh)).reward, 0):
                good.append(repair)
        return good, repairs

    async def _first_good(self, trial: Trial, repairs: Sequence[Repair]) -> tuple[list[Repair], Sequence[Repair]]:
        """In the order in which they were proposed. A repair whose first HINT fails is a rival, and no example."""
        good: list[Repair] = []
        for repair in repairs:
            if (
                len(good) < self._most
                and trial.might_exceed(repair, self.seeds, self._meaningful)
                and await trial.opens_well(repair, self.seeds)
                and await trial.decide(repair, self.seeds, self._meaningful)
                and await trial.decide(repair, self._fresh, 0)
            ):
                good.append(repair)
        rivals = [repair for repair in repairs if good and not await trial.opens_well(repair, self.seeds)]
        await together(trial.score(repair, self.seeds[:1]) for repair in rivals)
        return good, rivals
