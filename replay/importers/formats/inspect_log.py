"""Inspect's logs: one JSON document, or an .eval archive with a member for each sample and epoch."""

import copy
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from replay.errors import BadInput
from replay.files import digest
from replay.importers.accounting import unread
from replay.importers.dialogue import Dialogue
from replay.importers.formats.tool_chat import add_messages
from replay.importers.metadata import id_in, note_ending, use_sampling
from replay.importers.transcript import Skipped, Transcript, first, read_verdict
from replay.limits import MAX_DOCUMENT_CHARS
from replay.records import Verdict

_HEADERS = ("header.json", "_journal/start.json")
_REFERENCES = ("attachment://", "tc://")
_GRADES = {"c": 1, "p": 0.5, "i": 0, "n": 0, "yes": 1, "no": 0}
_CHUNK = re.compile(r"_epoch_\d+/")
_ZSTD = 93
_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, ValueError, RuntimeError)


def matches(record: Any) -> bool:
    return first(record, str, "eval.task") is not None and ("plan" in record or "samples" in record)


def read(log: dict[str, Any], path: Path) -> Iterator[Transcript | Skipped]:
    samples = enumerate(first(log, list, "samples") or (), start=1)
    return _samples(log, path, [(f"sample {id_in(sample, 'id') or number}", sample) for number, sample in samples])


def read_archive(path: Path) -> Iterator[Transcript | Skipped]:
    """A member at a time. A run that was cut short has no header.json, and one that was retried repeats members."""
    try:
        archive = zipfile.ZipFile(path)
    except _DAMAGE as error:
        raise BadInput(f"is a damaged zip archive ({error})") from error
    with archive:
        names = dict.fromkeys(archive.namelist())
        if (header := next((name for name in _HEADERS if name in names), None)) is None:
            raise BadInput("is a zip archive, but not an Inspect log. Unpack it first.")
        samples = [name for name in names if name.startswith("samples/") and name.endswith(".json")]
        whole = [(name, name) for name in samples if not _CHUNK.search(name) or name.endswith("/sample.json")]
        yield from _samples(_member(archive, header), path, whole, archive)


def _samples(
    log: Any, path: Path, named: list[tuple[str, Any]], archive: zipfile.ZipFile | None = None
) -> Iterator[Transcript | Skipped]:
    if not named:
        raise BadInput("is an Inspect log without samples")
    for name, sample in named:
        try:
            yield replace(_sample(log, _member(archive, sample) if archive else sample), source=f"{path}, {name}")
        except BadInput as error:
            yield Skipped(path, f"{path}, {name} {error}")


def _member(archive: zipfile.ZipFile, name: str) -> Any:
    if _CHUNK.search(name):
        raise BadInput("is a sample that is stored in chunks, which are not read")
    info = archive.getinfo(name)
    if info.file_size > MAX_DOCUMENT_CHARS:
        raise BadInput(f"has a member {name} of over {MAX_DOCUMENT_CHARS >> 20} MiB")
    try:
        with _open_zstd(archive, info) if info.compress_type == _ZSTD else archive.open(info) as member:
            return json.loads(member.read(info.file_size))
    except _DAMAGE as error:
        raise BadInput(f"has a damaged member {name} ({error})") from error


def _open_zstd(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Any:
    """zipfile reads Zstandard only from Python 3.14 on, so the member is opened as it is stored."""
    import pyarrow

    stored: Any = copy.copy(info)
    stored.compress_type, stored.file_size, stored.CRC = zipfile.ZIP_STORED, info.compress_size, None
    return pyarrow.CompressedInputStream(pyarrow.BufferReader(archive.read(stored)), "zstd")


def _sample(log: Any, sample: Any) -> Transcript:
    dialogue = Dialogue("inspect")
    attachments = first(sample, dict, "attachments", "transcript.content") or {}

    def resolved(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: resolved(inner) for key, inner in value.items()}
        if isinstance(value, str) and value.startswith(_REFERENCES):
            if (key := value.partition("://")[2]) not in attachments:
                dialogue.doubt(unread("missing attachment"))
            # Reading it as text counts it towards the limit on an episode's size.
            return dialogue.text(attachments.get(key, value))
        return [*map(resolved, value)] if isinstance(value, list) else value

    events = first(sample, list, "events", "transcript.events") or []
    offers = (first(event, list, "tools") for event in events if first(event, str, "event") == "model")
    dialogue.offer(resolved(next(filter(None, offers), None)))
    messages = resolved(first(sample, list, "messages") or [])
    # Replies that came with the sample are worked examples.
    shown = sum(first(own, str, "role") == "assistant" for own in first(sample, list, "input") or ())
    replies = [at for at, own in enumerate(messages) if first(own, str, "role") == "assistant"]
    examples = replies[shown] if shown < len(replies) else len(messages)
    add_messages(dialogue, messages[:examples])
    dialogue.end_examples()
    add_messages(dialogue, messages[examples:])
    transcript = dialogue.transcript.finish()
    transcript.task_id, transcript.entry = id_in(sample, "id"), digest(sample)
    transcript.model, transcript.verdict = first(log, str, "eval.model") or transcript.model, _verdict(sample)
    configs = (first(log, dict, key) or {} for key in ("eval.model_generate_config", "plan.config"))
    use_sampling(transcript, {key: value for config in configs for key, value in config.items()})
    if error := first(sample, str, "error.message"):
        note_ending(transcript, f"error: {error}")
    return transcript


def _verdict(sample: Any) -> Verdict | None:
    """That of the first scorer, which is the one that Inspect puts first in its results."""
    scores = first(sample, dict, "scores") or {"": first(sample, dict, "score")}
    value = first(next(iter(scores.values())), object, "value")
    if isinstance(value, dict) and len(value) == 1:
        (value,) = value.values()
    return read_verdict(value if isinstance(value, dict) else {"score": _GRADES.get(str(value).lower(), value)})
