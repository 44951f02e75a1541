"""Where fresh workers come from: a warm parent that is forked, or a new process each where forking is off."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from replay.errors import Fatal
from replay.worlds.processes.process import Lost, Process, last_line

PATIENCE = 300.0
"""Seconds allowed for anything that runs no actor code."""
ATTEMPTS = 4


class _Family:
    """A started process and all its forks. They die when the lifeline closes, also with the driver."""

    def __init__(self, command: Sequence[str], home: Path, environment: dict[str, str], kept: Sequence[int]) -> None:
        ours, theirs = socket.socketpair()
        lifeline, self._lifeline = os.pipe()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self.leader = Process(ours, self._kill)
        self._forks = False
        try:
            self._popen = subprocess.Popen(
                [*command, str(theirs.fileno()), str(lifeline)],
                cwd=home,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._errors,
                pass_fds=(theirs.fileno(), lifeline, *kept),
                start_new_session=True,
            )
        finally:
            theirs.close()
            os.close(lifeline)

    async def start(self) -> None:
        try:
            await self.leader.greet(PATIENCE)
        except Lost as error:
            self._errors.seek(0)
            said = self._errors.read()
            raise Lost(
                last_line(said) if said.strip() else "it was killed each time, perhaps for lack of memory"
            ) from error

    async def fork(self) -> Process:
        self._forks = True
        return await self.leader.fork(PATIENCE)

    def _kill(self, pid: int) -> None:
        if self._forks and not self.leader.closed:
            # In a sandbox, pids mean something only inside, so the leader does it.
            with contextlib.suppress(Lost):
                if self.leader.tell({"op": "kill", "pid": pid}, []):
                    return
        self.close()

    def close(self) -> None:
        if self._lifeline >= 0:
            os.close(self._lifeline)
            self._lifeline = -1
            self.leader.close()
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._popen.pid, signal.SIGKILL)
            self._popen.wait()
            self._errors.close()


class ForkServer:
    def __init__(
        self, command: Sequence[str], home: Path, environment: dict[str, str], *, fork: bool, kept: Sequence[int] = ()
    ) -> None:
        """`command` is given a socket's descriptor and a lifeline's, which it passes to `serving.serve`. It also
        inherits the descriptors in `kept`."""
        self._kept = kept
        self._command, self._home, self._environment, self._fork = command, home, environment, fork
        self._families: list[_Family] = []
        self._starting = asyncio.Lock()

    async def warm(self) -> None:
        if self._fork:
            await self._parent()

    async def fresh(self) -> Process:
        """A worker that has opened nothing. Raises `Lost`."""
        if not self._fork:
            return (await self._start()).leader
        return await (await self._parent()).fork()

    def close(self) -> None:
        while self._families:
            self._families.pop().close()

    async def _parent(self) -> _Family:
        async with self._starting:
            if self._families and not self._families[0].leader.closed:
                return self._families[0]
            return await self._start()

    async def _start(self) -> _Family:
        cause = None
        for _ in range(ATTEMPTS):
            for ended in [family for family in self._families if family.leader.closed]:
                self._families.remove(ended)
                ended.close()
            family = _Family(self._command, self._home, self._environment, self._kept)
            self._families.append(family)
            try:
                await family.start()
                return family
            except Lost as error:
                cause = error
        raise Fatal(f"the engine does not start: {cause}")
