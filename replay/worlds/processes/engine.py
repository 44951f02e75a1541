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
from replay.records import Step, Verdict
from replay.settings.engines import EngineSettings
from replay.worlds.processes.fork_server import ATTEMPTS, PATIENCE, ForkServer
from replay.worlds.processes.process import Lost, Message, Process
from replay.worlds.processes.world import ProcessWorld

_SLOW_STEP_SECONDS = 2.0


class ProcessEngine(ABC):
    def __init__(self, workers: ForkServer, settings: EngineSettings) -> None:
        _allow_many_descriptors()
        self._workers, self.settings = workers, settings
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._cores, self._slow_places = asyncio.Semaphore(2 * cores), 2 * cores
        self._opened: WeakSet[ProcessWorld] = WeakSet()

    @abstractmethod
    def task(self, task_id: str) -> Task: ...

    @abstractmethod
    def opening(self, task_id: str) -> Message:
        """The request that makes a fresh worker open the task."""

    @abstractmethod
    async def judge(self, world: ProcessWorld) -> Verdict: ...

    async def can_fork(self, world: ProcessWorld) -> bool:
        """If not, each branch is rebuilt from the prefix."""
        return self.settings.fork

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

    async def start(self, task_id: str) -> Process:
        request, cause = self.opening(task_id), None
        for _ in range(ATTEMPTS):
            try:
                process = await self._workers.fresh()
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
        slow = False

        def step_aside() -> None:
            """A few slow steps make way for others. If all did, they would slow each other down without bound."""
            nonlocal slow
            if self._slow_places:
                slow, self._slow_places = True, self._slow_places - 1
                self._cores.release()

        timer = asyncio.get_running_loop().call_later(_SLOW_STEP_SECONDS, step_aside)
        try:
            return await process.call(request, seconds)
        finally:
            timer.cancel()
            if slow:
                self._slow_places += 1
            else:
                self._cores.release()


def _allow_many_descriptors() -> None:
    """Each live world holds a socket, and the usual soft limit is 1024 or less."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY:
        with suppress(ValueError, OSError):
            wanted = 2**15 if hard == resource.RLIM_INFINITY else min(hard, 2**15)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
