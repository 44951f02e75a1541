"""Tries lessons by paired episodes, and keeps those that help."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal

from curator.evaluation.intervals import Interval, chance_of, mean_interval
from curator.evaluation.metrics import Metric
from curator.lessons.candidates import Candidate
from replay.branching.lessons import Lesson, LessonFile, LessonPlace
from replay.branching.replayer import Replayer
from replay.branching.scheduling import for_each, together
from replay.episode import derive_seed
from replay.progress import Progress
from replay.protocols import Task
from replay.records import Branch, Value, scenario_of

CHOOSING = 0.25
CONFIRMING = 0.05
"""The most that p may be in each round."""
FEWEST_CHOOSING = 3
FEWEST_CONFIRMING = 5
"""With n scenarios, p is at least 2 ** -n. So no lesson could be confirmed on fewer than five."""
_GAIN = Metric("gain", "gain", -1, 1)

Status = Literal["kept", "no gain", "adds nothing", "not confirmed", "not tried"]


class Change(Value):
    """Of passing, on some tasks."""

    gain: float
    interval: Interval | None
    tasks: int
    pairs: int
    won: int
    lost: int
    worse: list[str]
    """The tasks that lost more pairs than they won."""
    scenarios: int
    chance: float
    """That a lesson which does nothing gains this much over these scenarios."""


class Gain(Change):
    """On the tasks that a lesson applies to."""

    quarantined: int
    """The pairs that are left out, since an episode of theirs has no verdict."""
    on_passing: Change | None
    """Its harm: the change on those of the tasks that pass with no lesson. None if none does."""


class Outcome(Value):
    text: str
    when: list[str]
    written_by: str = ""
    """The model, for a general rule."""
    hints: int
    status: Status
    alone: Gain | None = None
    """On the choosing scenarios, against no lesson."""
    added: Gain | None = None
    """On the confirming scenarios, on top of the lessons that were kept before it."""

    @property
    def lesson(self) -> Lesson:
        return Lesson(text=self.text, when=self.when, written_by=self.written_by)


def reach(lesson: Lesson, tasks: Sequence[Task]) -> int:
    """How many scenarios it applies to."""
    return len({scenario_of(task.id, task.scenario) for task in tasks if lesson.applies_to(task.instruction)})


def can_pass(lesson: Lesson, choosing: Sequence[Task], confirming: Sequence[Task]) -> bool:
    return reach(lesson, choosing) >= FEWEST_CHOOSING and reach(lesson, confirming) >= FEWEST_CONFIRMING


@dataclass
class Trials:
    """`choosing` and `confirming` share no scenario."""

    replayer: Replayer
    choosing: Sequence[Task]
    confirming: Sequence[Task]
    episodes: int
    progress: Progress
    place: LessonPlace = "system"
    faults: dict[tuple[str, int, str | None], str] = field(default_factory=dict)

    async def decide(self, candidates: Sequence[Candidate]) -> list[Outcome]:
        """Each chosen lesson must add to those kept before it, on scenarios that had no say in choosing it."""
        outcomes = await self._choose(candidates)
        chosen = [place for place, outcome in enumerate(outcomes) if outcome.status == "not confirmed"]
        advance = self.progress.stage("Confirming", len(chosen))
        kept: list[Lesson] = []
        for place in chosen:
            lesson = outcomes[place].lesson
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
            about = lesson.model_dump(include={"text", "when", "written_by"})
            outcomes.append(Outcome(**about, hints=candidate.hints, status=status, alone=alone))
        return outcomes

    async def gain(self, tasks: Sequence[Task], before: Sequence[Lesson], after: Sequence[Lesson]) -> Gain | None:
        """On the tasks that get other advice from `after` than from `before`. None if no pair was judged."""
        sides = [LessonFile(lessons=list(lessons), place=self.place) for lessons in (before, after)]
        changes: list[tuple[Task, int]] = []
        unjudged: list[Task] = []
        passing: set[str] = set()

        async def play(task: Task) -> None:
            if sides[0].advice_for(task.instruction) == sides[1].advice_for(task.instruction):
                return
            seeds = self._seeds("lessons", task, self.episodes)
            played = await together(self._trial(task, seed, side) for seed in seeds for side in sides)
            for old, new in zip(played[0::2], played[1::2], strict=True):
                if old.verdict and new.verdict:
                    changes.append((task, new.verdict.passed - old.verdict.passed))
                else:
                    unjudged.append(task)
            if await self._passes_unaided(task):
                passing.add(task.id)

        await for_each(tasks, play, max(1, self.replayer.settings.concurrency // self.episodes))
        if not changes:
            return None
        at_risk = [(task, change) for task, change in changes if task.id in passing]
        harm = _change_of(at_risk) if at_risk else None
        return Gain(**dict(_change_of(changes)), quarantined=len(unjudged), on_passing=harm)

    async def _passes_unaided(self, task: Task) -> bool:
        """By episodes of its own. Had the pairs' episodes chosen these tasks, luck alone would look like harm."""
        seeds = self._seeds("unaided", task, math.ceil(self.episodes / 4))
        played = await together(self._trial(task, seed, LessonFile(lessons=[])) for seed in seeds)
        return all(branch.verdict and branch.verdict.passed for branch in played)

    def _seeds(self, purpose: str, task: Task, count: int) -> list[int]:
        """Seeds that tasks shared could make their luck alike, and the test takes scenarios as independent."""
        return [derive_seed(purpose, task.id, self.replayer.settings.seed, number) for number in range(count)]

    async def _trial(self, task: Task, seed: int, lessons: LessonFile) -> Branch:
        branch = await self.replayer.trial(task, seed, lessons)
        if branch.fault:
            self.faults[task.id, seed, branch.hint] = branch.fault
        return branch


def _change_of(changes: Sequence[tuple[Task, int]]) -> Change:
    """The episodes of a scenario are alike, and may be one episode repeated. So the test gets one value from each."""
    named = [(scenario_of(task.id, task.scenario), change) for task, change in changes]
    by_task, by_scenario = Counter[str](), Counter[str]()
    for (task, change), (scenario, _) in zip(changes, named, strict=True):
        by_task[task.id] += change
        by_scenario[scenario] += change
    values = [change for _, change in changes]
    return Change(
        gain=fmean(values),
        interval=mean_interval(named, _GAIN),
        tasks=len(by_task),
        pairs=len(values),
        won=values.count(1),
        lost=values.count(-1),
        worse=sorted(task_id for task_id, total in by_task.items() if total < 0),
        scenarios=len(by_scenario),
        chance=chance_of(sorted(by_scenario.values())),
    )
