"""API calls, answered where they are made. Stock AppWorld hands each to a thread with an event loop, and that
hands each part of it to a pool of threads. No app ever waits for anything, so a plain call does the same work."""

import asyncio
import importlib
import signal
import sys
from collections.abc import Callable, Coroutine
from contextvars import copy_context
from typing import Any, ClassVar, Self

from appworld import requester

_testing: Any = importlib.import_module("fastapi.testclient")
_FRAMES = 1000
"""As many as a thread of its own would give a call."""


class Caller:
    """Stands for the portal through which Starlette's test client reaches its event loop."""

    answering: ClassVar[bool] = False
    """Whether the code that runs now is an app's."""

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if not arguments:  # The client asks for an event, which nobody waits for, or for the app's answer.
            return asyncio.Event()
        # A step's time limit is a signal. In stock AppWorld too, a call that has begun is finished.
        blocked, frames = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM]), sys.getrecursionlimit()
        try:
            sys.setrecursionlimit(frames + _FRAMES)
            Caller.answering = True
            return copy_context().run(_finish, function(*arguments))
        finally:
            Caller.answering = False
            sys.setrecursionlimit(frames)
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


class DirectClient(_testing.TestClient):  # type: ignore[misc]
    """It has no thread, so it can be forked at any time."""

    portal = Caller()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass


def answer_directly() -> None:
    async def run_here(function: Callable[..., Any], *arguments: Any, **_: Any) -> Any:
        return function(*arguments)

    requester.TestClient = DirectClient
    for module in ("anyio.to_thread", "fastapi_login.fastapi_login"):
        vars(importlib.import_module(module))["run_sync"] = run_here


def _finish(coroutine: Coroutine[Any, Any, Any]) -> Any:
    try:
        coroutine.send(None)
    except StopIteration as done:
        return done.value
    coroutine.close()
    raise RuntimeError("an app waited for something, which none does in AppWorld 0.1.3.post1")
