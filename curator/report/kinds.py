"""Group failures by what went wrong in them."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from curator.evaluation.metrics import effect_of, row_utility
from curator.repair.repeats import distinct_rows
from curator.report.clues import CHECK, Clue, Clues, find_clues
from curator.report.failures import Failure
from curator.report.likeness import NO_GROUP, extend_groups, own_groups, tf_idf
from curator.report.mistakes import Mistake, one_line
from replay.branching.utility import exceeds
from replay.files import digest
from replay.records import Row

UNKNOWN = "Cause unknown"
_NAMED_DETAILS = 3
_HINT_LIKENESS = 0.4
Key = tuple[str, str]


@dataclass(frozen=True)
class BestHint:
    text: str
    mean_u: float
    uses: int
    """The failures that it was tried on."""


@dataclass(frozen=True)
class Example:
    """One failure of a kind. Each text is empty if there is none."""

    trajectory_id: str
    task: str
    step_id: int | None
    before: str
    result: str
    after: str
    """What an episode that passed did in place of `before`."""
    passing_task: str | None
    """The task of that episode, if it is another."""
    hint: str
    reason: str
    """The check's."""


@dataclass(frozen=True)
class Kind:
    id: str
    """It stays the same as the run grows."""
    name: str
    """Words in backticks are code."""
    failures: Sequence[Failure]
    best: BestHint | None
    example: Example
    also: Sequence[Failure] = ()
    """Failures that make this mistake too, and are counted under a commoner one."""

    @property
    def shared(self) -> bool:
        """False for the failures with no evidence, which need have nothing in common."""
        return self.name != UNKNOWN

    @property
    def quotes_check(self) -> bool:
        return self.name.startswith(CHECK)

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


def group_failures(failures: Sequence[Failure], *, reasons: bool = False) -> list[Kind]:
    """The largest comes first. With `reasons`, a kind may quote the check."""
    made = _mistakes(find_clues(failures, reasons=reasons))
    made |= _by_helpful_hint([failure for failure in failures if not made[failure]])
    having = defaultdict[Key, dict[Failure, Clue]](dict)
    for failure, clues in made.items():
        for clue in clues or [Clue(Mistake(UNKNOWN))]:
            having[clue.mistake.key].setdefault(failure, clue)

    kinds, placed = [], set[Failure]()
    for key in sorted(having, key=lambda key: (-len(having[key]), key)):
        if members := {failure: clue for failure, clue in having[key].items() if failure not in placed}:
            also = [failure for failure in having[key] if failure in placed]
            # A hint for a failure with several mistakes may be about another of them.
            alone = [failure for failure in members if len(made[failure]) == 1]
            best = None if key[0] == UNKNOWN else _best_hint(alone) or _best_hint(list(members))
            kinds.append(
                Kind(digest(key)[:8], _name(members), list(members), best, _example(members, made, reasons), also)
            )
            placed.update(members)
    return sorted(kinds, key=lambda kind: (not kind.shared, -len(kind.failures), kind.name))


def _mistakes(clues: Mapping[Failure, Clues]) -> dict[Failure, list[Clue]]:
    """A later difference from a pass may be harmless, and so may one from another task's. So it counts only if it is
    what first goes wrong in some failure."""
    proven = {own.shown[0].mistake.key for own in clues.values() if own.shown}
    suspected = Counter(own.suggested[0].mistake.key for own in clues.values() if own.suggested)
    known = proven | {key for key, count in suspected.items() if count > 1}
    return {
        failure: [clue for clue in (*own.shown, *own.suggested) if clue.mistake.key in known] or own.signs[:1]
        for failure, own in clues.items()
    }


def _by_helpful_hint(failures: Sequence[Failure]) -> dict[Failure, list[Clue]]:
    """Where the episodes show nothing, a hint that helped is evidence too. Those in like words are one kind."""
    helped = {failure: [row for row in failure.attempts if effect_of(row) == "helped"] for failure in failures}
    best = {failure: max(rows, key=lambda row: row_utility(row) or 0) for failure, rows in helped.items() if rows}
    hints = {failure: row.repair.repair_hint for failure, row in best.items() if row.repair and not row.leak}
    if not hints:
        return {}
    labels = np.full(len(hints), NO_GROUP)
    vectors = tf_idf([dict.fromkeys(re.findall(r"\w+|\S", hint.lower()), 1.0) for hint in hints.values()])
    extend_groups(vectors, labels, labels == NO_GROUP, _HINT_LIKENESS)
    groups = defaultdict[int, list[Failure]](list)
    for failure, label in zip(hints, own_groups(labels), strict=True):
        groups[label].append(failure)
    found: dict[Failure, list[Clue]] = {}
    for members in groups.values():
        usual = Counter(hints[failure] for failure in members).most_common(1)[0][0]
        found |= {f: [Clue(Mistake(f"Needs a hint such as “{one_line(usual)}”"), hint=hints[f])] for f in members}
    return found


def _name(members: Mapping[Failure, Clue]) -> str:
    """Such as: Writes `>` in place of `>=`; `<` in place of `<=`."""
    mistakes = [clue.mistake for clue in members.values()]
    details = [detail for detail, _ in Counter(mistake.detail for mistake in mistakes).most_common() if detail]
    more = f" and {len(details) - _NAMED_DETAILS} more" if details[_NAMED_DETAILS:] else ""
    between = "; " if any("` " in detail for detail in details) else ", "
    return f"{mistakes[0].lead} {between.join(details[:_NAMED_DETAILS])}{more}".strip()


def _example(members: Mapping[Failure, Clue], made: Mapping[Failure, Sequence[Clue]], reasons: bool) -> Example:
    """If there is one, a failure with this mistake alone, that a hint repaired best."""
    usual = Counter(clue.mistake.detail for clue in members.values())

    def merit(failure: Failure) -> tuple[float, ...]:
        clue = members[failure]
        gain = max((row_utility(row) or 0 for row in failure.attempts), default=0) if clue.hint else 0
        return clue.passing_task == failure.task_id, -len(made[failure]), gain, usual[clue.mistake.detail]

    failure = max(members, key=merit)
    clue, trajectory = members[failure], failure.trajectory()
    mistake, is_own = clue.mistake, clue.passing_task in (None, failure.task_id)
    return Example(
        trajectory_id=failure.id,
        task=failure.instruction,
        step_id=mistake.step_id,
        before=mistake.before,
        result=mistake.result,
        after=mistake.after,
        passing_task=None if is_own else clue.passing_task,
        hint=(is_own and clue.hint) or "",
        reason=(reasons and trajectory and trajectory.verdict and trajectory.verdict.reason) or "",
    )


def _best_hint(members: Sequence[Failure]) -> BestHint | None:
    """By mean U, counting one more use that gained nothing, so that a lucky single use seldom wins.

    A failure is one use, however many systems gave it the hint.
    """
    uses = defaultdict[str, list[Row]](list)
    for row in (row for member in members for row in member.attempts):
        if row.repair and not row.leak and row_utility(row) is not None:
            uses[row.repair.repair_hint].append(row)
    utilities = {hint: _by_failure(distinct_rows(rows)) for hint, rows in uses.items()}
    best = max(sorted(utilities), key=lambda hint: sum(utilities[hint]) / (len(utilities[hint]) + 1), default=None)
    if best is None or not exceeds(fmean(utilities[best]), 0):
        return None
    return BestHint(best, fmean(utilities[best]), len(utilities[best]))


def _by_failure(rows: Sequence[Row]) -> list[float]:
    """Each failure's mean U."""
    found = defaultdict(list)
    for row in rows:
        found[row.actor, row.trajectory_id].append(row_utility(row) or 0)
    return [fmean(utilities) for utilities in found.values()]
