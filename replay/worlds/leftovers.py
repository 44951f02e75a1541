"""The files that a user's world left behind on this machine, in whatever command.

A run may only have seen its world look for such a file in vain. That it is there now does not change the world.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from replay.files import cache_folder, digest, write_atomically


def note_leftovers(world: str, paths: Iterable[str]) -> None:
    known = _read(world)
    kept = {path: mark for path, mark in known.items() if mark == _mark(path)}
    kept |= {path: mark for path in paths if (mark := _mark(path))}
    if kept != known:
        with suppress(OSError):  # Without the note, such a run is refused.
            _file(world).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(_file(world), [json.dumps(kept).encode()])


def is_leftover(world: str, path: str) -> bool:
    """Whether it is still as the world left it."""
    return _read(world).get(path) == _mark(path)


def _mark(path: str) -> str:
    with suppress(OSError):
        found = Path(path).stat()
        return f"{found.st_ino} {found.st_ctime_ns}"
    return ""


def _file(world: str) -> Path:
    return cache_folder() / "leftovers" / f"{digest(world)[:16]}.json"


def _read(world: str) -> dict[str, str]:
    with suppress(OSError, ValueError):
        return dict(json.loads(_file(world).read_bytes()))
    return {}
