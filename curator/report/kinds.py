"""Group failures by the kind of their mistake. Failures whose clues are alike are of one kind."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import scipy  # Its submodules load on first use.

from curator.evaluation.metrics import row_utility
from curator.repair.repeats import distinct_rows
from curator.report.clues import Clues, Words, commonest, find_clues
from curator.report.failures import Failure
from curator.report.likeness import NO_GROUP, extend_groups, own_groups, tf_idf, unit_rows
from replay.branching.utility import exceeds

LIKENESS = 0.25
"""Two groups are joined while the mean cosine between their failures is above this."""
_WEIGHTS = {"hinted": 0.7, "changed": 1.0, "blamed": 0.35}
_NAMED_WORDS = 4
UNLIKE = "Unlike any other failure"


@dataclass(frozen=True)
class BestHint:
    text: str
    mean_u: float
    uses: int


@dataclass(frozen=True)
class Kind:
    name: str
    """Words in backticks are code."""
    failures: Sequence[Failure]
    best: BestHint | None

    @property
    def shared(self) -> bool:
        """False for the leftovers, which have nothing in common."""
        return self.name != UNLIKE

    @property
    def tried(self) -> int:
        return sum(bool(failure.attempts) for failure in self.failures)

    @property
    def quarantined(self) -> int:
        """The failures that are not among those tried, since every try was lost."""
        return sum(not failure.attempts and any(not row.control for row in failure.rows) for failure in self.failures)

    @property
    def repaired(self) -> int:
        return sum(failure.repaired for failure in self.failures)


def group_failures(failures: Sequence[Failure]) -> list[Kind]:
    """Each failure is in one kind, and the largest kind comes first. Those with no hint are grouped by symptom."""
    clues = {failure: find_clues(failure) for failure in failures}
    hinted = [failure for failure in failures if clues[failure].hinted or clues[failure].changed]
    groups, named = defaultdict[int, list[Failure]](list), defaultdict[str, list[Failure]](list)
    for failure, label in zip(hinted, _cluster([clues[failure] for failure in hinted]), strict=True):
        groups[label].append(failure)
    for members in groups.values():
        named[_name([clues[member] for member in members]) if len(members) > 1 else UNLIKE] += members
    for failure in failures:
        if not (clues[failure].hinted or clues[failure].changed):
            named[clues[failure].symptom].append(failure)
    kinds = [Kind(name, members, None if name == UNLIKE else _best_hint(members)) for name, members in named.items()]
    return sorted(kinds, key=lambda kind: (kind.name == UNLIKE, -len(kind.failures), kind.name))


def _cluster(clues: Sequence[Clues]) -> list[int]:
    """A label for each.

    Only a failure with a passing replay shows what had to change. Were all compared on that, the repaired and the
    unrepaired would fall into separate kinds. So those that show it form groups, and the rest join by other clues.
    """
    if not clues:
        return []
    parts = {part: weight * tf_idf([getattr(own, part) for own in clues]) for part, weight in _WEIGHTS.items()}
    labels, shown = np.full(len(clues), NO_GROUP), np.array([bool(own.changed) for own in clues])
    for wanted, names in ((shown, _WEIGHTS), (~shown, ("hinted", "blamed"))):
        vectors = unit_rows(scipy.sparse.hstack([parts[name] for name in names], format="csr"))
        extend_groups(vectors, labels, wanted, LIKENESS)
    return own_groups(labels)


def _name(members: Sequence[Clues]) -> str:
    """Such as: Fixes add `>=` and drop `>`; hints say “bound, equal”."""

    def usual(documents: Sequence[Words], share: float) -> list[str]:
        least = max(share * len(documents), min(2, len(documents)))
        return [word for word, count in commonest(documents) if count >= least]

    changes = usual([member.changed for member in members if member.changed], 0.5)
    edits = [
        f"{verb} {', '.join(words[:_NAMED_WORDS])}"
        for sign, verb in (("+", "add"), ("-", "drop"))
        if (words := [f"`{change[1:]}`" for change in changes if change[0] == sign])
    ]
    said = usual([member.hinted for member in members], 0.25)[:_NAMED_WORDS]
    name = "; ".join([f"fixes {' and '.join(edits)}"] * bool(edits) + [f"hints say “{', '.join(said)}”"] * bool(said))
    return name[0].upper() + name[1:] if name else "Alike in the step that went wrong"


def _best_hint(members: Sequence[Failure]) -> BestHint | None:
    """By mean U, counting one more use that gained nothing, so that a lucky single use seldom wins."""
    uses = defaultdict(list)
    for row in (row for member in members for row in member.attempts):
        if row.repair and not row.leak and row_utility(row) is not None:
            uses[row.repair.repair_hint].append(row)
    utilities = {hint: [row_utility(row) or 0 for row in distinct_rows(rows)] for hint, rows in uses.items()}
    best = max(sorted(utilities), key=lambda hint: sum(utilities[hint]) / (len(utilities[hint]) + 1), default=None)
    if best is None or not exceeds(fmean(utilities[best]), 0):
        return None
    return BestHint(best, fmean(utilities[best]), len(utilities[best]))
