"""JSON as people save it: a value a line, one array, or indented values one after another."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from replay.errors import BadInput
from replay.files import NOT_UTF8
from replay.limits import MAX_DOCUMENT_CHARS
from replay.store.json_errors import explain, why_invalid
from replay.store.log_text import first_bad_byte, log_lines

_SPACE = re.compile(r"[\s\ufeff\x1a]*")
_DECODER = json.JSONDecoder()


@dataclass(frozen=True)
class Item:
    """A value of a file, or with `damage` a line that cannot be used. Its value then only tells the format."""

    where: str
    value: Any = None
    damage: str | None = None
    torn: bool = False
    """Whether the damage is at the very end, so that all before it is whole."""


def read_items(path: Path) -> Iterator[Item]:
    """A file of lines is read a line at a time. The elements of a file that is one array are its items."""
    lines = ((n, line) for n, line in enumerate(log_lines(path), 1) if not _SPACE.fullmatch(line))
    head = list(itertools.islice(lines, 3))
    # An array that has a line per element has brackets on lines of their own, or commas between its lines.
    in_lines = len(head) > 1 and head[0][1].strip() != "[" and any(_stands_alone(line) for _, line in head[:2])
    if in_lines and not head[0][1].rstrip().endswith(","):
        return _lines(path, itertools.chain(head, lines))
    return _document(path)


def read_values(path: Path) -> Iterator[tuple[str, Any]]:
    """Each value with its place, from a file in which any damage is an error."""
    for item in read_items(path):
        if item.damage:
            raise BadInput(f"{item.where} {item.damage}")
        yield item.where, item.value


def _stands_alone(line: str) -> bool:
    try:
        return line[0] in "{[" and json.loads(line) is not None
    except (ValueError, RecursionError):
        return False


def _lines(path: Path, lines: Iterable[tuple[int, str]]) -> Iterator[Item]:
    for (number, line), following in itertools.pairwise(itertools.chain(lines, [(0, "")])):
        where = f"{path}, line {number}"
        # Files that were joined end to end have a byte order mark in the middle.
        text, last = line.lstrip("\ufeff"), not following[1]
        try:
            yield Item(where, json.loads(text), None if first_bad_byte(text) is None else NOT_UTF8)
        except (ValueError, RecursionError) as error:
            why = why_invalid(text, last=last) or explain(error)
            yield Item(where, damage=why, torn=last and text.lstrip().startswith(("{", "[")))


def _document(path: Path) -> Iterator[Item]:
    if path.stat().st_size > MAX_DOCUMENT_CHARS:
        raise BadInput(f"{path} is one JSON document of over {MAX_DOCUMENT_CHARS >> 20} MiB. Save it as JSON Lines.")
    text = "".join(log_lines(path))
    at, counted, number = _skip(text, 0), 0, 1
    in_array = text.startswith("[", at)
    at = _skip(text, at + in_array)
    while at < len(text) and not (in_array and text[at] == "]"):
        number, counted = number + text.count("\n", counted, at), at
        try:
            value, end = _DECODER.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            yield Item(f"{path}, line {getattr(error, 'lineno', number)}", damage=f"{explain(error)}, so reading stops")
            return
        bad = first_bad_byte(text[at:end])
        line = number + text.count("\n", at, at + (bad or 0))
        yield Item(f"{path}, line {line}", value, None if bad is None else NOT_UTF8)
        at = _skip(text, end)
        at = _skip(text, at + text.startswith(",", at))
    number += text.count("\n", counted, at)
    if in_array and at == len(text):
        yield Item(f"{path}, line {number}", damage="was cut off before the end of its array", torn=True)
    elif in_array and _skip(text, at + 1) < len(text):
        yield Item(f"{path}, line {number}", damage="goes on after the end of its array")


def _skip(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at
