"""Worlds whose state is a working tree and /tmp. A checkpoint is a copy of both."""

import asyncio
import os
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from replay.errors import TaskFault
from replay.files import digest
from replay.protocols import Action, Judgement, Outcome, Task, Unrepeatable
from replay.records import FAILED, FAILURE, Ending, Step, Verdict
from replay.worlds.prefix import replay_steps
from replay.worlds.swe.instances import Instance
from replay.worlds.swe.sandbox import Unstarted
from replay.worlds.swe.testbed import MAX_PATCH_BYTES, SharedResources, Testbed
from replay.worlds.swe.trees import remove_folder, settled, survey

_SUBMITTED = ".submitted"
_SUBMIT = f"submit() {{ : > /tmp/{_SUBMITTED}; exit 0; }}; "
_IDLE_TESTBEDS, _REMEMBERED = 4, 20_000
_ATTEMPTS = 3


class SweEngine:
    def __init__(self, find_instance: Callable[[str], Instance], shared: SharedResources) -> None:
        self._find_instance, self._shared = find_instance, shared
        self._testbeds: OrderedDict[str, Testbed] = OrderedDict()
        self._users: Counter[str] = Counter()
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._faults: dict[str, str | None] = {}
        self._verdicts: OrderedDict[str, Verdict] = OrderedDict()

    def task(self, task_id: str) -> Task:
        return self._find_instance(task_id).as_task()

    async def open(self, task_id: str, prefix: Sequence[Step] = ()) -> "SweWorld":
        self.task(task_id)
        self._users[task_id] += 1
        try:
            testbed = await self._testbed(task_id)
            for _ in range(_ATTEMPTS):
                world = SweWorld(self, testbed, await testbed.copy(testbed.untouched))
                try:
                    world.drift = await replay_steps(world.execute, prefix)
                    return world
                except BaseException as error:
                    await world.close()
                    if not isinstance(error, Unrepeatable):
                        raise
            raise TaskFault(f"the sandbox of task {task_id} was killed from outside, {_ATTEMPTS} times")
        finally:
            await self.release(task_id)

    async def verdict(self, testbed: Testbed, patch: str) -> Verdict:
        key = digest([testbed.instance.instance_id, patch])
        async with self._turns[key]:
            verdict = self._verdicts.get(key) or await testbed.verdict(patch)
            self._verdicts[key] = verdict
        self._turns.pop(key, None)
        if len(self._verdicts) > _REMEMBERED:
            self._verdicts.popitem(last=False)
        return verdict

    def hold(self, task_id: str) -> None:
        self._users[task_id] += 1

    async def release(self, task_id: str) -> None:
        self._users[task_id] -= 1
        idle = [
            self._testbeds.pop(name) for name in [n for n in self._testbeds if not self._users[n]][:-_IDLE_TESTBEDS]
        ]
        for testbed in idle:
            await settled(remove_folder, testbed.untouched)

    async def _testbed(self, task_id: str) -> Testbed:
        async with self._turns[task_id]:
            try:
                if task_id not in self._testbeds and not self._faults.get(task_id):
                    self._testbeds[task_id] = await settled(Testbed, self._find_instance(task_id), self._shared)
                if task_id not in self._faults:
                    await self._testbeds[task_id].validate()
                    self._faults[task_id] = None
            except (TaskFault, Unstarted) as error:
                self._faults[task_id] = f"task {task_id} is broken: {error}"
            if self._faults[task_id]:
                raise TaskFault(self._faults[task_id])
            self._testbeds.move_to_end(task_id)
            return self._testbeds[task_id]


class SweWorld:
    def __init__(self, engine: SweEngine, testbed: Testbed, state: Path) -> None:
        self._engine, self._testbed, self._state = engine, testbed, state
        self._forfeited = self._closed = False
        self._survey: tuple[float, str] | None = None
        self.drift: list[int] = []
        engine.hold(testbed.instance.instance_id)

    async def execute(self, action: Action) -> Outcome:
        if not action.code.strip():
            return Outcome(f"{FAILURE} The reply holds no command in a fenced block.", failed=True)
        testbed, before = self._testbed, self._survey or await asyncio.to_thread(survey, self._state)
        for _ in range(_ATTEMPTS):
            with suppress(Unstarted):
                ran = await testbed.run(self._state, _SUBMIT + action.code)
                break
        else:
            # If the untouched task's sandbox does not start either, this raises, and it was not the actor's doing.
            await testbed.test("")
            return self._forfeit("The command left a state in which no other can run.", "crash")
        self._survey = size, stamp = await asyncio.to_thread(survey, self._state)
        if ran.stopped == "memory" or size > testbed.most_bytes:
            return self._forfeit("The episode went past its cap on memory, processes or disk space.", "memory")
        testbed.require_room()
        head = f"{FAILURE} Exit status {ran.status}.\n" if ran.status else ""
        if ran.stopped:
            head = f"{FAILURE} The command was stopped after {testbed.limits.seconds:g} seconds.\n"
        submitted = os.path.lexists(self._state / "tmp" / _SUBMITTED)
        return Outcome(head + ran.text, "completed" if submitted else None, stamp != before[1], bool(head))

    async def fork(self) -> "SweWorld":
        child = SweWorld(self._engine, self._testbed, await self._testbed.copy(self._state))
        child.drift, child._forfeited = list(self.drift), self._forfeited
        child._survey = self._survey
        return child

    async def judge(self) -> Judgement:
        if self._forfeited:
            return Judgement(FAILED)
        patch = await self._testbed.patch_of(self._state)
        if patch is None:
            return Judgement(FAILED, [f"a patch that is unreadable or over {MAX_PATCH_BYTES >> 20} MiB"])
        return Judgement(await self._engine.verdict(self._testbed, patch), patch=patch)

    async def close(self) -> None:
        if not self._closed:
            self._closed = True
            await settled(remove_folder, self._state)
            await self._engine.release(self._testbed.instance.instance_id)

    def _forfeit(self, why: str, ending: Ending) -> Outcome:
        self._forfeited = True
        return Outcome(f"{FAILURE} {why}", ending, failed=True)
