"""One start of a program: its calls as they come, and the watch over its time, memory and output."""

import asyncio
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from replay.limits import MAX_PROGRAM_OUTPUT_BYTES
from replay.programs.gateway import Gateway, Incoming, Line
from replay.programs.process import Running
from replay.protocols import Killed, Unjudged
from replay.settings.engines import ProgramSettings

_KEYS = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY")
_OTHER_KEYS = ("ANTHROPIC_AUTH_TOKEN", "OPENAI_ADMIN_KEY")
_LOOK_SECONDS = 0.5


@dataclass(frozen=True)
class Site:
    """What all the programs of one engine share."""

    settings: ProgramSettings
    gateway: Gateway
    scratch: Path
    starts: asyncio.Semaphore
    """Programs queue to start, so that a crowd of imports cannot run one of them into its time limit."""


class Launch:
    def __init__(self, site: Site, on_call: Callable[[Incoming], None]) -> None:
        self._site, self._settings, self._on_call = site, site.settings, on_call
        self._changed = asyncio.Event()
        self._error: Exception | None = None
        self._running: Running | None = None
        self._stack = AsyncExitStack()
        self._starting, self._cpu_seconds = False, 0.0
        self._early_verdict: object = None
        self.line = Line(
            self._take, lambda why: self.fail(Unjudged(f"the program made a call that cannot be used: {why}"))
        )
        self.side_calls = 0
        """How many are under way. The program's time limit waits for them."""

    async def start(self, task: Mapping[str, Any]) -> None:
        await self._site.starts.acquire()
        self._starting = True
        self._stack.callback(self._has_started)
        scratch = Path(tempfile.mkdtemp(dir=self._site.scratch))
        self._stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        (file := scratch.with_suffix(".json")).write_text(json.dumps(task) + "\n")
        self._stack.callback(file.unlink, missing_ok=True)
        self._stack.enter_context(self._site.gateway.answering(self.line))
        environment = self._environment() | {"CURATOR_SCRATCH": str(scratch)}
        self._running = await Running.start(self._settings.words, self._settings.root, environment, file, self.wake)
        self._stack.push_async_callback(self._running.stop)

    async def close(self) -> None:
        await self._stack.aclose()

    def wake(self) -> None:
        self._changed.set()

    def fail(self, error: Exception) -> None:
        """Whoever waits for the program next raises it."""
        self._error = self._error or error
        self.wake()

    @property
    def ended(self) -> bool:
        return self._running is not None and self._running.status is not None

    @property
    def verdict(self) -> dict[str, Any] | None:
        """A line that came before its last call was not the verdict of a program that crashed after that."""
        assert self._running
        stale = self._running.status and self._running.verdict is self._early_verdict
        return None if stale else self._running.verdict

    def unjudged(self, what: str) -> Unjudged:
        assert self._running
        status = f", and ended with status {self._running.status}" if self._running.status else ""
        return Unjudged(f"the program {what}{status}. {self._running.last_words()}")

    async def until(self, ready: Callable[[], object]) -> None:
        """Wait for `ready`, or for the program's end. Raises whatever went wrong in between."""
        loop = asyncio.get_running_loop()
        deadline, look = loop.time() + self._settings.step_timeout, loop.time() + _LOOK_SECONDS
        while True:
            self._changed.clear()
            self._require_sound()
            if ready() or self.ended:
                return
            if loop.time() >= deadline:
                raise self.unjudged(
                    f"neither called the model nor ended for {self._settings.step_timeout} s (--step-timeout)"
                )
            if loop.time() >= look:
                self._look()
                look = loop.time() + _LOOK_SECONDS
            waits_for_us = self.side_calls
            with suppress(TimeoutError):
                async with asyncio.timeout_at(min(look, deadline)):
                    await self._changed.wait()
            if waits_for_us or self.side_calls:
                deadline = loop.time() + self._settings.step_timeout

    def _require_sound(self) -> None:
        assert self._running
        if self._error:
            raise self._error
        if self._running.floods:
            raise Unjudged(f"the program printed more than the limit of {MAX_PROGRAM_OUTPUT_BYTES >> 20} MiB")
        # A shell script that ends its children with `kill 0` ends itself too, after its verdict.
        if (signal := self._running.signal) and not (signal == "SIGTERM" and self.verdict):
            killed = self.unjudged(f"was killed by {signal}")
            raise Killed(str(killed)) if self._settings.outside else killed

    def _look(self) -> None:
        assert self._running
        seconds, memory = self._running.usage()
        if memory > self._settings.memory_mb * 2**20:
            raise Unjudged(f"the program used more than {self._settings.memory_mb} MB (engine.memory_mb)")
        if seconds == self._cpu_seconds:  # It only waits, so it need not keep others from starting.
            self._has_started()
        self._cpu_seconds = seconds

    def _has_started(self) -> None:
        if self._starting:
            self._starting = False
            self._site.starts.release()

    def _take(self, call: Incoming) -> None:
        self._has_started()
        self._early_verdict = self._running and self._running.verdict
        try:
            self._on_call(call)
        except Exception as error:  # It belongs to the episode, not to the gateway.
            self.fail(error)
        self.wake()

    def _environment(self) -> dict[str, str]:
        """The user's, without the keys of the models' servers under any name."""
        url, names = self._site.gateway.url, {*_KEYS, *_OTHER_KEYS, *self._settings.key_variables}
        keys = {value for name in names if len(value := os.environ.get(name, "")) >= 12}
        own = {name: value for name, value in os.environ.items() if name not in names and value not in keys}
        direct = ",".join(filter(None, [own.get("no_proxy") or own.get("NO_PROXY"), "127.0.0.1"]))
        # With a fixed hash seed, a set is in the same order in every run. Traces would go out with our token.
        return (
            {"PYTHONHASHSEED": "0", "OPENAI_AGENTS_DISABLE_TRACING": "1"}
            | own
            | dict.fromkeys(_KEYS, self.line.token)
            | dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), f"{url}/v1")
            | dict.fromkeys(("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"), url)
            | dict.fromkeys(("no_proxy", "NO_PROXY"), direct)
            | {"CURATOR_SIDE_URL": f"{url}/side/v1", "PWD": self._settings.root}
        )
