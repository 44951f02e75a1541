"""Groups documents by the words that they share.

Two groups are joined while the mean cosine between their documents is above `least`.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy  # Its submodules load on first use.
from numpy.typing import NDArray

Words = dict[str, float]
NO_GROUP = -1
_MOST_LINKED = 2000
"""Linking takes memory by the square. Any further documents join the group that they are most like."""


def extend_groups(vectors: Any, labels: NDArray[np.int64], wanted: NDArray[np.bool_], least: float) -> None:
    """Give the wanted documents a group in `labels`: one that is there, or a new one. A few may be left with none."""
    _join(vectors, labels, wanted, least)
    _link(vectors, labels, wanted, least)
    _join(vectors, labels, wanted, least)


def own_groups(labels: NDArray[np.int64]) -> list[int]:
    """Each document with no group becomes one."""
    return list(np.where(labels == NO_GROUP, labels.max() + 1 + np.arange(len(labels)), labels))


def _link(vectors: Any, labels: NDArray[np.int64], wanted: NDArray[np.bool_], least: float) -> None:
    """Make new groups, by average linkage, of the wanted documents that have none."""
    free = np.flatnonzero(wanted & (labels == NO_GROUP))
    free = free[:: math.ceil(len(free) / _MOST_LINKED) or 1]
    if len(free) == 1:
        labels[free] = labels.max() + 1
    elif len(free):
        distances = np.clip(1 - (vectors[free] @ vectors[free].T).toarray(), 0, 1)
        tree = scipy.cluster.hierarchy.linkage(scipy.spatial.distance.squareform(distances, checks=False), "average")
        labels[free] = labels.max() + scipy.cluster.hierarchy.fcluster(tree, 1 - least, "distance")


def _join(vectors: Any, labels: NDArray[np.int64], wanted: NDArray[np.bool_], least: float) -> None:
    """Put each wanted document that has no group into the one that it is most like, if it is like it enough."""
    free, members = np.flatnonzero(wanted & (labels == NO_GROUP)), np.flatnonzero(labels != NO_GROUP)
    if len(free) and len(members):
        own = labels[members]
        means = scipy.sparse.csr_array((1 / np.bincount(own)[own], (own, np.arange(len(own))))) @ vectors[members]
        for batch in np.array_split(free, math.ceil(len(free) / _MOST_LINKED)):
            likeness = (vectors[batch] @ means.T).toarray()
            labels[batch] = np.where(likeness.max(1) > least, likeness.argmax(1), NO_GROUP)


def tf_idf(documents: Sequence[Words]) -> Any:
    """A row of length 1 for each. A word that many of them have counts for less."""
    frequencies = sorted(Counter(word for own in documents for word in own).items())
    columns = {word: column for column, (word, _) in enumerate(frequencies)}
    rarity = np.log1p(len(documents) / np.array([count for _, count in frequencies], dtype=float))
    places = np.array([(line, columns[word]) for line, own in enumerate(documents) for word in own], dtype=int)
    lines, words = places.reshape(-1, 2).T
    weights = np.array([weight for own in documents for weight in own.values()]) * rarity[words]
    return _unit_rows(scipy.sparse.csr_array((weights, (lines, words)), shape=(len(documents), len(columns))))


def _unit_rows(matrix: Any) -> Any:
    lengths = np.sqrt(matrix.multiply(matrix).sum(axis=1))
    return (scipy.sparse.diags_array(1 / np.maximum(lengths, 1e-12)) @ matrix).tocsr()
