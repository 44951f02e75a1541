"""Running many pieces of work at once, and giving up when nearly all of them fault."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from replay.errors import Fatal

T = TypeVar("T")


async def together(work: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but the first error cancels the rest and waits until they have cleaned up."""
    tasks = [asyncio.ensure_future(piece) for piece in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def for_each(items: Iterable[T], work: Callable[[T], Awaitable[None]], limit: int) -> None:
    """`items` is read only as fast as it is worked on, so memory follows `limit`."""
    remaining = iter(items)

    async def lane() -> None:
        for item in remaining:
            await work(item)

    await together(lane() for _ in range(limit))


class Breaker:
    """Stops a run in which nearly everything faults, instead of quarantining all of it."""

    WINDOW, LIMIT = 20, 18

    def __init__(self) -> None:
        self._recent: deque[bool] = deque(maxlen=self.WINDOW)

    def note(self, fault: str | None, *, retry: bool) -> None:
        """A `retry` that faults again says nothing new: its task may simply be broken."""
        if not (fault and retry):
            self._recent.append(bool(fault))
        if fault and sum(self._recent) >= self.LIMIT:
            raise Fatal(
                f"stopped, because {sum(self._recent)} of the last {len(self._recent)} pieces of work faulted. "
                f"The last fault: {fault}. Finished work is kept: mend that and run the same command again."
            )
