"""The driver's end of one node's server. The node's end is server.py."""

import asyncio
import itertools
import pickle
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

from replay.cluster.protocols import Cluster, Machine, ServerLost
from replay.errors import Fatal


class Node:
    """It is lost for good. A new server on the same machine is another `Node`."""

    def __init__(self, cluster: Cluster, key: int, machine: Machine, on_loss: Callable[["Node", str], None]) -> None:
        self.key, self.machine = key, machine
        self.worlds: set[int] = set()
        self._cluster, self._on_loss = cluster, on_loss
        self._loss: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._numbers = itertools.count()
        self._closing: set[asyncio.Task[None]] = set()
        self._gate, self._quiet, self._busy = asyncio.Lock(), asyncio.Event(), 0
        self._quiet.set()

    @property
    def lost(self) -> bool:
        return self._loss.done()

    def lose(self, cause: str) -> None:
        if not self.lost:
            self._loss.set_result(cause)
            self._on_loss(self, cause)

    async def call(self, method: str, *arguments: object) -> Any:
        """Raises what the server's engine raised, or `ServerLost`."""
        if self.lost:
            raise ServerLost(self._loss.result())
        # A task of its own, so that it is sent even if the caller is cancelled: the `close` that follows expects it.
        asking = asyncio.ensure_future(self._cluster.ask(self.key, pickle.dumps((method, *arguments))))
        asking.add_done_callback(self._heed)
        either: list[asyncio.Future[Any]] = [asking, self._loss]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if self.lost:
            asking.cancel()
            raise ServerLost(self._loss.result())
        if isinstance(result := pickle.loads(asking.result()), Fatal):
            raise Fatal(f"on node {self.machine.name}: {result}")
        if isinstance(result, Exception):
            raise result
        return result

    def reserve(self) -> int:
        """A number for a new world, which counts as load from now on."""
        self.worlds.add(number := next(self._numbers))
        return number

    def release(self, number: int) -> None:
        """Close a world and end its calls. It does not wait, since a node that has just died would hold up Ctrl-C."""

        async def close() -> None:
            with suppress(ServerLost, Fatal):
                await self.call("close", number)

        if number in self.worlds:
            self.worlds.remove(number)
            self._closing.add(closing := asyncio.create_task(close()))
            closing.add_done_callback(self._closing.discard)

    @asynccontextmanager
    async def turn(self, *, alone: bool) -> AsyncIterator[None]:
        """Any number of turns run at once, but for one that is `alone`."""
        async with self._gate:
            if alone:
                await self._quiet.wait()
                yield
                return
        self._busy += 1
        self._quiet.clear()
        try:
            yield
        finally:
            self._busy -= 1
            if not self._busy:
                self._quiet.set()

    def _heed(self, asking: asyncio.Future[bytes]) -> None:
        if not asking.cancelled() and isinstance(error := asking.exception(), ServerLost):
            self.lose(str(error))
