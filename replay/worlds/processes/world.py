"""One world in a worker process. It remembers its steps, so that a lost process can be replaced by running them."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Literal

from pydantic import BaseModel, ValidationError

from replay.errors import TaskFault
from replay.protocols import Action, Judgement, Outcome, Result, Task, Unrepeatable
from replay.records import FAILED, FAILURE, Ending, Step
from replay.records import Message as ChatMessage
from replay.worlds.fresh_values import FreshValues
from replay.worlds.prefix import Diverged, as_step, replay_steps, run_on
from replay.worlds.processes.fork_server import ATTEMPTS
from replay.worlds.processes.process import Lost, Message, Overdue, Process

if TYPE_CHECKING:
    from replay.worlds.processes.engine import ProcessEngine

_WHY_IT_ENDED: dict[Ending, str] = {
    "deadline": "The step did not stop at its time limit, so the episode was ended.",
    "memory": "The episode went past its memory cap, so it was ended.",
    "crash": "The step killed its own process, so the episode was ended.",
}


class _Executed(BaseModel):
    """Checked, because the process that sends it runs actor code."""

    output: str = ""
    ending: Literal["completed", "turns", "memory"] | None
    wrote: bool = False
    failed: bool = False
    results: list[Result] = []
    followup: list[ChatMessage] = []
    flags: list[str] = []


class ProcessWorld:
    def __init__(self, engine: "ProcessEngine", task: Task, prefix: Sequence[Step]) -> None:
        self._engine, self.task = engine, task
        self._steps, self._prefix_length = list(prefix), len(prefix)
        self._process: Process | None = None
        self._building, self._asking = asyncio.Lock(), asyncio.Lock()
        self._flags: set[str] = set()
        self._fresh = FreshValues()
        """From the ids and times in `_steps` to those in the process."""
        self._forfeited = False
        self._forkable: bool | None = None
        self._paused, self._decided = bool(prefix), asyncio.Event()
        self.drift: list[int] = []

    def shares(self, task_id: str, prefix: Sequence[Step]) -> int:
        """How many steps of `prefix` a copy of this world would save. It is 0 unless this is a checkpoint within it."""
        count = self._prefix_length
        return count if self._paused and self.task.id == task_id and self._steps == list(prefix[:count]) else 0

    async def open(self, earlier: "ProcessWorld | None") -> None:
        """`earlier` is a checkpoint within the prefix, which may itself still be opening."""
        try:
            if earlier:
                await earlier._decided.wait()
                if not earlier._forkable:
                    self._decided.set()  # This one will hardly do better, so later ones do not wait for it.
            async with self._building:
                self._process = await self._rebuild(earlier)
            if self._prefix_length:
                self._forkable, self._paused = await self._engine.can_fork(self), True
        finally:
            self._decided.set()

    async def execute(self, action: Action) -> Outcome:
        """A process that is lost is rebuilt and the step retried. If the step kills it every time, the step did."""
        ending: Ending = "crash"
        self._forkable, self._paused = None, False
        for _ in range(ATTEMPTS):
            outcome = await run_on(partial(self._run, await self.live()), action, self._fresh)
            if outcome.ending not in _WHY_IT_ENDED:
                self._steps.append(as_step(action, outcome))
                return outcome
            if (ending := outcome.ending) != "crash":
                break
        self._forfeited = True
        await self.close()
        return Outcome(f"{FAILURE} {_WHY_IT_ENDED[ending]}", ending, failed=True)

    async def fork(self) -> "ProcessWorld":
        child = ProcessWorld(self._engine, self.task, self._steps)
        async with self._asking:
            for _ in range(ATTEMPTS):
                if self._forkable is not False:
                    await self.live()
                if self._forkable is None:
                    self._forkable = await self._engine.can_fork(self)
                if not (parent := self._process):
                    break
                child._flags, child.drift = set(self._flags), list(self.drift)
                child._fresh = self._fresh.copy()
                try:
                    child._process = await self._engine.copy(parent, self._deadline) if self._forkable else None
                except Lost:
                    parent.close()
                    continue
                if not child._process:
                    # The child takes it over. Left open, it might hold a file or a service that the child needs.
                    child._process, self._process, self._forkable = parent, None, False
                return child
        # Forking is off, or the prefix left a state that cannot be copied.
        await child.live()
        return child

    async def judge(self) -> Judgement:
        verdict = FAILED if self._forfeited or self._flags else await self._engine.judge(self)
        footprint = self._engine.footprint(self._process) if self._process else None
        return Judgement(verdict, sorted(self._flags), footprint=footprint)

    async def close(self) -> None:
        self._paused = False
        if self._process:
            self._process.close()

    async def live(self) -> Process:
        """This world's process, which is built from its steps if there is none."""
        async with self._building:
            if self._process is None or self._process.closed:
                self._process, self._forkable = await self._rebuild(), None
            return self._process

    async def ask(self, request: Message) -> Message:
        """A request that is no step. The answer is empty if the process is lost each time, or does not answer."""
        self._paused = False
        for _ in range(ATTEMPTS):
            process = await self.live()
            try:
                return await self._engine.call(process, request, self._deadline)
            except Lost:
                continue
        return {}

    @property
    def _deadline(self) -> float:
        return self._engine.settings.step_timeout + self._engine.settings.grace

    async def _run(self, process: Process, action: Action) -> Outcome:
        calls = [[call.name, call.arguments] for call in action.calls]
        request = {"op": "execute", "code": action.code, "calls": calls, "answer": action.answer}
        try:
            executed = _Executed.model_validate(await self._engine.call(process, request, self._deadline))
        except (Lost, ValidationError) as error:
            process.close()
            return Outcome(str(error), "deadline" if isinstance(error, Overdue) else "crash", failed=True)
        self._flags.update(executed.flags)
        return Outcome(**{key: value for key, value in executed if key != "flags"})

    async def _hand_over(self) -> Process | None:
        """Give this checkpoint's process to a later one, and keep a fork. The other way round, each checkpoint of a
        sweep would be a fork of a fork, and the kernel takes longer to fork with each generation."""
        async with self._asking:
            process = self._process
            if not (self._paused and self._forkable and process and not process.closed):
                return None
            try:
                copy = await self._engine.copy(process, self._deadline)
            except Lost:
                return None
            if not copy:
                return None
            if not self._paused:  # Its owner has closed it meanwhile, or played on.
                copy.close()
                return None
            self._process = copy
            return process

    async def _rebuild(self, earlier: "ProcessWorld | None" = None) -> Process:
        for attempt in range(1, ATTEMPTS + 1):
            if attempt == 1 and earlier and (process := await earlier._hand_over()):
                first, drift, self._flags = earlier._prefix_length, list(earlier.drift), set(earlier._flags)
                self._fresh = earlier._fresh.copy()
            else:
                first, drift, process = 0, [], await self._engine.start(self.task.id)
                self._fresh = FreshValues()
            try:
                fresh = self._fresh if self.task.exact else None
                drift += await replay_steps(partial(self._run, process), self._steps, fresh=fresh, first=first)
            except BaseException as error:
                process.close()
                if not isinstance(error, Diverged):
                    raise
                # A crash may have come from outside.
                if attempt == ATTEMPTS or error.ending != "crash":
                    raise (TaskFault if error.step_id < self._prefix_length else Unrepeatable)(str(error)) from error
            else:
                self.drift = [step_id for step_id in drift if step_id < self._prefix_length]
                return process
        raise AssertionError("unreachable")
