"""Groups proven hints that are alike, and drafts the best of each group, whole, as a lesson. No model is asked."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from curator.report.likeness import NO_GROUP, extend_groups, own_groups, tf_idf
from replay.branching.lessons import Lesson, words_of

_LIKENESS = 0.6
_PHRASE_SIZES = (2, 3)
_COMMON = """a about all also am an and any are as at be been but by can could did do does for from get had has have he
hello her hi him his how i if in is it its like me my need of on or our please she should so some that the their them
then there these they this those to us want was we were what when which who will with would you your s d m t ll ve"""
_COMMON_WORDS = frozenset(_COMMON.split())
"""A phrase of only these says nothing about a task, even if it happens to mark a few."""
_LEAST_SHARE, _LEAST_LEAD = 0.75, 0.4
"""A phrase marks a kind of task if this share of a group's scenarios have it, and that many fewer of all scenarios."""
_READ_CHARS = 2000


@dataclass(frozen=True)
class Hint:
    text: str
    utility: float
    scenario: str
    instruction: str


@dataclass(frozen=True)
class Candidate:
    lesson: Lesson
    hints: int = 0
    """How many it was made from."""


def draft_lessons(hints: Sequence[Hint], instructions: Mapping[str, Sequence[str]] | None = None) -> list[Candidate]:
    """Those that helped in the most scenarios come first.

    With the run's `instructions`, by scenario, a lesson is tied to a phrase that marks its tasks, if one does.
    """
    said = defaultdict[str, list[Hint]](list)
    for hint in hints:
        said[hint.text].append(hint)
    if not said:
        return []
    texts, labels = sorted(said), np.full(len(said), NO_GROUP)
    vectors = tf_idf([dict.fromkeys([*words_of(text), *re.findall("`.+?`", text)], 1.0) for text in texts])
    extend_groups(vectors, labels, labels == NO_GROUP, _LIKENESS)
    groups = defaultdict[int, list[str]](list)
    for text, label in zip(texts, own_groups(labels), strict=True):
        groups[label].append(text)

    scenarios = list(instructions.values()) if instructions else []
    everywhere = Counter(phrase for scenario in scenarios for phrase in _phrases(scenario))
    usual = {phrase: count / len(scenarios) for phrase, count in everywhere.items()}
    ranked = []
    for group in groups.values():
        members = [hint for text in group for hint in said[text]]
        best = max(group, key=lambda text: _support(said[text]))
        lesson = Lesson(text=best, when=_marking_phrase(members, usual) if scenarios else [])
        ranked.append((_support(members), Candidate(lesson, len(members))))
    return [candidate for _, candidate in sorted(ranked, key=lambda pair: pair[0], reverse=True)]


def _support(hints: Sequence[Hint]) -> tuple[int, float]:
    return len({hint.scenario for hint in hints}), round(sum(hint.utility for hint in hints), 9)


def _marking_phrase(hints: Sequence[Hint], usual: Mapping[str, float]) -> list[str]:
    """The words that best tell the tasks of these hints from the others, if any do. One scenario cannot show that."""
    instructions = defaultdict[str, list[str]](list)
    for hint in hints:
        instructions[hint.scenario].append(hint.instruction)
    counts = Counter(phrase for own in instructions.values() for phrase in _phrases(own))
    shares = {phrase: count / len(instructions) for phrase, count in counts.items()}
    leads = {phrase: share - usual.get(phrase, 0) for phrase, share in shares.items() if share >= _LEAST_SHARE}
    best = max(sorted(leads), key=lambda phrase: (round(leads[phrase], 9), -phrase.count(" ")), default=None)
    return [best] if best and len(instructions) > 1 and leads[best] >= _LEAST_LEAD else []


def _phrases(instructions: Sequence[str]) -> set[str]:
    return {
        " ".join(words[first : first + size])
        for words in (words_of(instruction[:_READ_CHARS]) for instruction in set(instructions))
        for size in _PHRASE_SIZES
        for first in range(len(words) - size + 1)
        if sum(map(len, words[first : first + size])) < 100
        and not _COMMON_WORDS.issuperset(words[first : first + size])
    }
