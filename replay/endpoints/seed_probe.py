"""Whether a server's sampling follows the seeds that it is sent, on which the pairing of HINT and BASE rests."""

from collections import OrderedDict
from contextlib import suppress
from dataclasses import replace

from replay.endpoints.token_budget import Meter, Metered, said
from replay.errors import Fatal, Fault
from replay.protocols import Actor, Reply, Request

REPEATS = 2
_REMEMBERED = 1024
_ENOUGH_COMPARISONS = 4
"""As many as one repair gives."""


class SeedWatch:
    """An actor that takes note of the replies which pass through it."""

    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self._longest: list[tuple[Request, str]] = []
        self._first: OrderedDict[int, tuple[int, int]] = OrderedDict()
        self._compared, self.varied = 0, False
        self.render = getattr(actor, "render", None)

    async def reply(self, request: Request) -> Reply | None:
        reply = await self._actor.reply(request)
        if reply:
            # The longer a reply, the less likely it is to come again by chance.
            self._longest.append((replace(request, previous=None), said(reply)))
            self._longest = sorted(self._longest, key=lambda kept: -len(kept[1]))[:REPEATS]
            asked = hash(tuple((m.content, *(c.function.arguments for c in m.tool_calls)) for m in request.messages))
            seed, text = self._first.setdefault(asked, (request.seed, hash(said(reply))))
            self._compared += seed != request.seed
            self.varied |= text != hash(said(reply))
            if len(self._first) > _REMEMBERED:
                self._first.popitem(last=False)
        return reply

    async def repeats(self, meter: Meter) -> bool | None:
        """Whether requests that are sent again get the same replies. None if that could not be tried."""
        with suppress(Fault, Fatal):
            for request, text in self._longest:
                again = await Metered(self._actor, meter).reply(request)
                if again and said(again) != text:
                    return False
            return True if self._longest else None
        return None

    @property
    def never_varied(self) -> bool:
        return self._compared >= _ENOUGH_COMPARISONS and not self.varied
