"""Runs a command to its end, under progress bars."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from curator.cli.terminal import progress_bars
from curator.session.session import Session

T = TypeVar("T")


def run_command(
    command: Callable[..., Coroutine[Any, Any, T]], plan: object, *arguments: object, **options: object
) -> tuple[T, Session]:
    with progress_bars() as progress:
        session = Session(progress)
        return asyncio.run(command(plan, session, *arguments, **options)), session
