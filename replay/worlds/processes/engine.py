"""What the engines share whose worlds live in worker processes."""

import asyncio
import os
import resource
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from weakref import WeakSet

from replay.errors import TaskFault
from replay.protocols import Task
from replay.records import Record, Step, Verdict
from replay.settings.engines import EngineSettings
from replay.worlds.processes.fork_server import ATTEMPTS, PATIENCE, ForkServer
from replay.worlds.processes.process import Lost, Message, Process
from replay.worlds.processes.world import ProcessWorld

_SLOW_STEP_SECONDS = 2.0
_LONGEST_LOOK_SECONDS = 0.1


class ProcessEngine(ABC):
    first_look_seconds = _SLOW_STEP_SECONDS
    """When to look first whether a call should give up its core."""

    def __init__(self, workers: ForkServer, settings: EngineSettings) -> None:
        allow_many_descriptors()
        self._workers, self.settings = workers, settings
        cores = usable_cores()
        self._cores, self._slow_places = asyncio.Semaphore(2 * cores), 2 * cores
        self._opened: WeakSet[ProcessWorld] = WeakSet()

    @abstractmethod
    def task(self, task_id: str) -> Task: ...

    @abstractmethod
    def opening(self, task_id: str) -> Message:
        """The request that makes a fresh worker open the task."""

    @abstractmethod
    async def judge(self, world: ProcessWorld) -> Verdict: ...

    def footprint(self, process: Process) -> Record | None:
        return None

    async def can_fork(self, world: ProcessWorld) -> bool:
        """If not, each branch is rebuilt from the prefix."""
        return self.settings.fork

    async def copy(self, process: Process, seconds: float) -> Process | None:
        """None if it can no longer be forked. Raises `Lost`."""
        return await process.fork(seconds)

    def only_waits(self, process: Process) -> bool:
        """Whether a call that is under way needs no core just now."""
        return False

    async def open(self, task_id: str, prefix: Sequence[Step] = ()) -> ProcessWorld:
        """It goes on from the nearest checkpoint that is open within the prefix, if there is one."""
        world = ProcessWorld(self, self.task(task_id), prefix)
        earlier = max(self._opened, key=lambda other: other.shares(task_id, prefix), default=None)
        self._opened.add(world)
        try:
            await world.open(earlier if self.settings.fork and earlier and earlier.shares(task_id, prefix) else None)
        except BaseException:
            await world.close()
            raise
        return world

    async def fresh(self) -> Process:
        return await self._workers.fresh()

    async def start(self, task_id: str) -> Process:
        request, cause = self.opening(task_id), None
        for _ in range(ATTEMPTS):
            try:
                process = await self.fresh()
                await self.call(process, request, PATIENCE)
                return process
            except Lost as error:
                cause = error
        raise TaskFault(f"task {task_id} does not open: {cause}")

    async def call(self, process: Process, request: Message, seconds: float) -> Message:
        """Calls queue for a core, so that a burst of them cannot run an innocent step into its time limit."""
        try:
            await self._cores.acquire()
        except BaseException:
            process.close()
            raise
        loop = asyncio.get_running_loop()
        began, slow, has_core = loop.time(), False, True
        timer: asyncio.TimerHandle

        def step_aside() -> None:
            """A few slow steps make way for others. If all did, they would slow each other down without bound."""
            nonlocal slow, has_core, timer
            taken = loop.time() - began
            if taken >= _SLOW_STEP_SECONDS and self._slow_places:
                slow, self._slow_places = True, self._slow_places - 1
            if slow or process.has_answered or self.only_waits(process):
                has_core = False
                self._cores.release()
            else:
                timer = loop.call_later(min(taken, _LONGEST_LOOK_SECONDS), step_aside)

        timer = loop.call_later(self.first_look_seconds, step_aside)
        try:
            return await process.call(request, seconds)
        finally:
            timer.cancel()
            self._slow_places += slow
            if has_core:
                self._cores.release()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def allow_many_descriptors() -> None:
    """Each live world holds a socket, and the usual soft limit is 1024 or less."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY:
        with suppress(ValueError, OSError):
            wanted = 2**15 if hard == resource.RLIM_INFINITY else min(hard, 2**15)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
