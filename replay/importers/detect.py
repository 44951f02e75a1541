"""Tells a file's format from its content, and reads it."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from replay.errors import BadInput
from replay.files import digest
from replay.importers.formats import (
    appworld_io,
    appworld_lm_calls,
    appworld_logger,
    atif,
    bfcl,
    chat,
    claude_code,
    codex,
    inspect_log,
    mini_swe_agent,
    openai_responses,
    openhands,
    steps,
    swe_agent,
    traces,
    verl,
)
from replay.importers.shapes import messages_in, opens_chat
from replay.importers.spans import spans_in
from replay.importers.transcript import TORN, Skipped, Transcript, Turn, first, task_id_in
from replay.limits import MAX_DOCUMENT_CHARS, MAX_RECORDS_FILE_BYTES
from replay.store.json_documents import Item, read_items
from replay.store.log_text import log_lines, read_log

Found = Iterator[Transcript | Skipped]
_RECORD_READERS = (mini_swe_agent.read, swe_agent.read, openhands.read, openai_responses.read, steps.read)
"""They go before the reader of any chat, since most formats hold messages."""
_LINE_READERS: Sequence[tuple[Callable[[Any], bool], Callable[[Iterable[Any]], Transcript]]] = (
    (claude_code.matches, claude_code.read),
    (codex.matches, codex.read),
    (openhands.matches, openhands.read_events),
    (appworld_logger.matches, appworld_logger.read),
)
"""For files that are one episode, with a part of it in each line."""
_COLLECTIONS = ("trajectories", "episodes", "results", "rollouts", "data", "simulations", "attempts")
_ZIP = b"PK\x03\x04"
_UNKNOWN = "is in no known format: it holds no messages or steps. Import the agent's trace, or run it with --agent"


def read_file(path: Path, executed: Sequence[Turn] = (), events: Sequence[Path] = ()) -> Found:
    """Never raises on what the file holds. `executed` is what AppWorld ran, if that is on record. With `events`, the
    path is the folder of one episode of OpenHands, which has a file for each."""
    try:
        items = (item for file in events for item in read_items(file))
        for part in _one_episode(path, items, openhands.read_events) if events else _read(path, executed):
            if isinstance(part, Transcript):
                part.source = part.source or str(path)
                yield from (Skipped(path, f"{part.source} {what}") for what in part.left_out)
                part = mini_swe_agent.recognise(part)
            yield part
    except BadInput as error:
        yield Skipped(path, str(error) if str(path) in str(error) else f"{path} {error}")
    except OSError as error:
        yield Skipped(path, f"cannot read {path}: {error.strerror}")
    except RecursionError:
        yield Skipped(path, f"{path} is nested too deeply")


def _read(path: Path, executed: Sequence[Turn]) -> Found:
    size = path.stat().st_size
    if size > MAX_RECORDS_FILE_BYTES:
        raise BadInput(f"is larger than the limit of {MAX_RECORDS_FILE_BYTES >> 30} GiB. Split it.")
    with path.open("rb") as file:
        if file.read(len(_ZIP)) == _ZIP:
            return inspect_log.read_archive(path)
    head = [*itertools.islice(filter(str.strip, log_lines(path)), 20)]
    if not head:
        raise BadInput("is empty")
    if size <= MAX_DOCUMENT_CHARS and appworld_io.matches("".join(head)):
        return appworld_io.read(path, read_log(path))
    if any(line.lstrip().startswith(("{", "[")) for line in head[:2]):
        del head
        return _read_json(path, executed)
    raise BadInput("is neither JSON nor an environment_io.md")


def _read_json(path: Path, executed: Sequence[Turn]) -> Found:
    items = read_items(path)
    head = list(itertools.islice(items, 2))
    sample = next((item.value for item in head if item.value is not None), None)
    items = itertools.chain(head, items)
    if appworld_lm_calls.matches(sample):
        return _one_episode(path, items, lambda calls: appworld_lm_calls.read(calls, executed))
    if chat.is_gemini_session(sample):
        return _one_episode(path, items, chat.read_gemini_session)
    if bfcl.is_not_results(sample):
        raise BadInput(bfcl.NOT_RESULTS)
    for matches, read in _LINE_READERS:
        if matches(sample) and not messages_in(sample):
            return _one_episode(path, items, read)
    if next(spans_in(sample), None) and not messages_in(sample):
        return _traces(path, items)
    if opens_chat(sample) and not messages_in(sample):
        return _one_episode(path, items, lambda lines: mini_swe_agent.read(own := [*lines]) or chat.read_messages(own))
    return _episodes(path, items)


def _traces(path: Path, items: Iterable[Item]) -> Found:
    found = list(items)
    yield from (damaged := [Skipped(path, f"{item.where} {item.damage}") for item in found if item.damage])
    for transcript in traces.read([item.value for item in found if not item.damage]):
        transcript.doubts += ["its file is damaged, so it may lack spans"] if damaged else []
        yield transcript


def _one_episode(path: Path, items: Iterable[Item], read: Callable[[Iterable[Any]], Transcript]) -> Found:
    """A gap in the middle would shift every later step, so only damage at the very end is borne."""
    torn: list[Skipped] = []
    where, entries = [str(path)], []

    def values() -> Iterator[Any]:
        for item in items:
            where[0] = item.where
            if item.damage and not item.torn:
                raise BadInput(item.damage)
            if item.damage:
                torn.append(Skipped(path, f"{item.where} {item.damage}"))
            else:
                entries.append(digest(item.value))
                yield item.value
        where[0] = str(path)

    try:
        transcript = read(values())
    except BadInput as error:
        raise BadInput(str(error) if str(path) in str(error) else f"{where[0]} {error}") from error
    yield from torn
    transcript.entry = digest(entries)
    transcript.interruption = TORN if torn else transcript.interruption
    yield transcript


def _episodes(path: Path, items: Iterable[Item]) -> Found:
    unknown: list[Skipped] = []
    known = False
    for item in items:
        found = [Skipped(path, f"{item.where} {item.damage}")] if item.damage else [*_records(path, item, item.value)]
        known = known or bool(found)
        unknown += [] if found else [Skipped(path, f"{item.where} {_UNKNOWN}")]
        yield from found
    yield from unknown if known else [Skipped(path, f"{path} {_UNKNOWN}")]


def _records(path: Path, item: Item, value: Any, key: str = "", depth: int = 0, info: Any = None) -> Found:
    """The episodes in a value: itself, or those in a list, or in a table by task id."""
    try:
        if inspect_log.matches(value):
            yield from inspect_log.read(value, path)
            return
        transcript = bfcl.read(value, path) or atif.read(value, path)
        transcript = transcript or next(filter(None, (read(value) for read in _RECORD_READERS)), None)
        transcript = transcript or chat.read(value, info) or verl.read(value)
        if not transcript and isinstance(value, dict) and any(not value.get(key, True) for key in ("traj", "history")):
            raise BadInput("holds no step")
    except BadInput as error:
        yield Skipped(path, f"{item.where} {error}")
        return
    if transcript:
        transcript.source, transcript.entry = item.where, digest([transcript.entry, value])
        transcript.record = value
        transcript.find_task_in(key)
        yield transcript
    elif depth < 3 and isinstance(value, list | dict):
        inner = first(value, list | dict, *_COLLECTIONS) or value
        info = first(value, dict, "info") or info
        known, missed = False, 0
        for name, part in inner.items() if isinstance(inner, dict) else zip(itertools.repeat(key), inner):
            entry = isinstance(inner, list) or task_id_in(name)
            found = list(_records(path, item, part, name, depth + 1, info)) if entry else []
            known = known or bool(found)
            missed += not found and bool(isinstance(inner, list) or messages_in(part))
            yield from found
        if known and missed:
            yield Skipped(path, f"{item.where} also holds {missed} record(s) in no known format, or under no task id")
