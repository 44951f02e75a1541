"""A running program: its output, its verdict and its end."""

import asyncio
import json
import os
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import psutil

from replay.errors import Fault
from replay.limits import MAX_PROGRAM_OUTPUT_BYTES
from replay.secrets import mask

_KEEPER = [sys.executable, "-I", "-S", str(Path(__file__).with_name("keeper.py"))]
_LONGEST_LINE = 2**20
_KEPT_BYTES = 4096
_SHOWN_CHARS = 800
_PATIENCE = 10
_CENSUS_SECONDS = 0.5
_TRACEBACK = "Traceback (most recent call last):"


@lru_cache(maxsize=1)
def _children(moment: int) -> dict[int, list[psutil.Process]]:
    """By the parent's id. Listing the machine's processes is slow, so all programs share the list of one moment."""
    children = defaultdict[int, list[psutil.Process]](list)
    for process in psutil.process_iter(["ppid"]):
        children[process.info["ppid"]].append(process)
    return children


class Running(asyncio.SubprocessProtocol):
    """Of its output, only the last verdict and the last lines are kept."""

    _transport: asyncio.SubprocessTransport

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._line = b""
        self._ends = {1: b"", 2: b""}
        self._written = 0
        self._ended = asyncio.Event()
        self.verdict: dict[str, Any] | None = None

    @classmethod
    async def start(
        cls,
        command: Sequence[str],
        folder: str,
        environment: Mapping[str, str],
        task: Path,
        on_change: Callable[[], None],
    ) -> Self:
        running = cls(on_change)
        try:
            running._transport, _ = await asyncio.get_running_loop().subprocess_exec(
                lambda: running, *_KEEPER, str(task), *command, cwd=folder, env=environment, start_new_session=True
            )
        except OSError as error:
            raise Fault(f"the program could not be started: {error}") from error
        return running

    @property
    def status(self) -> int | None:
        """None until it has ended, and all its output has been read."""
        return self._transport.get_returncode() if self._ended.is_set() else None

    @property
    def signal(self) -> str | None:
        """The one that killed it, if any did."""
        status = self.status or 0
        with suppress(ValueError):
            return signal.Signals(-status if status < 0 else status - 128).name
        return None

    @property
    def floods(self) -> bool:
        return self._written > MAX_PROGRAM_OUTPUT_BYTES

    def last_words(self) -> str:
        """A sentence with the end of its error output, or else of its output."""
        streams = [(2, "error output"), (1, "output")]
        if self.status == 0 and not self.verdict and b"passed" in self._ends[1]:
            streams.reverse()  # It meant to give a verdict, and this shows what it gave.
        for stream, name in streams:
            # Indented, and without its heading, a program's traceback is not taken for one of ours.
            text = mask(self._ends[stream].decode(errors="replace")).replace(_TRACEBACK, "").strip()[-_SHOWN_CHARS:]
            if lines := ["".join(c if c.isprintable() else " " for c in line) for line in text.splitlines()]:
                return "\n  ".join([f"The end of its {name}:", *lines])
        return "It printed nothing."

    def usage(self) -> tuple[float, int]:
        """The CPU seconds and the bytes of memory of all its processes."""
        seconds, memory = 0.0, 0
        children = _children(int(time.monotonic() / _CENSUS_SECONDS))
        family = list(children.get(self._transport.get_pid(), ()))
        for process in family:
            family += children.get(process.pid, ())
            with suppress(psutil.Error):
                used = process.memory_info()
                memory += used.rss - getattr(used, "shared", 0)
                seconds += sum(process.cpu_times()[:4])
        return seconds, memory

    async def stop(self) -> None:
        """Returns once none of its processes is left."""
        if keepers_input := self._transport.get_pipe_transport(0):
            keepers_input.close()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._ended.wait(), _PATIENCE)
        self._transport.close()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._written += len(data)
        self._ends[fd] = (self._ends[fd] + data)[-_KEPT_BYTES:]
        if self.floods:
            self._on_change()
        elif fd == 1:
            lines, _, rest = (self._line + data).rpartition(b"\n")
            self._line = rest[-_LONGEST_LINE:]
            self._find_verdict(lines)

    def process_exited(self) -> None:
        with suppress(OSError):  # The keeper itself may have been killed.
            os.killpg(self._transport.get_pid(), signal.SIGKILL)
        # A process that escaped would hold the pipes open.
        asyncio.get_running_loop().call_later(_PATIENCE, self._transport.close)

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def connection_lost(self, exc: Exception | None) -> None:
        self._find_verdict(self._line)
        self._ended.set()
        self._on_change()

    def _find_verdict(self, lines: bytes) -> None:
        for line in reversed(lines.splitlines()) if b'"passed"' in lines else ():
            with suppress(ValueError, RecursionError):
                if isinstance(value := json.loads(line.decode("utf-8-sig", "replace")), dict) and "passed" in value:
                    self.verdict = value
                    return
