"""What a user's world was seen to depend on: the files that it read, and whether it reached outside its process.

Only playing shows this, so it cannot be part of an identity. A run or a training folder keeps it in footprint.jsonl.
"""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from replay.errors import BadInput
from replay.files import digest, expand, file_digest
from replay.protocols import Engine, Judgement, Task, World
from replay.records import Record, Step, Value
from replay.secrets import masked
from replay.settings.engines import PROGRAM, EngineSettings
from replay.store.jsonl import read_records, write_records
from replay.store.run import Run
from replay.worlds.leftovers import is_leftover
from replay.worlds.outside import ReachesOutside, is_collecting

FILE = "footprint.jsonl"
Aspect = Literal["content", "names", "presence"]


class Input(Value):
    path: str
    aspect: Aspect
    state: str
    suffixes: list[str] | None = None
    """If only some of a folder's names count."""
    relative: bool = False
    """Whether the world named it from the working directory."""


class Footprint(Record):
    """Of one episode. In the file, each line has only what the earlier lines lack."""

    start: str
    """The working directory."""
    home: str
    """The folder of the world's file."""
    inputs: list[Input] = []
    written: list[str] = []
    """These paths are the world's state, and no longer count as inputs."""
    reached: str = ""


def stamp(path: str) -> object:
    """It changes when the file is written. A SQLite database may have its latest writes in a file beside it."""
    marks = []
    for name in (path, f"{path}-wal"):
        with suppress(OSError):
            found = Path(name).stat()
            marks += [(found.st_ino, found.st_size, found.st_mtime_ns)] if found.st_size or name == path else []
    return marks


def state_of(path: Path, aspect: Aspect, suffixes: Sequence[str] | None) -> str:
    """Empty for what has no state to compare, such as a pipe."""
    try:
        if not path.exists():
            return "absent"
        if aspect == "names":
            names = [e.name for e in path.iterdir() if e.name[0] != "." and (not suffixes or e.suffix in suffixes)]
            return digest(sorted(os.fsencode(name).hex() for name in names))
        if not path.is_file():
            return "" if aspect == "content" or path.is_dir() else "present"
        if aspect == "presence":
            return "present"
        log = path.with_name(f"{path.name}-wal")
        return file_digest(path) + (file_digest(log) if log.is_file() and log.stat().st_size else "")
    except OSError:
        return "unreadable"


def home_of(settings: EngineSettings) -> Path:
    place = settings.world.rpartition(":")[0]
    return (expand(place).parent if place.endswith(".py") else Path(settings.root)).absolute()


class Ledger:
    """The footprint of all the episodes in a folder. Only the holder of the folder's lock may change it."""

    def __init__(self, folder: Path, settings: EngineSettings) -> None:
        self._folder, self._settings, self.reached = folder, settings, ""
        self._inputs: dict[str, dict[str, tuple[Input, Footprint]]] = {}
        self._written: set[str] = set()
        for line in _lines(folder):
            self._take(line)

    def changed(self) -> list[str]:
        """The inputs that are no longer as the episodes read them."""
        known = (pair for aspects in self._inputs.values() for pair in aspects.values())
        return sorted({seen.path for seen, line in known if not self._is_same(seen, line)})

    def require_same(self) -> None:
        if changed := self.changed():
            more = f" and {len(changed) - 1} more" if changed[1:] else ""
            raise BadInput(
                f"{self._folder} was played in another world: {changed[0]}{more}, which the world reads, changed "
                "since. Restore it, or choose a new folder."
            )

    def clear(self) -> None:
        """For a folder that holds no work that depends on it."""
        (self._folder / FILE).unlink(missing_ok=True)
        self._inputs, self._written, self.reached = {}, set(), ""

    def require_permission(self) -> None:
        if self._settings.outside or is_collecting():
            return
        if self._settings.kind == PROGRAM:
            raise ReachesOutside("what a program's tools touch cannot be seen")
        if self.reached:
            raise ReachesOutside(f"the world of {self._folder} reaches outside its process: it {self.reached}")

    def require_playable(self) -> None:
        self.require_same()
        self.require_permission()

    def add(self, footprint: Footprint) -> None:
        written = [path for path in footprint.written if path in self._inputs]
        inputs = []
        for seen in footprint.inputs:
            before = self._inputs.get(seen.path, {}).get(_aspect(seen))
            if before and before[0].state != seen.state and seen.path not in written:
                if not footprint.reached:
                    raise BadInput(
                        f"{seen.path}, which the world reads, changed while it was played. Restore it and run the "
                        "same command again, or choose a new folder."
                    )
                written.append(seen.path)  # By the service that the world talks to.
            elif not before and seen.path not in self._written:
                inputs.append(seen)
        reached = "" if self.reached else footprint.reached
        if inputs or written or reached:
            self._take(line := footprint.model_copy(update={"inputs": inputs, "written": written, "reached": reached}))
            with (self._folder / FILE).open("a+b") as file:
                if (size := file.tell()) and os.pread(file.fileno(), 1, size - 1) != b"\n":
                    file.truncate(os.pread(file.fileno(), size, 0).rfind(b"\n") + 1)  # A crash cut the last line.
                file.write(masked(line).model_dump_json().encode() + b"\n")
                file.flush()
                os.fsync(file.fileno())

    def around(self, engine: Engine) -> Engine:
        """An engine whose episodes are entered here, before their verdicts are stored."""
        return _LedgerEngine(engine, self) if self._settings.is_users else engine

    def _take(self, line: Footprint) -> None:
        self.reached = self.reached or line.reached
        for seen in line.inputs:
            if seen.path not in self._written:
                self._inputs.setdefault(seen.path, {})[_aspect(seen)] = seen, line
        for path in line.written:
            self._inputs.pop(path, None)
            self._written.add(path)

    def _is_same(self, seen: Input, line: Footprint) -> bool:
        """If the world has moved, so may its files have."""
        old, new = (line.start, Path.cwd()) if seen.relative else (line.home, home_of(self._settings))
        moved = Path(os.path.normpath(new / os.path.relpath(seen.path, old)))
        stayed = not seen.relative and not moved.exists() and not Path(seen.path).is_relative_to(old)
        path = Path(seen.path) if stayed else moved
        if state_of(path, seen.aspect, seen.suffixes) == seen.state:
            return True
        return seen.state == "absent" and is_leftover(self._settings.world, str(path))


def require_same_inputs(run: Run, settings: EngineSettings, identity: str = "") -> None:
    """If only `curator check` has played the run, its checks are forgotten instead, as are those of a world with
    another `identity`."""
    if not (run.folder / FILE).exists():
        return
    ledger = Ledger(run.folder, settings)
    if ledger.changed() or (identity and any(check.engine not in ("", identity) for check in run.checks)):
        if has_judged(run):
            ledger.require_same()
        run.checks.discard(lambda _: True)
        ledger.clear()


def joint_footprint(folders: Sequence[Path]) -> list[Footprint]:
    """For a folder that takes their episodes. Refuses folders that read one file in different states."""
    lines = [(folder, line) for folder in folders for line in _lines(folder)]
    written = {path for _, line in lines for path in line.written}
    first: dict[tuple[str, str], tuple[Path, str]] = {}
    for folder, line in lines:
        for seen in line.inputs:
            other, state = first.setdefault((seen.path, _aspect(seen)), (folder, seen.state))
            if state != seen.state and seen.path not in written:
                raise BadInput(
                    f"{other} and {folder} were played in different worlds: {seen.path} changed between them"
                )
    return [line for _, line in lines]


def files_read(folder: Path) -> dict[str, str]:
    """The digest of each file that the episodes in `folder` read, by its path from the world's own folder."""
    lines = list(_lines(folder))
    written = {path for line in lines for path in line.written}
    return {
        os.path.relpath(seen.path, line.home): seen.state
        for line in lines
        for seen in line.inputs
        if seen.aspect == "content" and seen.path not in written
    }


def write_footprint(folder: Path, lines: Sequence[Footprint]) -> None:
    """What a new folder starts with. One that has a footprint keeps it."""
    if lines and not (folder / FILE).exists():
        write_records(folder / FILE, lines)


def has_judged(run: Run) -> bool:
    return bool(run.judged_actors()) or any(branch.verdict for branch in run.branches)


def _lines(folder: Path) -> Iterable[Footprint]:
    return read_records(folder / FILE, Footprint) if (folder / FILE).is_file() else ()


def _aspect(seen: Input) -> str:
    return f"{seen.aspect} {seen.suffixes}"


@dataclass(frozen=True)
class _LedgerEngine:
    engine: Engine
    ledger: Ledger

    def task(self, task_id: str) -> Task:
        return self.engine.task(task_id)

    async def open(self, task_id: str, prefix: Sequence[Step] = ()) -> World:
        self.ledger.require_permission()
        return _LedgerWorld(await self.engine.open(task_id, prefix), self.ledger)


@dataclass(frozen=True)
class _LedgerWorld:
    world: World
    ledger: Ledger

    def __getattr__(self, name: str) -> Any:
        """All but forking and judging is left to the world."""
        return getattr(self.world, name)

    async def fork(self) -> World:
        return replace(self, world=await self.world.fork())

    async def judge(self) -> Judgement:
        judgement = await self.world.judge()
        if isinstance(judgement.footprint, Footprint):
            self.ledger.add(judgement.footprint)
        return judgement
