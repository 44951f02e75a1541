"""Records in JSON and JSONL files."""

import logging
import os
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import BaseModel, ValidationError

from replay.errors import BadInput, Fatal
from replay.files import read_text, write_atomically
from replay.limits import MAX_RECORD_BYTES, MAX_RECORDS_FILE_BYTES
from replay.secrets import masked
from replay.store.json_errors import CUT_OFF, why_invalid
from replay.store.migrate import upgraded
from replay.store.spans import Span, Spans

log = logging.getLogger(__name__)

R = TypeVar("R", bound=BaseModel)
_BOM = b"\xef\xbb\xbf"


def read_record(path: Path, schema: type[R]) -> R:
    return _parse(read_text(path).encode(), schema, str(path))


def read_records(path: Path, schema: type[R]) -> Iterator[R]:
    return (record for _, _, record in _scan(path, schema))


def write_record(path: Path, record: BaseModel) -> None:
    write_atomically(path, [record.model_dump_json(indent=2).encode(), b"\n"])


def write_records(path: Path, records: Iterable[BaseModel]) -> None:
    write_atomically(path, map(_line, records))


class Log(Generic[R]):
    """A JSONL file with one record per key, which is read from the file when it is asked for.

    A record is on disk when `put` returns. One that replaces another is appended, and the later line
    counts; `close` then rewrites the file without the earlier one. Secrets are masked on the way in, and on the way
    out too, since an older file may hold some.
    """

    def __init__(self, path: Path, schema: type[R], key: Callable[[R], Hashable], *, writable: bool) -> None:
        self._path, self._schema, self._key, self._writable = path, schema, key, writable
        self._spans = Spans()
        self._end = self._lines = 0
        self._file = -1
        if writable or path.exists():
            self._file = os.open(path, os.O_RDWR | os.O_CREAT if writable else os.O_RDONLY, 0o666)
            try:
                self._index()
            except BaseException:
                os.close(self._file)
                self._spans.close()
                raise

    def _index(self) -> None:
        for start, end, record in _scan(self._path, self._schema, self._file):
            self._spans.put(self._key(record), (start, end))
            self._end, self._lines = end, self._lines + 1
        if self._writable:
            if os.fstat(self._file).st_size > self._end:  # Truncating would also refresh the file's time.
                os.ftruncate(self._file, self._end)
            if self._end and os.pread(self._file, 1, self._end - 1) != b"\n":
                self._append(b"\n")

    def __len__(self) -> int:
        return len(self._spans)

    def __iter__(self) -> Iterator[R]:
        return (self._read(span) for span in self._spans.values())

    def get(self, key: Hashable) -> R | None:
        return self._read(span) if (span := self._spans.get(key)) else None

    def put(self, record: R) -> None:
        start = self._end
        line = _line(record)
        clean = masked(record, line.decode())
        self._append(line if clean is record else _line(clean))
        self._spans.put(self._key(clean), (start, self._end))
        self._lines += 1

    def discard(self, unwanted: Callable[[R], bool]) -> None:
        kept = [span for span in self._spans.values() if not unwanted(self._read(span))]
        write_atomically(self._path, (self._bytes(span) + b"\n" for span in kept))
        replaced, self._file = self._file, os.open(self._path, os.O_RDWR)
        os.close(replaced)
        self._spans.close()
        self._spans = Spans()
        self._end = self._lines = 0
        self._index()

    def close(self) -> None:
        try:
            if self._writable and self._spans.whole and self._lines > len(self._spans):
                write_atomically(self._path, (self._bytes(span) + b"\n" for span in self._spans.values()))
        except OSError as error:
            log.warning("%s still holds lines that later ones replace: %s", self._path, error.strerror)
        finally:
            self._spans.close()
            if self._file >= 0:
                os.close(self._file)

    def _bytes(self, span: Span) -> bytes:
        return os.pread(self._file, span[1] - span[0], span[0]).removeprefix(_BOM).strip()

    def _read(self, span: Span) -> R:
        line = self._bytes(span)
        return masked(upgraded(self._schema.model_validate_json(line)), line.decode())

    def _append(self, line: bytes) -> None:
        if len(line) > MAX_RECORD_BYTES or self._end + len(line) > MAX_RECORDS_FILE_BYTES:
            raise Fatal(
                f"{self._path} would pass the limit of {MAX_RECORD_BYTES >> 20} MiB a record or "
                f"{MAX_RECORDS_FILE_BYTES >> 30} GiB a file. Lower engine.output_chars, or split the run."
            )
        try:
            written = 0
            while written < len(line):
                written += os.pwrite(self._file, line[written:], self._end + written)
            os.fsync(self._file)
        except OSError as error:
            os.ftruncate(self._file, self._end)
            raise Fatal(
                f"cannot write {self._path}: {error.strerror}. Finished work is kept: "
                "make room and run the same command again."
            ) from error
        self._end += len(line)


def _line(record: BaseModel) -> bytes:
    return record.model_dump_json().encode() + b"\n"


def _scan(path: Path, schema: type[R], descriptor: int | None = None) -> Iterator[tuple[int, int, R]]:
    """Each record, with the offsets at which its line starts and ends."""
    try:
        file = open(path if descriptor is None else os.dup(descriptor), "rb")  # noqa: PTH123, SIM115
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    with file:
        if os.fstat(file.fileno()).st_size > MAX_RECORDS_FILE_BYTES:
            raise BadInput(f"{path} is larger than the limit of {MAX_RECORDS_FILE_BYTES >> 30} GiB. Split it.")
        end = 0
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_BYTES + 1), b""), start=1):
            start, end, where = end, end + len(line), f"{path}, line {number}"
            if len(line) > MAX_RECORD_BYTES:
                raise BadInput(f"{where} is longer than the limit of {MAX_RECORD_BYTES >> 20} MiB")
            text = line.removeprefix(_BOM).strip()
            if not text:
                continue
            if not line.endswith(b"\n") and _why_invalid(text, last=True) == CUT_OFF:
                log.warning("%s %s, and is left out.", where, CUT_OFF)
                return
            yield start, end, _parse(text, schema, where)


def _why_invalid(text: bytes, *, last: bool) -> str | None:
    return why_invalid(text.decode(errors="replace"), last=last)


def _parse(text: bytes, schema: type[R], where: str) -> R:
    try:
        return upgraded(schema.model_validate_json(text))
    except ValidationError as error:
        problem = error.errors()[0]
        if problem["type"] == "json_invalid":
            why = None if b"\n" in text or b"\r" in text else _why_invalid(text, last=False)
            raise BadInput(f"{where} " + (why or f"is not one JSON object in UTF-8: {problem['msg']}")) from error
        if problem["loc"] == ("format",) and isinstance(problem["input"], int):
            raise BadInput(
                f"{where} has format {problem['input']!r}, and this release reads format 1. Upgrade canopy-curator."
            ) from error
        field = ".".join(map(str, problem["loc"])) or "the line"
        raise BadInput(f"{where} is not a valid {schema.__name__} record: {field}: {problem['msg']}") from error
