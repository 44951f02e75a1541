"""The worker process of a tool world: it makes an actor's calls, and asks the world's check.

It imports only the standard library, since BFCL's interpreter runs it too.
"""

import importlib
import json
import resource
import signal
import sys
import traceback
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from replay.errors import Fault
from replay.secrets import SHORTEST, mask
from replay.worlds.processes.serving import Message, serve

Arguments = dict[str, Any] | str
"""Text, if the model did not write a JSON object."""
Made = tuple[str, Arguments, str]
"""A call's name, its arguments and its result."""


class Refused(Exception):
    """A call that was not made. Its message is all that the actor sees."""


class StepTimeout(BaseException):
    """Not an `Exception`, so that a tool's own handlers let it pass."""


class Session(ABC):
    """One task's state."""

    @abstractmethod
    def call(self, name: str, arguments: Arguments) -> str:
        """The result as the actor sees it. The actor also sees whatever this raises."""

    @abstractmethod
    def after_step(self, answer: str, made: Sequence[Made]) -> Message:
        """The step's `ending`, and the user's `followup` if the actor has ended its turn."""

    @abstractmethod
    def check(self) -> Message:
        """The fields of a `Verdict`."""

    def tools(self) -> list[Message]:
        """The schemas, if they could not be known before the task was opened."""
        return []

    def can_fork(self) -> bool:
        return True

    def describe(self, error: BaseException) -> str:
        return f"Error: {error}" if isinstance(error, Refused) else f"Error: {type(error).__name__}: {error}"

    def examine(self, calls: list[tuple[str, Arguments]]) -> list[str]:
        """What would make this world unfit for replay, as far as making these calls shows."""
        return []


def require_object(name: str, arguments: Arguments) -> dict[str, Any]:
    if isinstance(arguments, str):
        what = f"the arguments of {name} are not a JSON object" if name else "that call is malformed"
        raise Refused(f"{what}: {arguments[:200]}")
    return arguments


class Role:
    native_threads = True
    _session: Session
    _limits: Message

    def __init__(self, setup: Message) -> None:
        self._setup = setup

    def warm(self) -> None:
        module = importlib.import_module(self._setup["module"])
        self._open = module.prepare(self._setup["world"])
        # What follows is done once, and not in every fork.
        mask(" " * SHORTEST)
        self._used = _memory_in_use()

    def pause(self) -> None:
        """A world with threads says that it cannot be forked."""

    def answer(self, request: Message) -> Message:
        try:
            return self._answer(request)
        except Fault as fault:
            return {"fault": _text(str(fault) or "it gives no cause", 500)}
        except Exception as error:
            return {"error": _cause(error)}

    def _answer(self, request: Message) -> Message:
        if request["op"] == "load":
            found, self._used = self._open.load(), _memory_in_use()
            return dict(found)
        if request["op"] == "open":
            self._limits = request["limits"]
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # A tool that starts a program needs its exit status.
            signal.signal(signal.SIGALRM, _time_is_up)
            _cap_memory(self._used, self._limits["memory_mb"])
            self._session = self._open(request["task"])
            return {"tools": self._session.tools()}
        if request["op"] == "execute":
            return self._execute(request["calls"], request["answer"])
        try:
            with self._timed():
                return {"value": getattr(self._session, request["op"])(*request.get("arguments", ()))}
        except BaseException as error:
            return {"raised": _cause(error)}

    def _execute(self, calls: list[tuple[str, Arguments]], answer: str) -> Message:
        results: list[Message] = []
        try:
            with self._timed():
                for name, arguments in calls:
                    results.append(self._call(name, arguments))
        except MemoryError:
            return {"ending": "memory"}
        except StepTimeout:
            late = f"Error: the step was stopped at its limit of {self._limits['step_timeout']} seconds"
            results += [{"text": late, "failed": True}] * (len(calls) - len(results))
        failed = any(result["failed"] for result in results)
        made = [(name, arguments, result["text"]) for (name, arguments), result in zip(calls, results, strict=True)]
        return {"results": results, "failed": failed} | self._session.after_step(answer, made)

    def _call(self, name: str, arguments: Arguments) -> Message:
        try:
            text, failed = self._session.call(name, arguments), False
        except (MemoryError, StepTimeout):
            raise
        except BaseException as error:  # A tool may call sys.exit.
            if fault := _fault_in(error):
                raise Fault(f"the tool {name} raised a Fault: {fault}") from error
            text, failed = self._session.describe(error), True
        return {"text": _text(text, self._limits["output_chars"]), "failed": failed}

    @contextmanager
    def _timed(self) -> Iterator[None]:
        signal.setitimer(signal.ITIMER_REAL, self._limits["step_timeout"])
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)


def _time_is_up(*_: object) -> NoReturn:
    raise StepTimeout("it ran past engine.step_timeout")


def _memory_in_use() -> int | None:
    with suppress(OSError):  # Only Linux has this file.
        return int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    return None


def _cap_memory(used: int | None, megabytes: int) -> None:
    if used is not None:
        with suppress(OSError, ValueError):  # A lower limit may be in force.
            resource.setrlimit(resource.RLIMIT_DATA, (used + megabytes * 2**20,) * 2)


def _fault_in(error: BaseException) -> Fault | None:
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, map(_fault_in, error.exceptions)), None)
    return error if isinstance(error, Fault) else None


def _cause(error: BaseException) -> str:
    """With the line of the world's code that raised it, or that called the library which did."""
    ours = str(Path(__file__).parents[1])
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
    frames = [frame for frame in frames if "/lib/python" not in frame.filename] or frames
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return _text(f"{type(error).__name__}: {error}", 500) + place


def _text(text: str, chars: int) -> str:
    text = mask(text)
    kept = text if len(text) <= chars else f"{text[:chars]}\n[cut: {len(text)} characters in all]"
    return kept.encode(errors="backslashreplace").decode()


def main() -> NoReturn:
    setup, *descriptors = sys.argv[1:]
    del sys.argv[1:]
    serve(Role(json.loads(Path(setup).read_bytes())), *map(int, descriptors))
