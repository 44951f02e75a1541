"""A batch as micro-batches, with each action weighed against the whole batch; and those dealt out among ranks."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Generic, Protocol, TypeVar

from actor_rl.models.token_tree import distinct_tokens, shared_length
from actor_rl.recipe import PolicyGradient
from actor_rl.trainer.token_traces import Tokens


class Sample(Hashable, Protocol):
    """Some actions of a policy, with what it saw. Equal samples are computed once."""

    @property
    def length(self) -> int:
        """The tokens that scoring it takes."""

    @property
    def kind(self) -> Hashable:
        """Samples of one kind are scored in one pass through the model."""

    @property
    def actions(self) -> Sequence[int]: ...

    @property
    def logprobs(self) -> Sequence[float]:
        """The sampler's own, one per action."""


S = TypeVar("S", bound=Sample)


@dataclass(frozen=True)
class Experience(Generic[S]):
    """An episode, and how much better it did than its group."""

    parts: Sequence[S]
    advantage: float
    floor: float | None = None
    """For one that was sampled with a hint which its `parts` lack: the least weight that an action gets."""


@dataclass(frozen=True)
class Weighed(Generic[S]):
    sample: S
    advantage: float
    weight: float
    """Of each action in the loss."""
    copies: int
    floor: float | None = None


MicroBatch = Sequence[Weighed[S]]
Update = Sequence[MicroBatch[S]]
"""What one optimizer step is taken on."""


def updates_of(batch: Sequence[Experience[S]], settings: PolicyGradient, tree_limit: float = 0) -> list[Update[S]]:
    """Samples up to `tree_limit` long are scored as a tree, in which shared tokens count once.

    With no KL penalty, one that has no advantage adds no gradient and is not scored, so an update may be empty.
    """
    batch = [experience for experience in batch if experience.parts]
    parts = (batch[first :: settings.updates] for first in range(settings.updates))
    return [list(_micro_batches(part, settings, tree_limit)) for part in parts if part]


def mass_of(batch: Sequence[Experience[S]], settings: PolicyGradient) -> int:
    """How many things the loss is the mean of: actions, or episodes."""
    if settings.loss == "token":
        return sum(len(part.actions) for experience in batch for part in experience.parts)
    return sum(bool(experience.parts) for experience in batch)


def _micro_batches(
    batch: Sequence[Experience[S]], settings: PolicyGradient, tree_limit: float
) -> Iterator[MicroBatch[S]]:
    sizes = [sum(len(part.actions) for part in experience.parts) for experience in batch]
    total, pooled = sum(sizes), settings.loss == "token"
    copies = Counter(
        (part, experience.advantage, 1 / (total if pooled else size * len(batch)), experience.floor)
        for experience, size in zip(batch, sizes, strict=True)
        for part in experience.parts
        if experience.advantage or settings.kl
    )
    waiting = [Weighed(*entry[:3], count, entry[3]) for entry, count in copies.items()]
    yield from _trees([one for one in waiting if one.sample.length <= tree_limit], settings.micro_batch_tokens)
    waiting = sorted((one for one in waiting if one.sample.length > tree_limit), key=lambda one: -one.sample.length)
    while waiting:
        rows = max(1, settings.micro_batch_tokens // waiting[0].sample.length)
        yield waiting[:rows]
        waiting = waiting[rows:]


def _trees(samples: list[Weighed[S]], budget: int) -> Iterator[MicroBatch[S]]:
    """In sorted order, neighbours share most. Too many are parted where they share least, so a group stays whole."""
    samples = sorted(samples, key=_ids)
    shared = [shared_length(before, ids) for before, ids in pairwise([(), *map(_ids, samples)])]
    added = [0, *accumulate(one.sample.length - length for one, length in zip(samples, shared, strict=True))]

    def fits(start: int, end: int) -> bool:
        return shared[start] + added[end] - added[start] <= budget

    first, waiting = 0, [(0, len(samples))] if samples else []
    while waiting:
        start, end = waiting.pop()
        if end - start > 1 and not fits(start, end):
            least = min(shared[start + 1 : end])
            cuts = [start, *(cut for cut in range(start + 1, end) if shared[cut] == least), end]
            waiting += reversed(list(pairwise(cuts)))
        elif first < start and not fits(first, end):
            yield samples[first:start]
            first = start
    if samples:
        yield samples[first:]


def _ids(weighed: Weighed[S]) -> tuple[int, ...]:
    assert isinstance(weighed.sample, Tokens)
    return weighed.sample.ids


def deal(update: Update[S], ranks: int, *, in_step: bool, tree_limit: float = 0) -> list[Update[S]]:
    """About equal work for each rank. Ranks that move `in_step`, as under FSDP, get equally many passes."""
    passes = [
        [own for own in micro_batch if own.sample.kind == kind]
        for micro_batch in update
        for kind in dict.fromkeys(own.sample.kind for own in micro_batch)
    ]
    cost = partial(_cost, tree_limit=tree_limit)
    passes.sort(key=cost, reverse=True)
    if in_step and passes:
        shortest = min((own.sample for rows in passes for own in rows), key=lambda sample: sample.length)
        passes += [[Weighed(shortest, 0.0, 0.0, 0)]] * (-len(passes) % ranks)
        return [passes[rank::ranks] for rank in range(ranks)]
    shares: list[list[MicroBatch[S]]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for rows in passes:
        idlest = loads.index(min(loads))
        shares[idlest].append(rows)
        loads[idlest] += cost(rows)
    return list(shares)


def _cost(rows: MicroBatch[S], tree_limit: float) -> int:
    longest = rows[0].sample.length
    return distinct_tokens([*map(_ids, rows)]) if longest <= tree_limit else len(rows) * longest
