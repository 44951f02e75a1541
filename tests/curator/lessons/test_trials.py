import itertools

import pytest

from benchmarks.placebos import USEFUL, USELESS, SimulatedReplayer, kept_lessons
from curator.evaluation.intervals import chance_of
from curator.lessons.scenarios import divide
from curator.lessons.trials import CONFIRMING, Trials
from replay.branching.lessons import Lesson
from replay.errors import BadInput
from replay.progress import Progress
from replay.protocols import Task

NAMES = [f"s{number}" for number in range(16)]


@pytest.mark.parametrize("gains", [[1] * 5, [8, 8, -8, 0], [3, -1, 2, 5, -4, 1], [0, 0], [-2]])
def test_the_chance_is_that_of_flipping_a_coin_for_each_scenario(gains):
    totals = [sum(signed) for signed in itertools.product(*((gain, -gain) for gain in gains))]
    assert chance_of(gains) == pytest.approx(sum(total >= sum(gains) for total in totals) / len(totals))


@pytest.mark.parametrize("repeats", [True, False])
async def test_useless_lessons_are_kept_no_more_often_than_the_docs_say(repeats):
    kept = [await kept_lessons(world, 16, USELESS, repeats=repeats) for world in range(25)]
    assert sum(map(len, kept)) <= CONFIRMING * len(kept) * len(USELESS)


@pytest.mark.parametrize(("repeats", "scenarios"), [(True, 60), (False, 24)])
async def test_a_useful_lesson_is_kept_among_useless_ones(repeats, scenarios):
    kept = [await kept_lessons(world, scenarios, [*USELESS[:2], USEFUL], repeats=repeats) for world in range(5)]
    assert kept.count({USEFUL}) >= 4


def test_scenarios_that_chose_a_lesson_never_confirm_it():
    first = divide(NAMES, played=NAMES, sources=NAMES[:8])
    assert sorted(first.choosing + first.confirming) == sorted(NAMES)
    assert len(set(first.confirming) & set(NAMES[:8])) == len(first.confirming) / 2
    assert set(divide(NAMES, validation=first.choosing, used=first.choosing).confirming) == set(first.confirming)
    with pytest.raises(BadInput, match="too few scenarios to confirm"):
        divide(NAMES, used=NAMES[4:])


async def test_luck_is_not_taken_for_harm():
    tasks = [Task(f"t{number}", "Do it.", scenario=f"s{number}") for number in range(600)]
    trials = Trials(SimulatedReplayer(0, repeats=False), tasks, [], 1, Progress())
    harm = (await trials.gain(tasks, [], [Lesson(text=USELESS[0])])).on_passing
    assert harm.tasks > 100 and harm.interval[0] < 0 < harm.interval[1]
