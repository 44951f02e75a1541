"""Whether a user's tools may reach outside their process: connect somewhere, or start a program."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from replay.errors import BadInput

_collecting = ContextVar("collecting", default=False)
ADVICE = (
    "Replay runs tools again, many times and at once. Give --outside shared if that is a test system which each "
    "episode resets, or --outside separate if each episode has its own state there, or only reads."
)


class ReachesOutside(BadInput):
    """A world needs something outside its process, and the user has not said that it may be used again and again."""

    def __init__(self, what: str) -> None:
        super().__init__(what)
        self.what = what

    def __str__(self) -> str:
        return f"{self.what}. {ADVICE}"


@contextmanager
def collecting() -> Iterator[None]:
    """An engine that is opened in here plays each task once, as the user asked. So its tools may reach outside."""
    token = _collecting.set(True)
    try:
        yield
    finally:
        _collecting.reset(token)


def is_collecting() -> bool:
    return _collecting.get()
