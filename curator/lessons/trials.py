"""Tries lessons by paired episodes, and keeps those that help.

A lesson joins the task as a hint at step 0 would. So a trial is a branch from there, which a run stores and shares.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal

from curator.evaluation.intervals import Interval, chance_of, mean_interval
from curator.evaluation.metrics import Metric
from curator.lessons.candidates import Candidate
from replay.branching.lessons import Lesson, advice_for
from replay.branching.replayer import Replayer
from replay.branching.scheduling import for_each, together
from replay.episode import derive_seed
from replay.progress import Progress
from replay.records import Branch, Trajectory, Value, scenario_of

CHOOSING = 0.25
CONFIRMING = 0.05
"""The most that p may be in each round."""
FEWEST_CHOOSING = 3
FEWEST_CONFIRMING = 5
"""With n scenarios, p is at least 2 ** -n. So no lesson could be confirmed on fewer than five."""
_GAIN = Metric("gain", "gain", -1, 1)

Status = Literal["kept", "no gain", "adds nothing", "not confirmed", "not tried"]


class Gain(Value):
    """Of passing, on the tasks that a lesson applies to."""

    gain: float
    interval: Interval | None
    tasks: int
    pairs: int
    won: int
    lost: int
    quarantined: int
    """The pairs that are left out, since an episode of theirs has no verdict."""
    scenarios: int
    chance: float
    """That a lesson which does nothing gains this much over these scenarios."""


class Outcome(Value):
    text: str
    when: list[str]
    hints: int
    status: Status
    alone: Gain | None = None
    """On the choosing scenarios, against no lesson."""
    added: Gain | None = None
    """On the confirming scenarios, on top of the lessons that were kept before it."""


def reach(lesson: Lesson, openings: Sequence[Trajectory]) -> int:
    """How many scenarios it applies to."""
    return len({scenario_of(t.task_id, t.scenario) for t in openings if lesson.applies_to(t.instruction)})


def can_pass(lesson: Lesson, choosing: Sequence[Trajectory], confirming: Sequence[Trajectory]) -> bool:
    return reach(lesson, choosing) >= FEWEST_CHOOSING and reach(lesson, confirming) >= FEWEST_CONFIRMING


@dataclass
class Trials:
    """`choosing` and `confirming` are trajectories with no steps, one for each task. They share no scenario."""

    replayer: Replayer
    choosing: Sequence[Trajectory]
    confirming: Sequence[Trajectory]
    episodes: int
    progress: Progress
    faults: dict[tuple[str, int, str | None], str] = field(default_factory=dict)

    async def decide(self, candidates: Sequence[Candidate]) -> list[Outcome]:
        """Each chosen lesson must add to those kept before it, on scenarios that had no say in choosing it."""
        outcomes = await self._choose(candidates)
        chosen = [place for place, outcome in enumerate(outcomes) if outcome.status == "not confirmed"]
        advance = self.progress.stage("Confirming", len(chosen))
        kept: list[Lesson] = []
        for place in chosen:
            lesson = Lesson(text=outcomes[place].text, when=outcomes[place].when)
            added = await self.gain(self.confirming, kept, [*kept, lesson])
            status: Status = "not confirmed" if added else "not tried"
            if added and added.chance <= CONFIRMING:
                status = "kept"
                kept.append(lesson)
            outcomes[place] = outcomes[place].model_copy(update={"added": added, "status": status})
            advance(1)
        return outcomes

    async def _choose(self, candidates: Sequence[Candidate]) -> list[Outcome]:
        """Each is tried alone. Then, from the clearest gain down, each must add to those that are chosen so far."""
        advance = self.progress.stage("Trying lessons", len(candidates))
        tried: list[tuple[Candidate, Gain | None]] = []
        for candidate in candidates:
            triable = can_pass(candidate.lesson, self.choosing, self.confirming)
            tried.append((candidate, await self.gain(self.choosing, [], [candidate.lesson]) if triable else None))
            advance(1)
        tried.sort(key=lambda pair: (pair[1].chance, -pair[1].gain) if pair[1] else (2, 0))
        chosen: list[Lesson] = []
        outcomes = []
        for candidate, alone in tried:
            lesson = candidate.lesson
            status: Status = "no gain" if alone else "not tried"
            if alone and alone.chance <= CHOOSING:
                on_top = await self.gain(self.choosing, chosen, [*chosen, lesson]) if chosen else alone
                status = "not confirmed" if on_top and on_top.chance <= CHOOSING else "adds nothing"
            if status == "not confirmed":
                chosen.append(lesson)
            outcomes.append(
                Outcome(text=lesson.text, when=lesson.when, hints=candidate.hints, status=status, alone=alone)
            )
        return outcomes

    async def gain(
        self, openings: Sequence[Trajectory], before: Sequence[Lesson], after: Sequence[Lesson]
    ) -> Gain | None:
        """On the tasks that get other advice from `after` than from `before`. None if no pair was judged."""
        settings = self.replayer.settings
        changes: list[tuple[Trajectory, int]] = []
        unjudged: list[Trajectory] = []

        async def play(opening: Trajectory) -> None:
            # Seeds that tasks shared could make their luck alike, and the test takes scenarios as independent.
            seeds = [derive_seed("lessons", opening.task_id, settings.seed, n) for n in range(self.episodes)]
            sides = [advice_for(lessons, opening.instruction) for lessons in (before, after)]
            if sides[0] != sides[1]:
                played = await together(self._branch(opening, seed, side) for seed in seeds for side in sides)
                for old, new in zip(played[0::2], played[1::2], strict=True):
                    if old.verdict and new.verdict:
                        changes.append((opening, new.verdict.passed - old.verdict.passed))
                    else:
                        unjudged.append(opening)

        await for_each(openings, play, max(1, settings.concurrency // self.episodes))
        return _gain_of(changes, len(unjudged)) if changes else None

    async def _branch(self, opening: Trajectory, seed: int, advice: str | None) -> Branch:
        branch = await self.replayer.branch(opening, 0, seed, advice)
        if branch.fault:
            self.faults[opening.id, seed, advice] = branch.fault
        return branch


def _gain_of(changes: Sequence[tuple[Trajectory, int]], quarantined: int) -> Gain:
    """The episodes of a scenario are alike, and may be one episode repeated. So the test gets one value from each."""
    named = [(scenario_of(opening.task_id, opening.scenario), change) for opening, change in changes]
    by_scenario = defaultdict[str, list[int]](list)
    for scenario, change in sorted(named):
        by_scenario[scenario].append(change)
    values = [change for _, change in changes]
    return Gain(
        gain=fmean(values),
        interval=mean_interval(named, _GAIN),
        tasks=len({opening.task_id for opening, _ in changes}),
        pairs=len(values),
        won=values.count(1),
        lost=values.count(-1),
        quarantined=quarantined,
        scenarios=len(by_scenario),
        chance=chance_of([sum(scenario_changes) for scenario_changes in by_scenario.values()]),
    )
