"""One record per episode, with its messages under some key: LOOP's episode.json, tau-bench, ShareGPT and kin."""

from collections.abc import Sequence
from typing import Any

from replay.importers.dialogue import Dialogue, kind_of
from replay.importers.formats import claude_code
from replay.importers.formats.response_items import is_item
from replay.importers.formats.tool_chat import add_messages, decoded, has_calls
from replay.importers.messages import ROLES, is_message, read_conversation, role_of, system_apart
from replay.importers.metadata import describe, instruction_in
from replay.importers.transcript import Transcript, count, first

_MESSAGES = (
    *("messages", "chat_history", "task_history", "history", "conversation", "conversations", "trajectory"),
    *("chat", "dialog", "dialogue", "turns", "steps", "messages.messages", "trajectory.messages"),
    *("traj", "request.messages", "items"),
)


def messages_in(record: Any) -> list[Any] | None:
    found = [record] if isinstance(record, list) else (decoded(first(record, list | str, key)) for key in _MESSAGES)
    lists = (own for own in found if own and isinstance(own, list))
    return next((own for own in lists if is_message(own[0]) or is_item(own[0])), None)


def read(record: Any) -> Transcript | None:
    if (messages := messages_in(record)) is None:
        return None
    record = record if isinstance(record, dict) else {}
    if any(kind_of(line) == "assistant" and claude_code.matches(line) for line in messages):
        return describe(claude_code.read(messages), record)
    opening = system_apart(record, messages)
    length = count(record, "num_prompt_messages", "num_instruction_messages")
    messages = [*opening, *messages, *_reply_apart(record, messages[-1])]
    transcript = read_messages(messages, record, length and length + len(opening))
    if "chat_history" in record and "num_prompt_messages" in record:
        transcript.code_rule = "all_python"
    return describe(transcript, record)


def read_messages(messages: Sequence[Any], record: Any = None, prompt_length: int = 0) -> Transcript:
    """Of an agent that calls tools if it made a call, or was offered tools and wrote no code."""
    tools, instruction = _tools_in(record), instruction_in(record)
    if not has_calls(messages) and not first(record, list, "traj"):
        transcript = read_conversation("chat", messages, prompt_length, instruction)
        if not tools or any(turn.added and "```" in turn.reply for turn in transcript.turns):
            return transcript
    dialogue = Dialogue("responses" if any(map(is_item, messages)) else "chat")
    dialogue.offer(tools)
    add_messages(dialogue, messages[:prompt_length])
    dialogue.end_examples()
    add_messages(dialogue, messages[prompt_length:])
    transcript = dialogue.finish()
    transcript.instruction = instruction or transcript.instruction
    if all(map(_is_plain, messages)):
        # Such a log can also be read as text. Both readings get one id, so that a run holds it once.
        transcript.said = read_conversation("chat", messages, prompt_length, instruction).words()
    return transcript


def _tools_in(record: Any) -> list[Any]:
    tools = decoded(first(record, list | str, "tools", "request.tools", "functions"))
    return tools if isinstance(tools, list) else []


def _is_plain(message: Any) -> bool:
    """Whether all its calls are in OpenAI's `tool_calls`."""
    calls = first(message, list, "tool_calls") or ()
    others = is_message(message) and not has_calls([message | {"tool_calls": None} if calls else message])
    return others and all(first(call, dict, "function") for call in calls)


def _reply_apart(record: dict[str, Any], last: Any) -> list[Any]:
    """A log of a request has the last reply in its response."""
    choices = first(record, list, "response.choices", "choices")
    reply = first(choices[0], dict, "message") if choices else first(record, dict, "response")
    return [reply] if role_of(reply) == "assistant" != ROLES.get(role_of(last)) else []
