"""The text of a log. Other programs write logs, so they may be in UTF-16 or UTF-32, or have damaged bytes."""

import io
import json
from collections.abc import Iterator
from pathlib import Path

from replay.errors import BadInput
from replay.files import NOT_UTF8
from replay.limits import MAX_DOCUMENT_CHARS

_CODECS = {".zst": "zstd", ".gz": "gzip"}


def log_lines(path: Path) -> Iterator[str]:
    """With any line ending. A byte that is not UTF-8 spoils only its line, where `first_bad_byte` finds it."""
    read, compressed = 0, path.suffix.lower() in _CODECS
    try:
        with _opened(path) as raw, io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4))) as text:
            text.reconfigure(errors="surrogateescape" if text.encoding.startswith("utf-8") else "replace")
            for number, line in enumerate(iter(lambda: text.readline(MAX_DOCUMENT_CHARS + 1), ""), start=1):
                if len(line) > MAX_DOCUMENT_CHARS:
                    raise BadInput(f"{path}, line {number} is longer than {MAX_DOCUMENT_CHARS >> 20} MiB")
                yield line
                read += len(line) if compressed else 0
                if read > MAX_DOCUMENT_CHARS:
                    raise BadInput(f"{path} holds over {MAX_DOCUMENT_CHARS >> 20} MiB. Unpack it first.")
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror or error}") from error


def _opened(path: Path) -> io.BufferedReader:
    """Codex compresses its older rollouts."""
    if path.suffix.lower() not in _CODECS:
        return path.open("rb")
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(path.open("rb"), _CODECS[path.suffix.lower()]))


def first_bad_byte(text: str) -> int | None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None


def read_log(path: Path) -> str:
    """The whole text. A log that was cut off within its last character loses only that character."""
    text = "".join(log_lines(path)).rstrip("\ufffd")
    at = first_bad_byte(text)
    if at is not None and text[at:].encode(errors="ignore"):
        number = text.count("\n", 0, at) + 1
        raise BadInput(f"{path}, line {number} {NOT_UTF8}")
    return text[:at]
