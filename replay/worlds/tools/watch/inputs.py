"""Which of the files that an episode used are its world's inputs: the user's code and data."""

import os
import re
import site
import sys
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import get_args

from replay.worlds.footprint import Aspect, Input, stamp, state_of

_OUR_HOME = Path(__file__).resolve().parents[4]
_SYSTEM = ["/usr", "/usr/local", "", sys.prefix, sys.base_prefix]
_LIBRARIES = (
    *(f"{top}/{part}/" for top in _SYSTEM for part in ("lib", "lib64", "libexec", "bin", "sbin", "share", "include")),
    *(f"{folder}/" for folder in ("/etc", sysconfig.get_path("stdlib"), site.getusersitepackages())),
    *(f"{_OUR_HOME / package}/" for package in ("curator", "replay", "actor_rl")),
)
_INSTALLED = re.compile("/(site|dist)-packages(/|$)")
_SETTINGS = re.compile(
    rf".*/\.env(\.\w+)?|{re.escape(os.path.expanduser('~'))}/\.([^/]*|(ssh|aws|azure|kube|docker|gnupg|config)/.*)"  # noqa: PTH111
)
"""They hold keys and preferences. Like the environment, they may change while a run goes on."""


def is_library(path: str) -> bool:
    return f"{path}/".startswith(_LIBRARIES) or bool(_INSTALLED.search(path))


@dataclass
class FileUse:
    """What one worker did with files."""

    new: dict[tuple[str, Aspect], bool] = field(default_factory=dict)
    """What it has read since `Inputs.settle`, and whether it named each path from the working directory."""
    inputs: dict[tuple[str, Aspect], Input | None] = field(default_factory=dict)
    written: set[str] = field(default_factory=set)
    made: set[str] = field(default_factory=set)
    """The folders that it created, and the files that it created under a new name."""
    writable: dict[str, object] = field(default_factory=dict)
    """The stamps of files that it opened to read or write, as SQLite does, and has not been seen to change."""
    changed: set[str] = field(default_factory=set)
    """Those of `written` that it did more to than add lines, as to a log."""

    def copy(self) -> "FileUse":
        return FileUse(inputs=dict(self.inputs))

    def leaves_state(self) -> bool:
        """A library's cache is none."""
        return any(os.path.lexists(path) and "/.cache/" not in path for path in list(self.changed))

    def has_read(self, path: str) -> bool:
        return any((path, aspect) in read for read in (self.inputs, self.new) for aspect in get_args(Aspect))

    def owns(self, path: str) -> bool:
        return path in self.written or self.has_made(path)

    def has_made(self, path: str) -> bool:
        return bool(self.made) and not self.made.isdisjoint((path, *map(str, PurePath(path).parents)))


class Inputs:
    """Hashes each file once, unless it changes."""

    def __init__(self) -> None:
        self._states: dict[str, tuple[object, str]] = {}

    def settle(self, files: FileUse, new: dict[tuple[str, Aspect], bool]) -> None:
        """Note the state of what a worker has just read."""
        for (path, aspect), relative in new.items():
            skipped = files.owns(path) or _SETTINGS.fullmatch(path)
            suffixes = _listed_suffixes(path, [*files.inputs, *new]) if aspect == "names" and not skipped else None
            state = "" if skipped or suffixes == [] else self._state(path, aspect, suffixes)
            found = Input(path=path, aspect=aspect, suffixes=suffixes, state=state, relative=relative)
            files.inputs[path, aspect] = found if state else None

    def _state(self, path: str, aspect: Aspect, suffixes: list[str] | None) -> str:
        if aspect != "content":
            return state_of(Path(path), aspect, suffixes)
        now = stamp(path)
        if path not in self._states or self._states[path][0] != now:
            self._states[path] = now, state_of(Path(path), aspect, None)
        return self._states[path][1]


def _listed_suffixes(folder: str, read: list[tuple[str, Aspect]]) -> list[str] | None:
    """None stands for all names. Scripts and runs are kept in the folder of the code, and in the working directory.
    So there, only the kinds of data file that the world read count: `[".json"]` if it read `orders.json`."""
    if folder not in (str(Path.cwd()), *map(os.path.abspath, sys.path)) and not any(Path(folder).glob("*.py")):
        return None
    beside = (Path(path) for path, aspect in read if aspect == "content" and Path(path).parent == Path(folder))
    return sorted({path.suffix for path in beside} - {".py", ""})
