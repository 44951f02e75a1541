"""Reading and writing whole files, hashing, and finding the files that ship with the product."""

import errno
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import orjson
import platformdirs

from replay.errors import BadInput
from replay.limits import MAX_TEXT_FILE_BYTES

_SHIPPED = (("adapters",), ("configs",), ("examples",), ("prompts",))
NOT_UTF8 = "is not UTF-8 text. Save it as UTF-8."
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def bundled(relative: str) -> Path:
    """A path under adapters/, configs/, examples/ or prompts/, in a wheel or in a checkout."""
    package = Path(__file__).resolve().parent
    return (package / "bundled" if (package / "bundled").is_dir() else package.parent) / relative


def expand(path: str | Path) -> Path:
    """`Path.expanduser` raises on a name such as ~models."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def locate(path: str | Path) -> Path:
    """The user's file if it exists, else the shipped one of that name, such as `adapters/actor`."""
    own = expand(path)
    shipped = own.parts[:1] in _SHIPPED and not own.exists()
    return bundled(str(own)) if shipped and bundled(str(own)).exists() else own


def portable_path(path: str) -> str:
    """A name for an existing file or folder that means the same from any working directory."""
    found, home = locate(path).resolve(), bundled("")
    shipped = found.is_relative_to(home) and found.relative_to(home).parts[:1] in _SHIPPED
    return str(found.relative_to(home) if shipped else found) if found.exists() else path


def cache_folder() -> Path:
    chosen = os.environ.get("CANOPY_CURATOR_CACHE")
    return expand(chosen).absolute() if chosen else platformdirs.user_cache_path("canopy-curator")


def read_text(path: Path) -> str:
    """A small file that a person may have written: UTF-8, with or without a byte order mark."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_TEXT_FILE_BYTES + 1)
        if len(content) > MAX_TEXT_FILE_BYTES:
            raise BadInput(f"{path} is larger than the limit of {MAX_TEXT_FILE_BYTES >> 20} MiB for a text file")
        return content.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}, line {number} {NOT_UTF8}") from error


def write_atomically(path: Path, chunks: Iterable[bytes]) -> None:
    """Leave either the old file or the whole new one, whenever the process or the disk gives out."""
    with drafting(path, chunks):
        pass


@contextmanager
def drafting(path: Path, chunks: Iterable[bytes]) -> Iterator[Path]:
    """Yields the finished draft, which takes the place of `path` unless the block raises."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        with draft.open("wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        yield draft
        draft.replace(path)
    except OSError as error:
        # A failed write names no file, and a failed open names the draft.
        if error.filename == str(draft) or (error.errno in NO_ROOM and not error.filename):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        draft.unlink(missing_ok=True)


def digest(value: object) -> str:
    """The SHA-256 of a JSON value."""
    try:
        text = orjson.dumps(value, option=orjson.OPT_SORT_KEYS)
    except orjson.JSONEncodeError:  # A model may pass a tool an integer of more than 64 bits.
        text = json.dumps(value, sort_keys=True).encode()
    return hashlib.sha256(text).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def tree_digest(folder: Path, files: Iterable[Path]) -> str:
    return digest({file.relative_to(folder).as_posix(): file_digest(file) for file in files})
