"""Checks a reading against its log: each text of the conversation must be in the messages that would be sent.

It knows no format, only which fields are bookkeeping. So it also finds what no reader has heard of.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from typing import Any

from replay.importers.shapes import as_text, decoded, kind_of, messages_in, parts_of, snake_case
from replay.importers.transcript import MOST_DOUBTS, first
from replay.records import Value

_BOOKKEEPING = re.compile(
    r"(^|_)(u?u?ids?|type|kind|role|name|model|status|state|outcome|reason|signature|version|format|index|path"
    r"|time|timestamp|at|timing|duration|usage|tokens|cost|metrics|meta|metadata|logprobs|provider|effort|tier)$"
    r"|^(from|speaker|author|source|event|agent|requestor|phase|channel|object|branch|caller|namespace|cache_.*|provider_.*"
    r"|extra|raw|raw_data|artifact|actions|view|internal|annotations|citations|display_content|result_display"
    r"|description|encrypted_content|redacted_content|model_input_messages|action_output|stop_sequence|canonical_system|scope)$"
)
_SPOKEN = re.compile(
    r"(?i)(response|reply|answer|completion|output|prediction|prompt|question|query|input|content|text|calls|arguments"
    r"|observation|_steps|instructions|preamble|document)s?$"
)
_GRADING = re.compile(r"(?i)expected|gold|truth|reference|target|solution|eval|judge|error|patch|note|instruction$")
_FRAMING = re.compile(r"</?(?:tool_response|think)>|\ACalling tools:\n|\AObservation:\n|\Anull\Z")
_ESCAPE = re.compile(rb"\\+(?:[nrtbf]|u00[01]\w)")
_SPACED = bytes(code if code > 127 or chr(code).isalnum() else 32 for code in range(256))


def unread(what: str) -> str:
    return f"its {as_text(what)[:40].replace(';', ',')} content cannot be read"


def unplaced(logged: Iterable[Any], kept: Iterable[Value], doubts: Collection[str], record: Any = None) -> list[str]:
    """The doubts, and one more for each field or part that holds words which were not kept.

    An entry of the log may say a thing twice, as LangChain's do their calls. Two entries need it kept twice.
    The other fields of the `record` may repeat the entries.
    """
    found = dict.fromkeys(doubts)
    spare = Counter(_words(" ".join(value.model_dump_json() for value in kept)))

    def account(value: Any, name: str, counted: set[bytes]) -> None:
        for key, text in _texts(value, name, found):
            words = set(_words(text)) - counted
            # pydantic-ai repeats its instructions in each request.
            if all(map(spare.__contains__ if key == "instructions" else spare.get, words)):
                spare.subtract(words if key != "instructions" else ())
                counted |= words
            elif (pieces := [decoded(piece, python=True) for piece in _FRAMING.split(text)]) != [text]:
                account(pieces, key, counted)
            elif len(found) < MOST_DOUBTS:
                found[unread(key)] = None

    for entry in logged:
        account(entry, "message", set())
    for key, text in _beside(record, found) if isinstance(record, dict) else ():
        if len(found) < MOST_DOUBTS and not spare.keys() >= set(_words(_FRAMING.sub(" ", text))):
            found[unread(key)] = None
    return list(found)


def _beside(record: dict[str, Any], named: Collection[str]) -> Iterator[tuple[str, str]]:
    """What may have been said, outside a record's messages: a sentence, more messages, or a field named as speech."""
    messages = messages_in(record)
    for key, given in ((first(record, dict, "request") or {}) | record).items():
        more = messages_in(value := decoded(given))
        may_speak = more != messages if more else isinstance(value, str) or _SPOKEN.search(key)
        if may_speak and not _GRADING.search(key):
            texts = _texts({key: value}, key, named)
            yield from ((key, text) for name, text in texts if _SPOKEN.search(name) or text.count(" ") > 1)


def _words(text: str) -> list[bytes]:
    """An escape is no part of a word, so that a text has the same words within JSON."""
    return _ESCAPE.sub(b" ", text.encode(errors="backslashreplace")).translate(_SPACED).split()


def _texts(value: Any, name: str, named: Collection[str]) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, list):
        for inner in value:
            if not named or not any(unread(kind_of(part)) in named for part in parts_of(inner)):
                yield from _texts(inner, name, named)
    elif isinstance(value, dict):
        for key, inner in value.items():
            # These are a tool's name, a harness's form of a call, and a parser's word on a malformed one.
            label = isinstance(inner, str) and (key in ("function", "action") or (key == "error" and "args" in value))
            if inner and not label and not _is_bookkeeping(key):
                yield from _texts(inner, key, named)


@lru_cache(maxsize=1024)
def _is_bookkeeping(key: str) -> bool:
    return bool(_BOOKKEEPING.search(snake_case(key)))
