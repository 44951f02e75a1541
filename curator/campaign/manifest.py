"""MANIFEST.json: the size, hash and origin of every file in adapters/, prompts/ and results/."""

from collections.abc import Mapping
from pathlib import Path

from replay.errors import BadInput
from replay.files import file_digest
from replay.records import Record, Value
from replay.store.jsonl import read_record, write_record

FILE = "MANIFEST.json"
FOLDERS = ("adapters", "prompts", "results")


class Entry(Value):
    path: str
    size: int
    sha256: str
    origin: str


class Manifest(Record):
    files: list[Entry]


def _present(root: Path) -> dict[str, Path]:
    files = (file for folder in FOLDERS for file in sorted((root / folder).rglob("*")) if file.is_file())
    return {file.relative_to(root).as_posix(): file for file in files if file.name != ".DS_Store"}


def listed(root: Path) -> dict[str, Entry]:
    """Refuses another kind of file of the manifest's name, so `record` never replaces one."""
    return {entry.path: entry for entry in read_record(root / FILE, Manifest).files} if (root / FILE).exists() else {}


def record(root: Path, origin: str, origins: Mapping[str, str] | None = None) -> list[str]:
    """List the files as they are now. Those that are new or changed get `origin`, and are returned.

    `origins` gives, by path, the origin of files that were just written.
    """
    before = listed(root)
    entries = []
    for path, file in _present(root).items():
        old, sha256 = before.get(path), file_digest(file)
        known = (origins or {}).get(path) or (old.origin if old and old.sha256 == sha256 else origin)
        entries.append(Entry(path=path, size=file.stat().st_size, sha256=sha256, origin=known))
    write_record(root / FILE, Manifest(files=entries))
    return [entry.path for entry in entries if entry != before.get(entry.path)]


def verify(root: Path) -> tuple[int, list[str]]:
    """How many files are listed, and what is wrong."""
    if not (root / FILE).is_file():
        raise BadInput(f"{root} has no {FILE}. Give the folder that holds it and adapters/.")
    entries = listed(root)
    present = _present(root)
    problems = [f"{path} is missing" for path in entries if path not in present]
    for path, file in present.items():
        if path not in entries:
            problems.append(f"{path} is not listed")
        elif (file.stat().st_size, file_digest(file)) != (entries[path].size, entries[path].sha256):
            problems.append(f"{path} has changed")
    return len(entries), problems
