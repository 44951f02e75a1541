"""Work that start-up leaves until some episode needs it. This module imports no AppWorld."""

import importlib
import mmap
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_PLACES = 4096


class Deferred:
    """A fork marks what it needed in memory that its family shares, and a process does all that is marked before
    it forks. So each piece is paid for about twice, and not in every episode."""

    def __init__(self) -> None:
        self._pending: dict[int, Callable[[], object]] = {}
        self._needed = mmap.mmap(-1, _PLACES)
        self._added = 0

    def add(self, work: Callable[[], object]) -> Callable[[], None]:
        """Call this in the warm parent. `work` must bear repeating. Returns the function that marks it as needed."""
        place = self._added
        self._pending[place], self._added = work, place + 1
        return lambda: self._needed.__setitem__(place % _PLACES, 1)

    def catch_up(self) -> None:
        for place in [place for place in self._pending if self._needed[place % _PLACES]]:
            self._pending.pop(place)()


deferred = Deferred()


class _Later:
    """Stands for a module until something in it is used."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._mark = deferred.add(lambda: importlib.import_module(name))

    def __getattr__(self, attribute: str) -> Any:
        self._mark()
        return getattr(importlib.import_module(self._name), attribute)


def trim_imports() -> None:
    """Call this before AppWorld is imported. It imports libcst's matchers, a fifth of its import time, and uses
    them only on code that has an import statement. IPython and httpcore import two libraries only if they can."""
    sys.modules.update(dict.fromkeys(("jedi", "trio")))  # type: ignore[arg-type]
    with suppress(ImportError):
        vars(importlib.import_module("libcst")).setdefault("matchers", _Later("libcst.matchers"))
