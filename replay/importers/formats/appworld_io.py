"""environment_io.md: the code that AppWorld ran and what it printed. Nothing in it is escaped."""

import ast
import itertools
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from replay.endpoints.dialects import content_text
from replay.errors import BadInput
from replay.importers.transcript import TORN, Skipped, Transcript, Turn, fenced

_HEADING = re.compile(
    r"^### (?:Environment Interaction|Execution) (\d{1,9})(?:\.(\d{1,9}))?[ \t]*\n+[-─]{10,}[ \t]*\n+```python[ \t]*\n",
    re.MULTILINE,
)
_BETWEEN = re.compile(r"\n```[ \t]*\n(?=(\n+```[ \t]*\n))")
_CLOSED = re.compile(r"\n?```\s*\Z")
_TORN_HEADING = re.compile(r"\n```\n\n\n+(?:#{1,3}|### E[^\n]{0,40}(?:\n[-─]*(?:\n`{0,3}[a-z]*)?)?)?\Z")
_SPLITS_TRIED = 50


def matches(text: str) -> bool:
    return _HEADING.search(text) is not None


def read(path: Path, text: str) -> Iterator[Transcript | Skipped]:
    headings = list(_headings(text))
    if not headings:
        raise BadInput("holds no interaction")
    turns, interruption = [], None
    for heading, following in itertools.zip_longest(headings, headings[1:]):
        body = text[heading.end() : following.start() if following else None]
        code, rest = _split(body)
        ending = rest is not None and (_CLOSED.search(rest, max(len(rest) - 200, 0)) or _TORN_HEADING.search(rest))
        if not ending:
            line = text.count("\n", 0, heading.start()) + 1
            if following:
                raise BadInput(f"has an interaction with no output block at line {line}")
            interruption = TORN
            yield Skipped(path, f"{path}, line {line} starts an interaction that was cut off while it was written")
        if rest is not None:
            output = content_text(rest[: ending.start()]) if ending else None
            turns.append(Turn(fenced(content_text(code)), content_text(code), output))
    if len(_HEADING.findall(text)) > len(headings):
        yield Skipped(path, f"{path} has headings out of sequence, which are taken to be part of an output")
    yield Transcript("environment_io", turns, interruption=interruption)


def _headings(text: str) -> Iterator[re.Match[str]]:
    """One that an output only prints does not follow a closed block, or is out of sequence."""
    last = None
    for heading in _HEADING.finditer(text):
        number = int(heading[1]), int(heading[2] or 0)
        before = text[max(heading.start() - 200, 0) : heading.start()]
        if last is None or (before.rstrip().endswith("\n```") and last < number and number[0] <= last[0] + 1):
            last = number
            yield heading


def _split(body: str) -> tuple[str, str | None]:
    """Code and output can both hold fences. The code ends where it is Python, or where AppWorld says that it is not."""
    places = itertools.islice(_BETWEEN.finditer(body), _SPLITS_TRIED)
    splits = [(body[: place.start()], body[place.end(1) :]) for place in places]
    if len(splits) < 2:
        return splits[0] if splits else (body, None)
    return next((s for s in splits if s[1].startswith("Execution failed.") or _is_python(s[0])), splits[0])


def _is_python(code: str) -> bool:
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings(action="ignore"):
        return bool(ast.parse(code.strip()))
    return False
