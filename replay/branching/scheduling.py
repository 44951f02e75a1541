"""Running many pieces of work at once, and giving up when nearly all of them fault."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from replay.errors import PROMPT_TOO_LONG, CheckFault, Fatal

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


class CircuitBreaker:
    """Stops a run in which nearly everything faults, instead of quarantining all of it.

    Work counts in the order in which it starts. Faults take much more or less time than successes, so in the order
    of finishing even a few of them come in a row.
    """

    WINDOW, LIMIT = 20, 18

    def __init__(self, unit: str) -> None:
        self._unit, self._started = unit, 0
        self._faulted: set[int] = set()

    def start(self) -> int:
        self._started += 1
        return self._started

    def fault(self, ticket: int, cause: str) -> None:
        self._faulted.add(ticket)
        windows = (range(first, first + self.WINDOW) for first in range(ticket - self.WINDOW + 1, ticket + 1))
        if any(len(self._faulted.intersection(window)) >= self.LIMIT for window in windows):
            retry = "" if cause == PROMPT_TOO_LONG else " Finished work is kept, and the same command continues it."
            raise Fatal(
                f"stopped, because {self.LIMIT} of {self.WINDOW} {self._unit} in a row faulted. The last fault: "
                f"{cause}.{retry}"
            )

    def clear(self, ticket: int) -> None:
        self._faulted.discard(ticket)


class CheckTally:
    """Stops training in a world whose check often raises. Such episodes are left out, so an actor that would
    otherwise fail could gain by causing them."""

    SHARE, LEAST, WINDOW = 0.05, 200, 1000

    def __init__(self) -> None:
        self._latest: deque[CheckFault | None] = deque(maxlen=self.WINDOW)

    def add(self, fault: CheckFault | None) -> None:
        self._latest.append(fault)

    def require_few(self, planned: int) -> None:
        """Before each update. Of a long training's `planned` episodes, the first few are too few to judge by."""
        faults = [fault for fault in self._latest if fault]
        if len(faults) > self.SHARE * max(len(self._latest), min(planned, self.LEAST)):
            raise Fatal(
                f"training stopped, because the check raised an exception in {len(faults)} of {len(self._latest)} "
                f"episodes, which is more than {self.SHARE:.0%}. Mend it, or let it return false for a state that the "
                f"actor has spoiled. The last: {faults[-1]}"
            )
