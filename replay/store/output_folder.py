"""What every output needs: one writer at a time, the same settings when it is continued, and no harm to a user's file.

A file is replaced only if we wrote it and it is unchanged, or if nothing is lost: it is empty, or stays the same.
What we wrote as NAME is listed, with its digests, in the hidden receipt `.NAME.written` beside it.
"""

import itertools
import json
import logging
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock, Timeout

from replay.errors import BadInput, Fatal
from replay.files import NO_ROOM, digest, drafting, file_digest
from replay.records import Record
from replay.store.jsonl import read_record, write_record
from replay.store.migrate import comparable

log = logging.getLogger(__name__)

_TRAINING = "training"

Fingerprint = tuple[str, str]
"""A file's place in an output, and the digest of its content."""


class Receipt(Record):
    writer: str
    files: list[Fingerprint]


def is_free(folder: Path) -> bool:
    """Whether a command would take it as a new `--out`. Advice to write there must ask this first."""
    return not folder.exists() or (folder.is_dir() and all(path.name.startswith(".") for path in folder.iterdir()))


@contextmanager
def claim(folder: Path, marker: str) -> Iterator[None]:
    """Be the only writer of `folder`, which must be new, empty, or known as ours by the file `marker`."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not is_free(folder) and not (folder / marker).exists():
            raise BadInput(f"{folder} holds other files and no {marker}. Choose a new or empty folder.")
        if _is_foreign(folder / marker):
            raise BadInput(
                f"{folder / marker} is another kind of file, and stays as it is. Choose a new or empty folder."
            )
        held = FileLock(folder / ".lock", timeout=0, thread_local=False).acquire()
    except Timeout as error:
        raise Fatal(f"another command is writing {folder}. Wait for it, or choose another folder.") from error
    except FileExistsError as error:
        raise BadInput(f"{folder} is a file, not a folder") from error
    except OSError as error:
        raise (Fatal if error.errno in NO_ROOM else BadInput)(f"cannot write to {folder}: {error.strerror}") from error
    with held:
        yield


def _is_foreign(marker: Path) -> bool:
    """Each of our records states its format. One that is damaged is refused by whatever reads it."""
    try:
        found = json.loads(marker.read_bytes())
    except (OSError, ValueError, RecursionError):
        return False
    return not isinstance(found, dict) or (bool(found) and not isinstance(found.get("format"), int))


def require_same(
    folder: Path,
    what: str,
    before: Mapping[str, object],
    now: Mapping[str, object],
    advice: str = "Restore the setting, or choose a new folder.",
) -> None:
    if differences := _differences(comparable(before), comparable(now)):
        raise BadInput(f"{folder} was made with {what}: {'; '.join(differences)}. {advice}")


def _differences(before: Mapping[str, object], now: Mapping[str, object], prefix: str = "") -> list[str]:
    found = []
    for key in dict.fromkeys([*before, *now]):
        old, new = before.get(key), now.get(key)
        if isinstance(old, Mapping) and isinstance(new, Mapping):
            found += _differences(old, new, f"{prefix}{key}.")
        elif old != new:
            found.append(f"{prefix}{key} was {old!r} and is now {new!r}")
    return found


def fingerprints(output: Path) -> set[Fingerprint]:
    """Of a file, or of all that a folder holds. Links are not followed, and empty files are left out."""
    paths = output.rglob("*") if output.is_dir() else [output]
    return {(path.relative_to(output).as_posix(), found) for path in paths if (found := _content(path))}


def _content(path: Path) -> str | None:
    if path.is_symlink():
        return digest(["link", os.fsencode(path.readlink()).hex()])
    return file_digest(path) if path.is_file() and path.stat().st_size else None


def require_ours(output: Path, present: Iterable[Fingerprint], ours: Collection[Fingerprint]) -> None:
    if others := sorted(set(present).difference(ours)):
        place = others[0][0]
        why = "has been changed since it was written" if place in dict(ours) else "is not known to be this command's"
        raise BadInput(f"{output / place} {why}, and stays as it is. Move it away, or write somewhere else.")


def _receipt(output: Path) -> Path:
    return output.with_name(f".{output.name}.written")


def _has_receipt(output: Path) -> bool:
    return _receipt(output).is_file()


def _written(output: Path, writer: str) -> set[Fingerprint]:
    receipt = read_record(_receipt(output), Receipt) if _has_receipt(output) else None
    return set(receipt.files) if receipt and receipt.writer == writer else set()


def _record(output: Path, writer: str, files: Iterable[Fingerprint]) -> None:
    write_record(_receipt(output), Receipt(writer=writer, files=sorted(files)))


def _target(path: Path) -> Path:
    """A link stays, and the file that it leads to is the output."""
    if os.path.lexists(path) and not path.is_file():
        raise BadInput(f"{path} is {'a folder' if path.is_dir() else 'not a plain file'}. Give the name of a file.")
    return path.resolve() if path.is_symlink() else path


def check_output(path: Path, writer: str) -> None:
    """Refuse, before anything is spent, a file that `write_output` would refuse afterwards."""
    path = _target(path)
    require_ours(path, fingerprints(path), _written(path, writer))
    home = next(folder for folder in path.absolute().parents if folder.exists())
    if not home.is_dir() or not os.access(home, os.W_OK):
        raise BadInput(f"cannot write {path}: {home} is not a folder that may be written to")


def write_output(path: Path, chunks: Iterable[bytes], writer: str, *, keep_older: bool = False) -> None:
    """Write a whole file as `writer`, such as "dataset". No other writer may replace it.

    With `keep_older`, a file that has no receipt is taken for an earlier release's, and is renamed.
    """
    path = _target(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with drafting(path, chunks) as draft:
        _make_way(path, draft, writer, keep_older)


def write_view(path: Path, chunks: Iterable[bytes], *, keep_older: bool) -> Path:
    """A page or a plot must not stop the command that draws it. It gets another name if the user has taken `path`."""
    for name in itertools.chain([path], _other_names(path, "new")):
        if not os.path.lexists(name):
            break
        if name.is_file() and not name.is_symlink():
            older = keep_older and name == path and not _has_receipt(name)
            if older or fingerprints(name) <= _written(name, path.name):
                break
    write_output(name, chunks, path.name, keep_older=keep_older)
    return name


def check_folder(folder: Path) -> None:
    """Refuse, before anything is spent, a folder that `replacing` would refuse afterwards."""
    if _has_receipt(folder):
        require_ours(folder, fingerprints(folder), _written(folder, _TRAINING))


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yields an empty folder that then takes the place of `folder`, which is therefore never half written.

    It is for a place inside a folder that we have claimed, so one that has no receipt is an earlier release's.
    """
    draft, old = (folder.with_name(f".{folder.name}.{suffix}") for suffix in ("draft", "old"))
    for leftover in (draft, old):
        shutil.rmtree(leftover, ignore_errors=True)
    draft.mkdir(parents=True)
    yield draft
    _make_way(folder, draft, _TRAINING, keep_older=True)
    if folder.exists():
        folder.rename(old)
    draft.rename(folder)
    shutil.rmtree(old, ignore_errors=True)


def _make_way(output: Path, draft: Path, writer: str, keep_older: bool) -> None:
    present, new = fingerprints(output), fingerprints(draft)
    if keep_older and not present <= new and not _has_receipt(output):
        # We cannot tell whether the user has changed it.
        aside = next(name for name in _other_names(output, "old") if not os.path.lexists(name))
        log.info("The earlier %s is kept as %s", output.name, output.rename(aside))
        present = set()
    require_ours(output, present - new, _written(output, writer))
    _record(output, writer, present | new)  # Both, since the command may be stopped before the draft is in place.


def _other_names(path: Path, word: str) -> Iterator[Path]:
    """Such as report-old.html, report-old-2.html and so on."""
    yield path.with_stem(f"{path.stem}-{word}")
    yield from (path.with_stem(f"{path.stem}-{word}-{number}") for number in itertools.count(2))


@contextmanager
def merging(folder: Path, name: str, earlier: Collection[Fingerprint] = (), home: Path | None = None) -> Iterator[Path]:
    """Yields an empty folder, whose files then join those of `folder`: all of them, or none.

    The receipt lies in `home`, or else in `folder`. `earlier` are files that another record shows to be ours.
    """
    home = home or folder
    for needed in (folder, home):
        needed.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".draft-", dir=folder) as place:
        yield (draft := folder / Path(place).name)
        files = [path.relative_to(draft) for path in draft.rglob("*") if path.is_symlink() or path.is_file()]
        for file in files:
            _require_room(folder, file)
        ours = merged_into(home, name).union(earlier)
        new = fingerprints(draft)
        present = {(file.as_posix(), found) for file in files if (found := _content(folder / file))}
        require_ours(folder, present - new, ours)
        _record(home / name, name, ours | new)
        for file in files:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).unlink(missing_ok=True)
            shutil.move(draft / file, folder / file)


def merged_into(folder: Path, name: str) -> set[Fingerprint]:
    return _written(folder / name, name)


def _require_room(folder: Path, file: Path) -> None:
    blocking = [folder / up for up in file.parents if os.path.lexists(folder / up) and not (folder / up).is_dir()]
    if (folder / file).is_dir() and not (folder / file).is_symlink():
        blocking.append(folder / file)
    if blocking:
        raise BadInput(f"{blocking[0]} is in the way, and stays as it is. Move it away, or write somewhere else.")
