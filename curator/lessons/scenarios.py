"""Divides the scenarios into those that choose lessons and those that confirm them. No trial has a say in it."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from curator.lessons.trials import FEWEST_CHOOSING, FEWEST_CONFIRMING
from replay.errors import BadInput
from replay.files import digest

FEWEST_SCENARIOS = FEWEST_CHOOSING + FEWEST_CONFIRMING
MOST_CHOOSING_TASKS = 40
MOST_CONFIRMING_TASKS = 100


@dataclass(frozen=True)
class Division:
    choosing: list[str]
    confirming: list[str]


def divide(
    scenarios: Collection[str],
    *,
    validation: Collection[str] = (),
    played: Collection[str] = (),
    sources: Collection[str] = (),
    used: Collection[str] = (),
) -> Division:
    """`sources` gave hints. Those of a confirming scenario are dropped, so unplayed scenarios confirm first.

    `used` are those that the user's lessons came from or were chosen on. They never confirm.
    """
    if len(scenarios) < FEWEST_SCENARIOS:
        raise BadInput(
            f"there are too few scenarios to test a lesson: {len(scenarios)} that are not held out, where it takes "
            f"{FEWEST_CHOOSING} to choose one and {FEWEST_CONFIRMING} others to confirm it. More episodes of one "
            "scenario are no substitute. Add tasks of other scenarios, or write the file of lessons yourself."
        )
    unused = sorted(set(scenarios).difference(used), key=digest)
    if len(unused) < FEWEST_CONFIRMING:
        raise BadInput(
            f"there are too few scenarios to confirm the lessons of --lessons: it takes {FEWEST_CONFIRMING} that did "
            f"not choose them, and there are {len(unused)}. Add tasks of other scenarios, or leave out --lessons."
        )
    fresh = [name for name in unused if name in validation or (name not in played and name not in sources)]
    fresh.sort(key=lambda name: name not in validation)
    others = sorted(set(unused).difference(fresh), key=digest)
    # Both sides get their share of the sources: where the actor failed, any change looks like a gain.
    kinds = [name for name in others if name not in sources], [name for name in others if name in sources]
    place = {name: rank / len(kind) for kind in kinds for rank, name in enumerate(kind, start=1)}
    order = [*fresh, *sorted(place, key=place.__getitem__)]
    count = min(math.ceil(len(scenarios) * FEWEST_CONFIRMING / FEWEST_SCENARIOS), MOST_CONFIRMING_TASKS)
    return Division(choosing=sorted(set(scenarios).difference(order[:count]), key=digest), confirming=order[:count])


def spread(scenarios: Sequence[str], tasks: Mapping[str, Sequence[str]], most: int | None) -> list[str]:
    """Each scenario gives one of its `tasks` before any gives a second."""
    rounds = itertools.zip_longest(*(sorted(tasks[name], key=digest) for name in scenarios))
    return sorted([task_id for taken in rounds for task_id in taken if task_id is not None][:most])
