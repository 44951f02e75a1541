"""Attention over the segments of a prefix cache: for reading prompts, and for decoding a batch."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import groupby

import torch

from actor_rl.models.tree_attention import attend
from actor_rl.samplers.prefix_cache import Segment

_MOST_RUNS, _LEAST_RUN_BYTES = 16, 2**24
"""A run that is read in place costs a few operations in each layer, so only those that save the most are."""


class Reading:
    """Fills unread segments, whose tokens are laid end to end in one row. Parents come first."""

    def __init__(self, segments: Sequence[Segment], windows: Sequence[float]) -> None:
        self._paths, self._windows = [segment.path() for segment in segments], windows
        self._sizes = [len(segment.ids) for segment in segments]

    def __call__(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None
    ) -> torch.Tensor:
        queries = query[0].split(self._sizes, 1)
        outputs = []
        for path, asked, states in zip(
            self._paths, queries, torch.cat([key, value]).split(self._sizes, 2), strict=True
        ):
            segment = path[-1]
            if not layer:
                segment.states = states.new_empty(len(self._windows), *states.shape)
            segment.states[layer] = states
            keys, values = torch.cat([part.states[layer] for part in path], 2)
            places = torch.arange(segment.end, device=query.device)
            distance = places[segment.start :, None] - places
            visible = (distance >= 0) & (distance < self._windows[layer])
            outputs.append(attend(asked, keys, values, visible, scale))
        return torch.cat(outputs, 1)


class Decoding:
    """Each sequence has a slot. A long run of tokens is read once for all the slots that share it.

    The rest of a slot's past is copied into a row of its own, and its new tokens follow there.
    """

    def __init__(self, ends: Sequence[Segment], steps: int, windows: Sequence[float], device: torch.device) -> None:
        """Sequences that share a segment must be neighbours in `ends`, as they are when sorted by their ids."""
        self._windows, self.steps, self._step = windows, steps, -1
        paths = [end.path() for end in ends]
        runs = _longest_runs(paths)
        in_place = {segment for run, _ in runs for segment in run}
        self._runs = [(_joined(run), slots, slice(run[0].start, run[-1].end)) for run, slots in runs]
        self._copied = [[segment for segment in path if segment not in in_place] for path in paths]
        self._shared_width = max((columns.stop for _, _, columns in self._runs), default=0)
        self._copied_width = max(sum(len(segment.ids) for segment in path) for path in self._copied)
        self._own = torch.empty(0)

        # The position of the token behind each column of scores. A column without one is infinitely far ahead.
        places = torch.full((len(ends), self._shared_width + self._copied_width + steps), math.inf)
        for _, slots, columns in self._runs:
            places[slots, columns] = torch.arange(columns.start, columns.stop)
        for slot, path in enumerate(self._copied):
            copied = torch.tensor([place for segment in path for place in range(segment.start, segment.end)])
            places[slot, self._shared_width :][: len(copied)] = copied
        places[:, -steps:] = torch.tensor([end.end for end in ends])[:, None] + torch.arange(steps)
        self._places = places.to(device)

    def next_step(self, rows: Sequence[Sequence[int]]) -> None:
        """`rows` has the slots of each row that the model is given. A slot that is in none has finished.

        Rows are in the order of the `ends` that they began from.
        """
        self._step += 1
        row_of = {slot: row for row, slots in enumerate(rows) for slot in slots}
        device, width = self._places.device, self._shared_width + self._copied_width + self._step + 1
        self._row_of = torch.tensor([row_of.get(slot, 0) for slot in range(len(self._places))], device=device)
        firsts = [slots[0] for slots in rows]
        self._slot_of = torch.tensor(firsts, device=device)
        self._live_runs = []
        for states, slots, columns in self._runs:
            if users := [row for row, slot in enumerate(firsts) if slots.start <= slot < slots.stop]:
                self._live_runs.append((states, slice(users[0], users[-1] + 1), columns))
        places = self._places[self._slot_of]
        distance = places[:, width - 1, None] - places[:, :width]
        self._masks = {
            window: torch.where((distance >= 0) & (distance < window), 0.0, -math.inf)[:, None, None]
            for window in set(self._windows)
        }

    def written(self, slot: int) -> torch.Tensor:
        """The keys and values of the slot's new tokens, in a segment's layout."""
        return self._own[:, :, slot, :, self._copied_width : self._copied_width + self._step + 1]

    def __call__(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None
    ) -> torch.Tensor:
        if not layer and not self._step:
            self._copy_rows(key)
        own, shared = self._own[layer, :, :, :, : self._copied_width + self._step + 1], self._shared_width
        own[:, :, :, -1] = torch.stack([key, value])[:, self._row_of, :, 0]
        # [row, head of keys, head of queries that shares it, channel]
        asked = query[:, :, 0].unflatten(1, (key.shape[1], -1)) * (scale or query.shape[3] ** -0.5)

        scores = self._masks[self._windows[layer]].repeat(1, *asked.shape[1:3], 1)
        scores[..., shared:] += self._times_own(asked, own[0].mT)
        for states, rows, columns in self._live_runs:
            scores[rows, :, :, columns] += _times(asked[rows], states[layer, 0].mT)
        weights = scores.softmax(3).to(query.dtype)
        output = self._times_own(weights[..., shared:], own[1])
        for states, rows, columns in self._live_runs:
            output[rows] += _times(weights[rows, :, :, columns], states[layer, 1])
        return output.flatten(1, 2)[:, None]

    def _times_own(self, by_row: torch.Tensor, by_slot: torch.Tensor) -> torch.Tensor:
        """Picking the rows' slots copies them, which pays only if they are few."""
        if 3 * len(by_row) < len(by_slot):
            return by_row @ by_slot[self._slot_of]
        return (by_row[self._row_of] @ by_slot)[self._slot_of]

    def _copy_rows(self, key: torch.Tensor) -> None:
        _, heads, _, channels = key.shape
        width = self._copied_width + self.steps
        self._own = key.new_zeros(len(self._windows), 2, len(self._copied), heads, width, channels)
        for slot, path in enumerate(self._copied):
            if path:
                states = _joined(path)
                self._own[:, :, slot, :, : states.shape[3]] = states


def _longest_runs(paths: Sequence[list[Segment]]) -> list[tuple[list[Segment], slice]]:
    """Runs of segments that the same slots share, with those slots."""
    users = Counter(segment for path in paths for segment in path)
    runs: dict[Segment, tuple[list[Segment], slice]] = {}
    for slot, path in enumerate(paths):
        for count, (first, *rest) in groupby(path, users.__getitem__):
            runs.setdefault(first, ([first, *rest], slice(slot, slot + count)))

    def copies(run: tuple[list[Segment], slice]) -> int:
        return sum(segment.states.nbytes for segment in run[0]) * users[run[0][0]]

    return sorted((run for run in runs.values() if copies(run) >= _LEAST_RUN_BYTES), key=copies)[-_MOST_RUNS:]


def _joined(segments: Sequence[Segment]) -> torch.Tensor:
    return segments[0].states if len(segments) == 1 else torch.cat([segment.states for segment in segments], 3)


def _times(by_row: torch.Tensor, by_head: torch.Tensor) -> torch.Tensor:
    """One product for each head, over all rows. Broadcasting would copy `by_head` for each row."""
    product: torch.Tensor = by_row.transpose(0, 1).flatten(1, 2) @ by_head
    return torch.unflatten(product, 1, (len(by_row), -1)).transpose(0, 1)
