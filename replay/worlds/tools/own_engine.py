"""The engine of a user's class. Its workers are watched, since its tools may do anything."""

import asyncio
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from pathlib import Path
from weakref import WeakKeyDictionary

import psutil

from replay.errors import BadInput, CheckFault, Fatal, Fault
from replay.protocols import Task
from replay.records import Verdict
from replay.settings.engines import EngineSettings
from replay.worlds.footprint import Footprint, home_of
from replay.worlds.leftovers import note_leftovers
from replay.worlds.outside import ReachesOutside, is_collecting
from replay.worlds.processes.fork_server import PATIENCE, ForkServer
from replay.worlds.processes.process import Lost, Message, Overdue, Process
from replay.worlds.processes.world import ProcessWorld
from replay.worlds.told_tools import ToldTools
from replay.worlds.tools.engine import ToolEngine, ToolTasks, tool_workers
from replay.worlds.tools.watch.inputs import Inputs
from replay.worlds.tools.watch.turns import Turns, Visit
from replay.worlds.tools.watch.watcher import Watcher

_LOAD = {"op": "load"}


class OwnEngine(ToolEngine):
    first_look_seconds = 0.005

    def __init__(
        self, tasks: ToolTasks, settings: EngineSettings, watcher: Watcher, workers: Callable[[bool], ForkServer]
    ) -> None:
        """`workers(late)` come with the world imported, or if `late`, each import it anew."""
        super().__init__(tasks, workers(False), settings)
        self._make_workers, self._watcher, self._turns = workers, watcher, watcher.turns
        self._inputs, self._start = Inputs(), str(Path.cwd())
        self._visits: WeakKeyDictionary[Process, Visit] = WeakKeyDictionary()
        self._examining = asyncio.Lock()
        self._late: bool | None = None
        self._always_reaches = ""
        self._told = ToldTools()
        if settings.outside == "shared":
            self._turns.begin("--outside is shared")

    def task(self, task_id: str) -> Task:
        return self._told.added_to(super().task(task_id))

    async def fresh(self) -> Process:
        async with self._examining:
            if self._late is None:
                await self._examine_import()
        may_reach = bool(self.settings.outside) or is_collecting()
        if self._always_reaches and not may_reach:
            raise ReachesOutside(f"{self._title} {self._always_reaches}")
        visit = await self._turns.admit()
        visit.may_reach = may_reach
        try:
            process = await super().fresh()
        except BaseException:
            self._watcher.release(visit)
            raise
        self._enrol(process, visit)
        if self._late:
            await self.call(process, _LOAD, PATIENCE)
        else:
            visit.files = self._watcher.importing.files.copy()
        visit.reached = self._always_reaches
        return process

    async def call(self, process: Process, request: Message, seconds: float) -> Message:
        visit, lost, answer = self._visits[process], None, Message()
        with self._turns.lock:
            visit.busy, visit.free = True, request["op"] in ("load", "check")
        try:
            if not visit.dropped:
                answer = await super().call(process, request, seconds)
        except Lost as error:
            lost = error
        try:
            self._watcher.find_writes(visit)
            await self._settle(visit)
            with self._turns.lock:
                visit.busy = False
            self._require_sound(visit, request, answer, lost)
        except BaseException:
            process.close()
            raise
        if request["op"] == "open":
            self._told.note(request["task"], answer["tools"])
        return answer

    async def can_fork(self, world: ProcessWorld) -> bool:
        visit = self._visits[await world.live()]
        shares_nothing = not (visit.files.changed or visit.reached or self._late)
        return self._turns.copies and shares_nothing and await super().can_fork(world)

    async def copy(self, process: Process, seconds: float) -> Process | None:
        original = self._visits[process]
        if not (visit := self._turns.admit_copy(original)):
            return None
        visit.may_reach = original.may_reach
        try:
            child = await process.fork(seconds)
        except BaseException:
            self._watcher.release(visit)
            raise
        self._enrol(child, visit)
        with self._turns.lock:
            visit.busy = False
            if visit.dropped:
                child.close()
        return child

    async def judge(self, world: ProcessWorld) -> Verdict:
        answer = await world.ask({"op": "check"})
        if "value" not in answer:
            cause = answer.get("raised", "it ends its process, or cannot be stopped at engine.step_timeout")
            raise CheckFault(f"the check of task {world.task.id} gave no verdict: {cause}")
        return Verdict.model_validate(answer["value"])

    def footprint(self, process: Process) -> Footprint:
        visit = self._visits[process]
        with self._turns.lock:
            inputs = [seen for seen in visit.files.inputs.values() if seen and not visit.files.owns(seen.path)]
            # The episode that wrote what this one read may end later, or never.
            by_others = {seen.path for seen in inputs if seen.path in self._watcher.state_files}
            written = sorted(visit.files.written | by_others)
        home = str(home_of(self.settings))
        return Footprint(start=self._start, home=home, inputs=inputs, written=written, reached=visit.reached)

    def only_waits(self, process: Process) -> bool:
        with suppress(psutil.Error, OSError):
            worker = psutil.Process(process.pid)
            family = [worker, *(worker.children(recursive=True) if self._visits[process].started else ())]
            threads = (psutil.Process(thread.id) for one in family for thread in one.threads())
            return all(thread.status() != psutil.STATUS_RUNNING for thread in threads)
        return False

    @property
    def _title(self) -> str:
        return self.settings.world.rpartition(":")[2]

    async def _examine_import(self) -> None:
        """If importing the world leaves a file, a connection or a thread, each episode imports it for itself."""
        with closing(await super().fresh()) as process:
            found = await process.call(_LOAD, PATIENCE)
        importing = self._watcher.importing
        self._watcher.find_writes(importing)
        await self._settle(importing)
        if blind := found["blind"] or self._watcher.blind:
            self._always_reaches = f"may connect anywhere, for all that can be seen on this system: {blind}"
        elif found["outside"]:
            self._always_reaches = f"{found['outside']} when it is imported"
        if self._always_reaches and self.settings.outside != "separate":
            self._turns.begin(f"it {self._always_reaches}")
        self._late = bool(found["unshareable"] or importing.files.leaves_state())
        if self._late:
            self._workers.close()
            self._workers = self._make_workers(True)

    def _enrol(self, process: Process, visit: Visit) -> None:
        assert process.pid
        self._visits[process] = visit
        self._watcher.enrol(visit, process.pid)
        process.on_close = lambda: self._watcher.release(visit)

    async def _settle(self, visit: Visit) -> None:
        with self._turns.lock:
            new, visit.files.new = visit.files.new, {}
        if new:
            await asyncio.to_thread(self._inputs.settle, visit.files, new)

    def _require_sound(self, visit: Visit, request: Message, answer: Message, lost: Lost | None) -> None:
        """Raises `Lost` if the call may be made again in a new process."""
        if self._watcher.failure:
            raise Fatal(f"the watch over the world's workers broke down: {self._watcher.failure!r}")
        if visit.reached and not visit.may_reach:
            names = " or ".join(dict.fromkeys(name for name, _ in request.get("calls", ())))
            caller = f"the tool {names}" if names else f"{self._title}.__init__" if "task" in request else "a tool"
            raise ReachesOutside(f"{caller} {visit.reached}, and was stopped before that")
        if self._turns.reason and self.settings.ray not in ("", "local"):
            raise BadInput(
                f"the episodes of {self._title} must take turns, because {self._turns.reason}, and on a cluster they "
                "cannot. Leave out --ray, or give each episode its own state and say so with --outside separate."
            )
        if visit.dropped:
            raise Lost("it made way for another episode")
        if "fault" in answer:
            raise Fault(answer["fault"])
        ends_the_episode = isinstance(lost, Overdue) and request["op"] == "execute"
        if lost and visit.reached and not self.settings.outside and not ends_the_episode:
            raise Fault(f"{lost}. Since {self._title} {visit.reached}, its calls are not made again without --outside")
        if lost:
            raise lost


@asynccontextmanager
async def open_own_engine(
    tasks: ToolTasks, settings: EngineSettings, world: Message, package: Path, source: Path | None
) -> AsyncIterator[OwnEngine]:
    with ExitStack() as stack:
        turns = Turns(stack.enter_context(source.open("rb")).fileno() if source and source.is_file() else None)
        watcher = Watcher(turns, package, separate=settings.outside == "separate")
        stack.callback(note_leftovers, settings.world, watcher.state_files)
        stack.callback(watcher.close)
        door = watcher.door.fileno()

        def workers(late: bool) -> ForkServer:
            setup = world | {"late": late, "watcher": door}
            module = "replay.worlds.tools.session"
            return stack.enter_context(tool_workers([sys.executable], module, setup, fork=settings.fork, kept=[door]))

        yield OwnEngine(tasks, settings, watcher, workers)
