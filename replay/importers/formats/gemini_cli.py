"""A session of Gemini CLI: one object with `messages`, or lines that add, replace and take back messages."""

from collections.abc import Iterable
from typing import Any

from replay.importers.dialogue import TAKEN_BACK
from replay.importers.formats import chat
from replay.importers.parts import kind_of
from replay.importers.transcript import FAILED_CALL, Transcript, first


def matches(line: Any) -> bool:
    return isinstance(line, dict) and {"sessionId", "projectHash"} <= line.keys()


def read(lines: Iterable[Any]) -> Transcript:
    by_id: dict[str | int, Any] = {}
    doubts = ["Gemini CLI logs neither its system prompt nor its tool schemas"]
    for line in lines:
        for message in first(line, list, "messages", "$set.messages") or ([line] if kind_of(line) else ()):
            by_id[first(message, str, "id") or len(by_id)] = message
        if first(line, str, "$rewindTo") and TAKEN_BACK not in doubts:
            doubts.append(TAKEN_BACK)
    # The notices that the user is shown never reach the model.
    spoken = [message for message in by_id.values() if kind_of(message) not in ("info", "warning", "error")]
    transcript = chat.read_messages(spoken, calls_tools=True)
    transcript.doubts += doubts
    if kind_of(next(reversed(by_id.values()), None)) == "error":
        transcript.interrupt(FAILED_CALL)
    return transcript
