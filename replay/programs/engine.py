"""Starts a program once for each episode, behind one gateway."""

import asyncio
import fcntl
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

from replay.programs.gateway import open_gateway
from replay.programs.launch import Site
from replay.programs.tasks import ProgramTasks
from replay.programs.upstream import Upstream
from replay.programs.world import ProgramWorld
from replay.protocols import Task
from replay.records import Step
from replay.settings.schema import ModelSettings
from replay.worlds.footprint import Footprint
from replay.worlds.processes.engine import allow_many_descriptors, usable_cores
from replay.worlds.scratch import scratch_folder

_TURN_POLL_SECONDS = 0.05


class ProgramEngine:
    def __init__(self, tasks: ProgramTasks, site: Site, upstream: Upstream | None) -> None:
        """Side calls go to `upstream`."""
        self.tasks, self.site, self.upstream = tasks, site, upstream
        self._turn = asyncio.Lock()

    def task(self, task_id: str) -> Task:
        return self.tasks.task(task_id)

    async def open(self, task_id: str, prefix: Sequence[Step] = ()) -> ProgramWorld:
        return ProgramWorld(self, self.task(task_id).id, prefix)

    def footprint(self) -> Footprint:
        return self.tasks.source.footprint()

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Unless each episode has its own state, they take turns, also with those of other commands in this folder."""
        if self.site.settings.outside == "separate":
            yield
            return
        async with self._turn:
            folder = os.open(self.site.settings.root, os.O_RDONLY)
            try:
                while not _try_to_lock(folder):
                    await asyncio.sleep(_TURN_POLL_SECONDS)
                yield
            finally:
                os.close(folder)


def _try_to_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@asynccontextmanager
async def open_program_engine(tasks: ProgramTasks) -> AsyncIterator[ProgramEngine]:
    allow_many_descriptors()
    await asyncio.to_thread(tasks.source.read_data)
    async with AsyncExitStack() as stack:
        scratch, gateway = stack.enter_context(scratch_folder()), await stack.enter_async_context(open_gateway())
        server = ModelSettings.model_validate(tasks.settings.side_server)
        if upstream := Upstream(server) if server.url else None:
            stack.push_async_callback(upstream.close)
        yield ProgramEngine(
            tasks, Site(tasks.settings, gateway, scratch, asyncio.Semaphore(2 * usable_cores())), upstream
        )
