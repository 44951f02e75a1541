"""The keys and values of what a model has read, as a tree in which each prefix stands once."""

from collections.abc import Sequence
from weakref import WeakValueDictionary

import torch

from actor_rl.models.token_tree import shared_length

SEGMENT_TOKENS = 512
"""The longest segment. It bounds the mask that reading one needs."""


class Segment:
    """A run of tokens. It keeps the segments before it alive, but not those after it."""

    def __init__(self, parent: "Segment | None", ids: Sequence[int]) -> None:
        self.parent, self.ids = parent, ids
        self.start: int = parent.end if parent else 0
        self.children: WeakValueDictionary[int, Segment] = WeakValueDictionary()
        self.states = torch.empty(0)
        """[layer, key or value, head, position, channel]. It is empty until the tokens are read."""
        if parent:
            parent.children[ids[0]] = self

    @property
    def end(self) -> int:
        return self.start + len(self.ids)

    @property
    def is_read(self) -> bool:
        return self.states.numel() > 0

    def path(self) -> list["Segment"]:
        """From the first token to this segment's last."""
        segments, segment = [], self
        while segment.parent:
            segments.append(segment)
            segment = segment.parent
        return segments[::-1]

    def split(self, count: int) -> "Segment":
        """Its first `count` tokens become its parent, which is returned."""
        head = Segment(self.parent, self.ids[:count])
        if self.is_read:
            # Views would keep both parts in memory for as long as either is needed.
            head.states, self.states = (part.clone() for part in self.states.tensor_split([count], 3))
        self.parent, self.ids, self.start = head, self.ids[count:], head.end
        head.children[self.ids[0]] = self
        return head


class PrefixCache:
    """A segment stays while a conversation holds it, or while it is among the last `tokens` that were used."""

    def __init__(self, tokens: int) -> None:
        self._tokens = tokens
        self._root = Segment(None, ())
        self._recent: dict[Segment, None] = {}

    def reach(self, ids: Sequence[int]) -> Segment:
        """The segment that ends with the last of `ids`. Those that were missing are added, unread."""
        segment = self._root
        while ahead := ids[segment.end : segment.end + SEGMENT_TOKENS]:
            child = segment.children.get(ahead[0]) or Segment(segment, ahead)
            is_whole = ahead[: len(child.ids)] == child.ids
            segment = child if is_whole else child.split(shared_length(ahead, child.ids))
        return segment

    def store(self, ids: Sequence[int], states: torch.Tensor) -> Segment:
        """As `reach`, given the keys and values of the last of `ids`. All before those have been read."""
        end = segment = self.reach(ids)
        offset = len(ids) - states.shape[3]
        while segment.parent and not segment.is_read:
            segment.states = states[:, :, :, segment.start - offset : segment.end - offset].clone()
            segment = segment.parent
        return end

    def keep(self, ends: Sequence[Segment]) -> None:
        """Marks these paths as just used. A segment then counts as newer than all that follow it, and outlasts them."""
        used = {segment: None for end in ends for segment in end.path()}
        newest_first = [*sorted(used, key=lambda segment: segment.start), *self._recent]
        self._recent, room = {}, self._tokens
        for segment in newest_first:
            missing = [] if segment in self._recent else self._unkept(segment)
            if (room := room - sum(len(part.ids) for part in missing)) < 0:
                break
            self._recent |= dict.fromkeys(reversed(missing))

    def _unkept(self, segment: Segment) -> list[Segment]:
        """It, and the parents that a split has given it since it was kept."""
        missing = []
        while segment.parent and segment not in self._recent:
            missing.append(segment)
            segment = segment.parent
        return missing
