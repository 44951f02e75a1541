"""A response of OpenAI's Responses API beside its request, as in a rollout of NeMo Gym."""

from typing import Any

from replay.importers.bodies import messages_of
from replay.importers.dialogue import EARLIER_CALLS, Dialogue
from replay.importers.formats.tool_chat import add_messages
from replay.importers.metadata import describe
from replay.importers.shapes import as_list, is_item, kind_of
from replay.importers.transcript import FAILED_CALL, Transcript, first

_REQUESTS = ("responses_create_params", "request")


def read(record: Any) -> Transcript | None:
    request = first(record, dict, *_REQUESTS) or record
    asked, output = first(request, str | list, "input"), first(record, list, "response.output", "output")
    is_rollout = first(record, dict, _REQUESTS[0]) is not None
    has_items = any(is_item(item) or kind_of(item) == "message" for item in (*as_list(asked), *as_list(output)))
    if not is_rollout and (first(record, list, "messages") or not has_items):
        return None
    response = first(record, dict, "response") or record
    dialogue = Dialogue("responses")
    dialogue.offer(first(request, list, "tools") or first(response, list, "tools"))
    rules = first(request, str, "instructions") or first(response, str, "instructions")
    add_messages(dialogue, messages_of({"instructions": rules, "input": asked}), joins=True)
    if is_rollout:
        if any(turn.calls for turn in dialogue.transcript.turns):
            dialogue.doubt(EARLIER_CALLS)
        dialogue.end_examples()
    dialogue.running = None
    add_messages(dialogue, output or [], joins=True)
    if first(record, str, "response.previous_response_id", "previous_response_id"):
        dialogue.doubt("its earlier turns were kept by the provider, and are not in the log")
    transcript = describe(dialogue.transcript.finish(), record, request)
    transcript.model = first(response, str, "model") or transcript.model
    if response.get("error"):
        transcript.interrupt(FAILED_CALL)
    return transcript
