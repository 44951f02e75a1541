"""Verdicts from clean processes, one per task that is being played. Each judges any number of end states."""

import asyncio
import time
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass, field

from replay.errors import TaskFault
from replay.files import digest
from replay.records import FAILED, Verdict
from replay.worlds.processes.fork_server import ATTEMPTS, PATIENCE, ForkServer
from replay.worlds.processes.process import Lost, Process, Refused

UNTOUCHED = '{"changes": {}, "hashes": {}}'
_REMEMBERED = 20_000
_IDLE_SECONDS = 10.0
_SPARE_SECONDS = 1.0
"""A judge that has been idle this long gives its process to the next task. A new one is slow until it has judged."""


class _Crashed(Exception):
    """The verifier gives no verdict on this state."""


@dataclass
class _Judge:
    process: Process | None = None
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    users: int = 0
    last_used: float = 0.0
    reusable: bool = False

    def close(self) -> None:
        if self.process:
            self.process.close()


class Verifier:
    def __init__(self, fork_server: ForkServer, residents: int) -> None:
        self._fork_server, self._residents = fork_server, residents
        self._judges: OrderedDict[str, _Judge] = OrderedDict()
        self._verdicts: OrderedDict[str, Verdict] = OrderedDict()

    async def judge(self, task_id: str, state: str) -> Verdict:
        """A state that crashes the verifier is the actor's fail, unless the untouched task crashes it too."""
        judge = self._judges.setdefault(task_id, _Judge())
        self._judges.move_to_end(task_id)
        judge.users += 1
        try:
            async with judge.turn:
                key = digest([task_id, state])
                if key not in self._verdicts:
                    self._verdicts[key] = await self._decide(judge, task_id, state)
                    if len(self._verdicts) > _REMEMBERED:
                        self._verdicts.popitem(last=False)
                return self._verdicts[key]
        finally:
            judge.users, judge.last_used = judge.users - 1, time.monotonic()
            self._retire()

    def close(self) -> None:
        while self._judges:
            self._judges.popitem()[1].close()

    def _retire(self) -> None:
        """Memory follows the tasks that are being played, and not those that have been."""
        for name, judge in list(self._judges.items()):
            stale = time.monotonic() - judge.last_used > _IDLE_SECONDS
            if not judge.users and (stale or len(self._judges) > self._residents):
                self._judges.pop(name).close()

    async def _process(self) -> Process:
        for name, judge in self._judges.items():
            spare = judge.reusable and not judge.users and time.monotonic() - judge.last_used > _SPARE_SECONDS
            if spare and judge.process and not judge.process.closed:
                del self._judges[name]
                return judge.process
        return await self._fork_server.fresh()

    async def _decide(self, judge: _Judge, task_id: str, state: str) -> Verdict:
        with suppress(_Crashed):
            return await self._ask(judge, task_id, state)
        try:
            await self._ask(judge, task_id, UNTOUCHED)
        except _Crashed as error:
            raise TaskFault(f"task {task_id} is broken: its verifier fails on the untouched task ({error})") from error
        # The first crash may have been an accident, such as a machine that was short of memory.
        with suppress(_Crashed):
            return await self._ask(judge, task_id, state)
        return FAILED

    async def _ask(self, judge: _Judge, task_id: str, state: str) -> Verdict:
        deaths, cause = 0, None
        for _ in range(ATTEMPTS):
            judging = False
            try:
                if judge.process is None or judge.process.closed:
                    judge.process = await self._process()
                    opened = await judge.process.call({"op": "open", "task_id": task_id}, PATIENCE)
                    judge.reusable = opened["reusable"]
                judging = True
                reply = await judge.process.call({"op": "judge", "state": state}, PATIENCE)
            except Lost as error:
                deaths, cause = deaths + (judging and not isinstance(error, Refused)), error
                continue
            if "crash" in reply:
                judge.close()
                raise _Crashed(reply["crash"])
            if reply.pop("spent", False):
                judge.close()
            return Verdict(**reply)
        if deaths == ATTEMPTS:
            raise _Crashed(cause)
        raise TaskFault(f"task {task_id} cannot be judged: {cause}")
