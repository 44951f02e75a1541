"""A rollout of Codex: Responses items, each in a line's `payload`. Its events repeat them, and are passed over."""

from collections.abc import Iterable
from typing import Any

from replay.importers.accounting import unread
from replay.importers.dialogue import COMPACTED, TAKEN_BACK, Dialogue
from replay.importers.formats.tool_chat import add_message
from replay.importers.shapes import kind_of
from replay.importers.transcript import FAILED_CALL, Transcript, first
from replay.records import Message

_LINES = ("session_meta", "response_item", "event_msg", "turn_context", "compacted")


def matches(line: Any) -> bool:
    """Early versions wrote a line that describes the session, and then bare items."""
    keys = set(line) if isinstance(line, dict) else set()
    early = {"id", "timestamp"} <= keys <= {"id", "timestamp", "instructions", "git", "cwd", "model"}
    return early or "record_type" in keys or (kind_of(line) in _LINES and "payload" in keys)


def read(lines: Iterable[Any]) -> Transcript:
    dialogue = Dialogue("codex")
    transcript, rules = dialogue.transcript, ""
    for line in lines:
        kind, payload = kind_of(line), first(line, dict, "payload")
        if kind == "response_item" or (kind and payload is None):
            add_message(dialogue, payload or line, joins=True)
        elif kind in ("session_meta", ""):
            rules = rules or first(payload or line, str, "base_instructions.text", "base_instructions", "instructions")
            dialogue.offer(first(payload, list, "dynamic_tools") if not transcript.tools else None)
        elif kind == "turn_context":
            transcript.model = transcript.model or first(payload, str, "model")
        elif kind == "compacted":
            dialogue.running = None
            dialogue.doubt(COMPACTED)
            dialogue.hear(first(payload, str, "message"))
        elif kind == "event_msg":
            _event(dialogue, payload)
        elif first(payload, str, "role", "call_id"):
            dialogue.doubt(unread(kind))
    if rules and not any(rules.strip() in message.content for message in transcript.prompt):
        transcript.prompt.insert(0, Message(role="system", content=rules))
    dialogue.doubt("Codex does not log the schemas of its own tools")
    return dialogue.transcript.finish()


def _event(dialogue: Dialogue, event: Any) -> None:
    ends_turn = kind_of(event) in ("task_complete", "turn_complete")
    if kind_of(event) == "token_count" and dialogue.last and not dialogue.last.tokens:
        dialogue.count_tokens(dialogue.last, first(event, dict, "info.last_token_usage"))
    elif error := event if kind_of(event) == "error" else first(event, dict, "error") if ends_turn else None:
        # A full context is the agent's own doing.
        if error.get("codex_error_info") != "context_window_exceeded":
            dialogue.transcript.interrupt(FAILED_CALL)
    elif kind_of(event) == "turn_aborted" and event.get("reason") != "budget_limited":
        dialogue.transcript.interrupt("its last turn was broken off")
    elif kind_of(event) == "thread_rolled_back":
        dialogue.doubt(TAKEN_BACK)
