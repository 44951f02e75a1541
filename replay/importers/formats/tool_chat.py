"""The one reader of a conversation with tool calls, whether it is in messages or in items of the Responses API."""

import re
from collections.abc import Sequence
from typing import Any

from replay.actions.text_calls import with_calls_read
from replay.actions.thinking import split_thinking
from replay.importers import shapes
from replay.importers.accounting import unread
from replay.importers.dialogue import COMPACTED, Dialogue
from replay.importers.shapes import ROLES, as_list, calls_of, content_of, decoded, kind_of, parts_of, role_of
from replay.importers.transcript import Turn, first
from replay.protocols import Reply

AS_TEXT = "its agent was sent its calls or their results as text, and a branch is sent them as tool messages"
UNLOGGED = {
    "gemini": "Gemini CLI logs neither its system prompt nor its tool schemas",
    "TextMessage": "AutoGen logs neither its agents' system prompts nor their tool schemas",
}
"""By the type of a message that only that harness writes."""
_TAGGED_CALL = re.compile(r"<tool_call>\s*(\{|\[|<function=)|^<function=", re.MULTILINE)
_TAGGED_RESULTS = re.compile(r"<tool_response>\n?|\n?</tool_response>")


def has_tagged_calls(messages: Sequence[Any]) -> bool:
    """In a log with calls of the usual kind, a tag is only text."""
    replies = (content_of(message) for message in messages if ROLES.get(role_of(message)) == "assistant")
    return any(_TAGGED_CALL.search(shapes.text_of(said)) for said in replies) and not shapes.has_calls(messages)


def add_messages(dialogue: Dialogue, messages: Sequence[Any], *, joins: bool = False, tagged: bool = False) -> None:
    joins = joins or any(map(shapes.is_item, messages))
    for before, message in zip([None, *messages], messages, strict=False):
        add_message(dialogue, message, joins=joins or kind_of(before) == "ThoughtEvent")
        if tagged and (turn := dialogue.last) and not turn.calls and _TAGGED_CALL.search(turn.reply):
            reply = with_calls_read(Reply(turn.reply, 0), dialogue.transcript.tools)
            turn.reply, turn.written = reply.text, reply.written
            for call in reply.calls:
                # Hermes' own prompt shows a call in Python's quotes.
                quoted = shapes.read_call(decoded(call.arguments, python=True))
                dialogue.call(turn, quoted if quoted.name and not call.name else call)
            dialogue.doubt(AS_TEXT)


def add_message(dialogue: Dialogue, entry: Any, *, joins: bool = False) -> None:
    """An item of the Responses API is part of a reply that stands just before it. With `joins`, so is a message."""
    for given in shapes.spread(entry):
        role, message, content = role_of(given), shapes.unwrapped(given), content_of(given)
        # In τ²-bench the user has tools too, and the agent sees neither the calls nor what they return.
        if message.get("requestor") == "user" or (role == "user" and calls_of(message) and not content):
            dialogue.doubt("the user's own calls and their results are left out")
            return
        if joins and not message.get("role") and (role not in ROLES or shapes.is_item(message)):
            _add_item(dialogue, given)
        elif role in shapes.CALL_ROLES:
            _add_calls(dialogue, message, content)
        elif ROLES.get(role) == "assistant":
            add_reply(dialogue, (joins and dialogue.running) or dialogue.begin_reply(), message, content)
        elif ROLES.get(role) == "user" and dialogue.last and dialogue.last.written and dialogue.awaits():
            _add_tagged_results(dialogue, dialogue.text(content))
        elif role in shapes.RESULT_ROLES or (role == "observation" and dialogue.awaits()):
            _add_result(dialogue, message, content)
        else:
            dialogue.hear(content, system=ROLES.get(role) == "system", keep=message.get("content") == "")
            if role not in ROLES:
                dialogue.doubt(f"a message whose role is {role[:40].replace(';', ',')!r} is kept as the user's")
    dialogue.transcript.logged.append(entry)
    if kind_of(entry) in UNLOGGED:
        dialogue.doubt(UNLOGGED[kind_of(entry)])


def add_reply(dialogue: Dialogue, turn: Turn, message: dict[str, Any], content: Any) -> None:
    dialogue.think_aside(turn, message)
    dialogue.say(turn, content)
    dialogue.say(turn, first(message, str, "refusal", "audio.transcript"))
    # LangChain has the same calls among the parts and beside them.
    known = {call.id for call in turn.calls or ()}
    for given in calls_of(message):
        if (call := shapes.read_call(given)).id not in known:
            dialogue.call(turn, call)
        # Gemini CLI keeps a call's result with it.
        if isinstance(given, dict) and given.get("result") is not None:
            _add_result(dialogue, given | {"is_error": given.get("failed") is True}, given["result"])
    dialogue.count_tokens(turn, first(message, dict, "usage", "usage_metadata", "token_usage", "tokens"))
    model = first(message, str, "model", "model_name", "response_metadata.model_name", "modelVersion", "model_version")
    dialogue.transcript.model = dialogue.transcript.model or model


def _add_calls(dialogue: Dialogue, message: dict[str, Any], content: Any) -> None:
    """A message that is nothing but calls, as in ShareGPT's form. It is part of a reply that stands just before it."""
    thinking, text = split_thinking(dialogue.text(content) if isinstance(content, str | list) else "")
    if text.startswith("Calling tools:\n"):
        dialogue.doubt(AS_TEXT)
    calls = decoded(text.removeprefix("Calling tools:\n"), python=True) or content
    turn = dialogue.running or dialogue.begin_reply()
    add_reply(dialogue, turn, {"tool_calls": calls_of(message) or as_list(calls)}, thinking)


def _add_tagged_results(dialogue: Dialogue, text: str) -> None:
    """Hermes puts the tool's name beside each result."""
    pieces = _TAGGED_RESULTS.split(text) if _TAGGED_RESULTS.search(text) else ["", text]
    for position, piece in enumerate(pieces):
        named = decoded(piece)
        if position % 2 == 0:
            dialogue.hear(piece.strip())
        elif isinstance(named, dict) and named.keys() - {"tool_call_id"} == {"name", "content"}:
            dialogue.result(None, named["content"], name=first(named, str, "name"))
        else:
            dialogue.result(None, piece)


def _add_result(dialogue: Dialogue, message: dict[str, Any], content: Any) -> None:
    if any(kind_of(part) == "tool_result" for part in parts_of(content)):
        dialogue.hear(content)
        return
    if role_of(message) == "tool_response" and isinstance(content, list):
        content = dialogue.text(content).removeprefix("Observation:\n")
    # A message's own `id` is its call's in τ²-bench, and unrelated elsewhere.
    own_id = next(filter(dialogue.awaits, filter(None, [first(message, str, "id")])), None)
    result = shapes.as_result(message | {"id": next(iter(first(message, list, "tool_call_ids") or ()), own_id)})
    content = result["content"] if content is None else content
    if error := first(message, str, "error.message", "error", "tool_error"):
        content = dialogue.text([error, dialogue.text(content)])
    elif content is None and "content" not in message:
        dialogue.doubt(unread("result"))
    failed = bool(error or message.get("error") or result["is_error"])
    dialogue.result(result["id"], content, failed=failed, name=result["name"])


def _add_item(dialogue: Dialogue, item: Any) -> None:
    kind = kind_of(item)
    if kind == "reasoning":
        dialogue.think(dialogue.running or dialogue.begin_reply(), item)
    elif kind.endswith("_call"):
        # A tool that the provider runs has no name but its type, and any result of it is in the same item.
        arguments = {key: item[key] for key in ("code", "queries", "operation") if key in item}
        call = shapes.read_call({"name": kind.removesuffix("_call"), "args": arguments or None} | item)
        dialogue.call(turn := dialogue.running or dialogue.begin_reply(), call)
        if result := first(item, str | list, "output", "outputs", "results", "error"):
            dialogue.result(call.id, result)
            dialogue.running = turn
    elif kind.endswith("_output"):
        output = first(item, object, "output", "tools")
        if isinstance(output, dict) and output.keys() == {"content", "success"}:
            output = output["content"]
        dialogue.result(first(item, str, "call_id", "id"), output)
    elif kind not in ("ghost_snapshot", "other"):
        dialogue.doubt(COMPACTED if kind.startswith("compaction") else unread(kind or "unnamed item"))
