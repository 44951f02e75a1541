"""What runs on each node: the ordinary engine, with worlds that the driver calls by number."""

import asyncio
import logging
import pickle
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, field
from importlib import metadata
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, TypeVar, cast

from replay.errors import BadInput, Fatal, Fault
from replay.files import tree_digest
from replay.protocols import (
    Action,
    Asked,
    Cue,
    Engine,
    Facts,
    Judgement,
    Outcome,
    Program,
    TaskSet,
    Unrepeatable,
    World,
)
from replay.records import Step, Tool
from replay.settings.engines import EngineSettings

T = TypeVar("T")


def release() -> Facts:
    """Checkouts of different commits share a version, so the source counts too."""
    package = Path(__file__).resolve().parents[1]
    return {
        "version of canopy-curator": metadata.version("canopy-curator"),
        "source of canopy-curator": tree_digest(package, package.rglob("*.py")),
    }


def differences(theirs: Facts, ours: Facts) -> str:
    return " and ".join(
        f"its {key} is {theirs.get(key)!s:.32}, not the driver's {ours.get(key)!s:.32}"
        for key in sorted({*theirs, *ours})
        if theirs.get(key) != ours.get(key)
    )


@dataclass(frozen=True)
class NodeSetup:
    """How a node comes by the driver's tasks. Its functions travel by name, and are called on the node."""

    settings: EngineSettings
    facts: Facts
    places: Callable[[EngineSettings], Sequence[EngineSettings]]
    """The settings, with each place where this machine may keep the tasks."""
    load: Callable[[EngineSettings], TaskSet]

    def find(self) -> TaskSet:
        problems = []
        for settings in self.places(self.settings):
            try:
                tasks = self.load(settings)
            except BadInput as error:
                problems.append(str(error).rstrip("."))
                continue
            if not (problem := differences(tasks.facts(), self.facts)):
                return tasks
            problems.append(f"with {settings.root}, {problem}")
        raise BadInput("; ".join(dict.fromkeys(problems)))


@dataclass
class _Slot:
    world: World | None = None
    calls: set[asyncio.Task[Any]] = field(default_factory=set)


class Server:
    """A request is a pickled method name with its arguments. Requests may overtake one another."""

    _engine: Engine

    def __init__(self) -> None:
        self._stack = AsyncExitStack()
        self._starting = _Slot()
        self._slots: dict[int, _Slot] = {}
        self._closed_early: set[int] = set()
        self._stopped = False

    async def answer(self, request: bytes) -> bytes:
        """The result or the error, pickled. Raises only if the server is going away, and that is a loss."""
        try:
            method, *arguments = pickle.loads(request)
            result = await getattr(self, f"_{method}")(*arguments)
        except (BadInput, Fatal, Fault, Unrepeatable) as error:
            result = error
        except Exception as error:  # The driver may not be able to unpickle it.
            result = Fatal(f"{type(error).__name__}: {error}")
        if self._stopped:
            raise ConnectionAbortedError("its engine was stopped")
        return pickle.dumps(result)

    async def stop(self) -> None:
        self._stopped = True
        await _clear(self._starting)
        await asyncio.gather(*map(self._close, list(self._slots)), return_exceptions=True)
        await self._stack.aclose()

    async def _release(self) -> Facts:
        return release()

    async def _ping(self) -> None:
        pass

    async def _start(self, setup: NodeSetup) -> list[str]:
        """Returns the engine's warnings, such as that it has no sandbox, which nobody would see here."""

        async def start() -> None:
            tasks = await asyncio.to_thread(setup.find)
            self._engine = await self._stack.enter_async_context(tasks.open())

        with _warnings() as records:
            await _within(self._starting, start())
            return [record.getMessage() for record in records]

    async def _open(self, number: int, task_id: str, prefix: Sequence[Step]) -> list[int]:
        return await self._fill(number, lambda: self._engine.open(task_id, prefix))

    async def _tools(self, task_id: str) -> list[Tool]:
        return list(self._engine.task(task_id).tools)

    async def _fork(self, number: int, parent: int) -> list[int]:
        return await self._fill(number, lambda: self._world(parent).fork())

    async def _begin(self, number: int, cue: Cue) -> tuple[Asked | None, list[int]]:
        program = cast(Program, self._world(number))
        return await _within(self._slots[number], program.begin(cue)), list(program.drift)

    async def _execute(self, number: int, action: Action) -> Outcome:
        world = self._world(number)
        return await _within(self._slots[number], world.execute(action))

    async def _judge(self, number: int) -> Judgement:
        world = self._world(number)
        return await _within(self._slots[number], world.judge())

    async def _close(self, number: int) -> None:
        """The driver closes each number once, whether or not its world was made. That ends its calls."""
        if slot := self._slots.pop(number, None):
            await _clear(slot)
        else:
            self._closed_early.add(number)

    async def _fill(self, number: int, make: Callable[[], Awaitable[World]]) -> list[int]:
        if number in self._closed_early or self._stopped:
            self._closed_early.discard(number)
            raise Fault("its world was closed")
        slot = self._slots[number] = _Slot()

        async def fill() -> list[int]:
            slot.world = await make()
            return list(slot.world.drift)

        return await _within(slot, fill())

    def _world(self, number: int) -> World:
        slot = self._slots.get(number)
        if slot is None or slot.world is None:
            raise Fault("its world was closed")
        return slot.world


async def _within(slot: _Slot, work: Coroutine[Any, Any, T]) -> T:
    call = asyncio.create_task(work)
    slot.calls.add(call)
    call.add_done_callback(slot.calls.discard)
    await asyncio.wait([call])
    if call.cancelled():
        raise Fault("its world was closed")
    return call.result()


async def _clear(slot: _Slot) -> None:
    for call in slot.calls:
        call.cancel()
    await asyncio.gather(*slot.calls, return_exceptions=True)
    if slot.world:
        await slot.world.close()


@contextmanager
def _warnings() -> Iterator[list[logging.LogRecord]]:
    logger, handler = logging.getLogger("replay.worlds"), BufferingHandler(1000)
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
