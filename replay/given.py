"""What this user has given on this machine, so that the same thing can be trusted when a folder names it.

A folder may be a stranger's. Each entry is an empty file that is named by its digest, so commands need no lock.
"""

import os
from contextlib import suppress
from pathlib import Path

from replay.files import cache_folder, digest

_unwritten: set[Path] = set()


def remember_given(*what: str) -> None:
    """Such as `remember_given("address", url)`. If the cache cannot be written, only this process remembers it."""
    if not was_given(*what):
        _unwritten.add(entry := _entry(what))
        with suppress(OSError):
            entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            entry.touch()
            _unwritten.discard(entry)


def was_given(*what: str) -> bool:
    return (entry := _entry(what)) in _unwritten or os.path.isfile(entry)  # noqa: PTH113


def _entry(what: tuple[str, ...]) -> Path:
    return cache_folder() / "given" / digest(what)
