"""Evidence from other scenarios, for a failure that has no pass to be compared with.

Say that some failure was mended by writing `!=`, and that every task which says "not" passed with a `!=`. A failure
whose task says "not", and which lacks `!=`, then makes that mistake too.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from curator.report.code_mistakes import Line, lines_of, tokens_of
from curator.report.mistakes import Mistake
from replay.records import Step, Trajectory, scenario_of

_READ_WORDS, _LEAST_SCENARIOS = 100, 2


@dataclass(frozen=True)
class _Change:
    """The tokens that mending a line added and removed."""

    added: frozenset[str]
    removed: frozenset[str]


class Cues:
    """Add all passes and mistakes before asking it."""

    def __init__(self) -> None:
        self._passes = defaultdict[str, list[tuple[str, set[str]]]](list)
        """From a phrase to the passes of tasks with it, as their scenarios and their tokens."""
        self._mended = defaultdict[str, dict[_Change, tuple[Mistake, str]]](dict)

    def add_pass(self, opening: Trajectory, steps: Sequence[Step]) -> None:
        passing = scenario_of(opening.task_id, opening.scenario), _written(lines_of(steps))
        for phrase in _phrases(opening):
            self._passes[phrase].append(passing)

    def add_mistake(self, failure: Trajectory, mistake: Mistake) -> None:
        """One that a pass of the same task shows."""
        before, after = frozenset(tokens_of(mistake.before)), frozenset(tokens_of(mistake.after))
        change = _Change(after - before, before - after)
        for phrase in _phrases(failure) if change.added else ():
            self._mended[phrase].setdefault(change, (mistake, failure.task_id))

    def mistakes(self, failure: Trajectory) -> Iterator[tuple[Mistake, str]]:
        """Each with the task whose pass its `after` is from."""
        lines, found = lines_of(failure.steps), set()
        written = _written(lines)
        for phrase in _phrases(failure):
            for change in self._needed.get(phrase, ()):
                mistake, task_id = self._mended[phrase][change]
                if change.added <= written or mistake.key in found:
                    continue
                if places := [line for line in lines if change.removed <= set(line.tokens)]:
                    found.add(mistake.key)
                    line = max(places, key=lambda line: len(set(line.tokens) & set(tokens_of(mistake.before))))
                    yield replace(mistake, step_id=line.step_id, before=line.text), task_id

    @cached_property
    def _needed(self) -> dict[str, list[_Change]]:
        """From a phrase to the changes whose tokens all its passes have."""
        needed = {}
        for phrase, changes in self._mended.items():
            if len({scenario for scenario, _ in self._passes[phrase]}) >= _LEAST_SCENARIOS:
                always = set.intersection(*(written for _, written in self._passes[phrase]))
                needed[phrase] = [change for change in changes if change.added <= always]
        return needed


def _written(lines: Sequence[Line]) -> set[str]:
    return {token for line in lines for token in line.tokens}


def _phrases(trajectory: Trajectory) -> list[str]:
    """Of one word and of two."""
    words = re.findall(r"[^\W\d]+", trajectory.instruction[: 20 * _READ_WORDS].casefold())[:_READ_WORDS]
    return list(dict.fromkeys([*words, *map(" ".join, itertools.pairwise(words))]))
