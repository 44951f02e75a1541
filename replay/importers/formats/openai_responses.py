"""A response of OpenAI's Responses API beside its request, as in a rollout of NeMo Gym."""

from typing import Any

from replay.importers.dialogue import Dialogue, kind_of, unread
from replay.importers.formats.response_items import is_item
from replay.importers.formats.tool_chat import add_items
from replay.importers.metadata import describe
from replay.importers.transcript import FAILED_CALL, Transcript, first

_REQUESTS = ("responses_create_params", "request")
_EARLIER_CALLS = "its prompt holds calls, which a replay does not run"


def read(record: Any) -> Transcript | None:
    request = first(record, dict, *_REQUESTS) or record
    asked, output = first(request, str | list, "input"), first(record, list, "response.output", "output")
    items = [*(asked if isinstance(asked, list) else []), *(output or [])]
    is_rollout = first(record, dict, _REQUESTS[0]) is not None
    if not is_rollout and (
        first(record, list, "messages") or not any(is_item(i) or kind_of(i) == "message" for i in items)
    ):
        return None
    response = first(record, dict, "response") or record
    dialogue = Dialogue("responses")
    dialogue.offer(first(request, list, "tools") or first(response, list, "tools"))
    dialogue.hear(first(request, str, "instructions") or first(response, str, "instructions"), system=True)
    add_items(dialogue, asked if isinstance(asked, list) else [asked or ""])
    if is_rollout:
        if any(turn.calls for turn in dialogue.transcript.turns):
            dialogue.doubt(_EARLIER_CALLS)
        dialogue.end_examples()
    add_items(dialogue, output or [])
    if output is None and first(record, str | dict, "output"):
        dialogue.doubt(unread("output"))
    if first(record, str, "response.previous_response_id", "previous_response_id"):
        dialogue.doubt("its earlier turns were kept by the provider, and are not in the log")
    transcript = describe(dialogue.finish(), record, request)
    transcript.model = first(response, str, "model") or transcript.model
    if response.get("error"):
        transcript.interrupt(FAILED_CALL)
    return transcript
