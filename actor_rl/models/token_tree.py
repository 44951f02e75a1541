"""Sequences as one row of tokens, in which a prefix that several share stands once."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

Span = tuple[int, int]


def shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    differences = (n for n, (ours, theirs) in enumerate(zip(one, other, strict=False)) if ours != theirs)
    return next(differences, min(len(one), len(other)))


def distinct_tokens(sequences: Sequence[tuple[int, ...]]) -> int:
    return sum(len(ids) - shared_length(before, ids) for before, ids in pairwise([(), *sorted(sequences)]))


@dataclass(frozen=True)
class Branch:
    """The tokens that one sequence adds to the row, as a run of its pieces."""

    before: list[int]
    """The pieces that precede them in that sequence."""
    added: range


class TokenTree:
    """For (1, 2, 3) and (1, 2, 4, 5), `ids` is [1, 2, 3, 4, 5], and `positions` is [0, 1, 2, 2, 3].

    The row is cut into pieces wherever a sequence begins or leaves another. Here their `sizes` are [2, 1, 2].
    """

    def __init__(self, sequences: Sequence[tuple[int, ...]]) -> None:
        self.ids: list[int] = []
        self.positions: list[int] = []
        self._spans: dict[tuple[int, ...], list[Span]] = {}
        growth: list[tuple[list[Span], Span]] = []
        spans: list[Span] = []
        for before, ids in pairwise([(), *sorted(set(sequences))]):
            shared = shared_length(before, ids)
            growth.append((kept := _first(spans, shared), added := (len(self.ids), len(self.ids) + len(ids) - shared)))
            self._spans[ids] = spans = [*kept, added]
            self.ids += ids[shared:]
            self.positions += range(shared, len(ids))
        cuts = sorted({end for kept, added in growth for span in (*kept, added) for end in span})
        self.sizes = [end - start for start, end in pairwise(cuts)]

        def pieces(span: Span) -> range:
            return range(bisect_left(cuts, span[0]), bisect_left(cuts, span[1]))

        self.branches = [Branch([n for span in kept for n in pieces(span)], pieces(added)) for kept, added in growth]

    def places(self, ids: tuple[int, ...]) -> list[int]:
        """Where each token of one of the sequences is in the row."""
        return [place for span in self._spans[ids] for place in range(*span)]


def _first(spans: list[Span], count: int) -> list[Span]:
    kept = []
    for start, end in spans:
        if count > 0:
            kept.append((start, min(end, start + count)))
        count -= end - start
    return kept
