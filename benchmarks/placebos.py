"""How often `curator lessons` keeps a useless lesson, and a useful one: python -m benchmarks.placebos

The division of the scenarios and the trials are the command's own. The actor is simulated.
docs/reference/results.md has the method.
"""

import asyncio
import itertools
import random
from dataclasses import dataclass, field
from typing import cast

from benchmarks.study import write_results
from curator.lessons.candidates import Candidate
from curator.lessons.scenarios import divide
from curator.lessons.trials import Trials
from replay.branching.lessons import Lesson, LessonFile
from replay.branching.replayer import Replayer
from replay.progress import Progress
from replay.protocols import Task
from replay.records import Branch, Verdict
from replay.settings.schema import PlaySettings

RESULTS = "results/actor/placebos.json"
WORLDS = 200
USELESS = [f"My favourite colour is {colour}." for colour in ("red", "green", "blue", "grey", "pink", "black")]
USEFUL = "Read every page."
_TASKS, _EPISODES, _GAIN = 2, 4, 0.4
_BRANCHES = {
    passed: Branch(
        trajectory_id="t", identity="i", step_id=0, seed=0, hint=None, steps=[], verdict=Verdict(passed=passed, score=0)
    )
    for passed in (False, True)
}


@dataclass
class SimulatedReplayer:
    """An actor that `repeats` has one outcome for each scenario and advice, whatever the task and the seed."""

    world: int
    repeats: bool
    settings: PlaySettings = field(default_factory=PlaySettings)

    def passes(self, scenario: str, episode: object, advice: str | None) -> bool:
        chance = self._draw(scenario) * (1 - _GAIN) + (_GAIN if USEFUL in (advice or "") else 0)
        return self._draw(scenario, advice, None if self.repeats else episode) < chance

    async def trial(self, task: Task, seed: int, lessons: LessonFile) -> Branch:
        advice = " ".join(lesson.text for lesson in lessons.lessons) or None
        return _BRANCHES[self.passes(str(task.scenario), seed, advice)]

    def _draw(self, *key: object) -> float:
        return random.Random(repr((self.world, key))).random()


async def kept_lessons(world: int, scenarios: int, texts: list[str], *, repeats: bool) -> set[str]:
    """As in a run, the scenarios in which a first episode failed are the sources of hints."""
    replayer = SimulatedReplayer(world, repeats)
    names = [f"scenario {number}" for number in range(scenarios)]
    division = divide(names, played=names, sources=[name for name in names if not replayer.passes(name, "run", None)])
    choosing, confirming = (_tasks(part) for part in (division.choosing, division.confirming))
    trials = Trials(cast("Replayer", replayer), choosing, confirming, _EPISODES, Progress())
    outcomes = await trials.decide([Candidate(Lesson(text=text)) for text in texts])
    return {outcome.text for outcome in outcomes if outcome.status == "kept"}


def _tasks(scenarios: list[str]) -> list[Task]:
    return [Task(f"{name}/{number}", "Do it.", scenario=name) for name in scenarios for number in range(_TASKS)]


async def simulate(worlds: int, scenarios: int, *, repeats: bool) -> dict[str, float]:
    """The share of each kind of lesson that was kept."""
    alone = [await kept_lessons(world, scenarios, USELESS, repeats=repeats) for world in range(worlds)]
    mixed = [await kept_lessons(world, scenarios, [*USELESS, USEFUL], repeats=repeats) for world in range(worlds)]
    return {
        "useless": sum(map(len, alone)) / (worlds * len(USELESS)),
        "useless beside the useful": sum(len(kept - {USEFUL}) for kept in mixed) / (worlds * len(USELESS)),
        "useful": sum(USEFUL in kept for kept in mixed) / worlds,
    }


async def main() -> None:
    figures = []
    for scenarios, repeats in itertools.product((8, 32), (True, False)):
        shares = await simulate(WORLDS, scenarios, repeats=repeats)
        figures.append({"scenarios": scenarios, "repeats": repeats, "worlds": WORLDS, **shares})
        print(figures[-1], flush=True)
    write_results(RESULTS, "simulation", figures)


if __name__ == "__main__":
    asyncio.run(main())
