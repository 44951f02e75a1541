"""A rollout of Codex: Responses items, each in a line's `payload`. Its events repeat them, and are passed over."""

from collections.abc import Iterable
from typing import Any

from replay.importers.dialogue import COMPACTED, TAKEN_BACK, Dialogue, kind_of
from replay.importers.formats.response_items import Items
from replay.importers.transcript import FAILED_CALL, Transcript, first
from replay.records import Message

_LINES = ("session_meta", "response_item", "event_msg", "turn_context", "compacted")


def matches(line: Any) -> bool:
    """Early versions wrote a line that describes the session, and then bare items."""
    if not isinstance(line, dict):
        return False
    early = {"id", "timestamp"} <= line.keys() <= {"id", "timestamp", "instructions", "git", "cwd", "model"}
    return early or "record_type" in line or (kind_of(line) in _LINES and "payload" in line)


def read(lines: Iterable[Any]) -> Transcript:
    items = Items(dialogue := Dialogue("codex"))
    transcript, rules = dialogue.transcript, ""
    for line in lines:
        kind, payload = kind_of(line), first(line, dict, "payload")
        if kind == "response_item" or (kind and payload is None):
            items.add(payload or line)
        elif kind in ("session_meta", ""):
            rules = rules or first(payload or line, str, "base_instructions.text", "base_instructions", "instructions")
            dialogue.offer(first(payload, list, "dynamic_tools") if not transcript.tools else None)
        elif kind == "turn_context":
            transcript.model = transcript.model or first(payload, str, "model")
        elif kind == "compacted":
            items.end_step()
            dialogue.doubt(COMPACTED)
            dialogue.hear(first(payload, str, "message"))
        elif kind == "event_msg":
            _event(dialogue, payload)
    if rules and not any(rules.strip() in message.content for message in transcript.prompt):
        transcript.prompt.insert(0, Message(role="system", content=rules))
    dialogue.doubt("Codex does not log the schemas of its own tools")
    return dialogue.finish()


def _event(dialogue: Dialogue, event: Any) -> None:
    if kind_of(event) == "token_count" and dialogue.last and not dialogue.last.tokens:
        dialogue.count_tokens(dialogue.last, first(event, dict, "info.last_token_usage"))
    elif kind_of(event) == "error":
        dialogue.transcript.interrupt(FAILED_CALL)
    elif kind_of(event) == "thread_rolled_back":
        dialogue.doubt(TAKEN_BACK)
