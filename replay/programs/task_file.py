"""The file that lists a program's tasks: JSON in any layout, or a table as a spreadsheet saves it."""

import csv
import io
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from replay.errors import BadInput
from replay.limits import MAX_RECORD_BYTES
from replay.store.json_documents import read_values
from replay.store.log_text import read_log
from replay.worlds.tools.definition import TaskFields, read_fields

_SEPARATORS = ",;\t|"
_KNOWN = (*TaskFields.model_fields, "difficulty")


def read_tasks(path: Path) -> tuple[dict[str, dict[str, Any]], dict[str, TaskFields]]:
    """By id, each task as its program gets it, and its checked fields."""
    if not path.is_file():
        raise BadInput(f"the tasks file {path} " + ("is a folder" if path.is_dir() else "does not exist"))
    tasks: dict[str, dict[str, Any]] = {}
    fields = {}
    for where, given in _rows(path) if path.suffix.lower() in (".csv", ".tsv") else read_values(path):
        if not isinstance(given, dict):
            raise BadInput(f"{where} is not a task, which is an object with an id and an instruction")
        task = {_key(key): value for key, value in given.items()}
        own = read_fields(task, where, tasks)
        tasks[own.id], fields[own.id] = task, own
    if not tasks:
        raise BadInput(f"{path} holds no task. Each needs an id and an instruction.")
    return tasks, fields


def _key(name: str) -> str:
    """Our own keys may be in any letter case. A `Split` that went unseen would put its task into training."""
    return known if (known := name.strip().lower()) in _KNOWN else name


def _rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """The header is the first line with an id and an instruction. Other cells stay text."""
    lines = list(io.StringIO(read_log(path)))
    start, separator, header = _header(path, lines)
    reader = csv.reader(lines[start + 1 :], delimiter=separator, skipinitialspace=True, strict=True)
    limit = csv.field_size_limit(MAX_RECORD_BYTES)
    try:
        for cells in reader:
            where = f"{path}, line {start + 1 + reader.line_num}"
            if any(cell.strip() for cell in cells[len(header) :]):
                raise BadInput(
                    f"{where} has more cells than the header. Put quotes around text with {separator!r} in it."
                )
            if any(map(str.strip, cells)) and [*map(_key, map(str.strip, cells))] != header:
                padded = zip(header, [*cells, *[""] * len(header)], strict=False)
                yield (
                    where,
                    {key: _cell(key, cell) for key, cell in padded if key and (cell.strip() or key not in _KNOWN)},
                )
    except csv.Error as error:
        raise BadInput(f"{path}, line {start + 1 + reader.line_num} cannot be read as CSV: {error}") from error
    finally:
        csv.field_size_limit(limit)


def _header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines[:50]):
        for separator in _SEPARATORS:
            cells = next(csv.reader([line[:100_000].replace("\0", "")], delimiter=separator, skipinitialspace=True), [])
            header = [_key(cell.strip()) for cell in cells]
            if twice := [key for key in header if key and header.count(key) > 1 and "id" in header]:
                raise BadInput(f"{path} has the column {twice[0]!r} twice")
            if {"id", "instruction"} <= {*header}:
                return number, separator, header
    raise BadInput(f"{path} has no header with the columns id and instruction")


def _cell(key: str, cell: str) -> Any:
    """A list of the user's turns, and a difficulty, are written as JSON."""
    if key == "difficulty" or (key == "instruction" and cell.lstrip().startswith('["')):
        with suppress(ValueError):
            return json.loads(cell)
    return cell.strip() if key in _KNOWN else cell
