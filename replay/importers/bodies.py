"""The body of one request to a model, or of its response, in any provider's shape."""

from typing import Any, NamedTuple

from replay.importers.accounting import unplaced
from replay.importers.dialogue import Dialogue
from replay.importers.formats.tool_chat import add_messages
from replay.importers.shapes import (
    ROLES,
    as_list,
    as_text,
    calls_of,
    content_of,
    decoded,
    is_item,
    role_of,
    text_of,
    unwrapped,
)
from replay.importers.transcript import Transcript, first
from replay.protocols import Reply
from replay.records import Message, Tool

_SYSTEM = ("system", "system_prompt", "systemInstruction", "system_instruction", "config.system_instruction")
_TOOLS = ("tools", "functions", "toolConfig.tools", "config.tools")


class Asked(NamedTuple):
    messages: list[Message]
    tools: list[Tool]
    doubts: list[str]
    """What found no place in the messages, such as an image."""


def read_request(body: Any, *, joined: bool = False) -> Asked:
    dialogue = Dialogue("request")
    dialogue.offer(tools_in(body))
    add_messages(dialogue, messages_of(body), joins=joined)
    dialogue.end_examples()
    read = dialogue.transcript
    return Asked(read.prompt, read.tools, unplaced(read.logged, read.prompt, read.doubts))


def read_response(body: Any) -> Reply:
    turn = read_turns(replies_in(body), first(body, dict, "usage")).turns[0]
    return Reply(turn.whole_reply, turn.tokens, turn.prompt_tokens, calls=turn.calls or [], echo=turn.echo or {})


def read_turns(replies: list[Any], usage: Any, *, joined: bool = True) -> Transcript:
    """If `joined`, the replies are the pieces of one."""
    dialogue = Dialogue("response")
    add_messages(dialogue, replies, joins=joined)
    dialogue.count_tokens(dialogue.last or dialogue.begin_reply(), usage)
    read = dialogue.transcript
    read.doubts = unplaced(read.logged, [message for turn in read.turns for message in turn.messages()], read.doubts)
    return read


def messages_of(body: Any) -> list[Any]:
    said = as_list(first(body, list | str, "messages", "contents", "input"))
    messages = [{"role": "user", "content": own} if isinstance(own, str) else own for own in said]
    return [*system_apart(body, messages, "instructions"), *messages]


def system_apart(body: Any, messages: list[Any], *more_keys: str) -> list[dict[str, Any]]:
    """Most APIs keep the system prompt beside the messages, and pydantic-ai its instructions beside their parts."""
    opening = messages[0] if messages else None
    system = first(body, str | list | dict, *_SYSTEM, *more_keys) or first(opening, str, "instructions")
    # smolagents has it only in the request of each step.
    shown = (own for step in messages[:3] for own in as_list(first(step, list, "model_input_messages"))[:1])
    system = system or next((content_of(own) for own in shown if role_of(own) == "system"), None)
    if isinstance(system, dict):
        system = first(system, str | list, "parts", "text") or as_text(system)
    repeated = ROLES.get(role_of(opening)) == "system" and text_of(system).strip() in text_of(content_of(opening))
    return [{"role": "system", "content": system}] if system and not repeated else []


def tools_in(body: Any) -> list[Any]:
    return as_list(decoded(first(body, list | str, *_TOOLS)))


def replies_in(body: Any) -> list[Any]:
    """The messages or items that make up the model's one reply. Of several choices, that is the first."""
    choices = first(body, list, "choices", "candidates")
    said = choices[:1] if choices else as_list(first(body, list | dict, "output") or body) or [""]
    found = [unwrapped(own) if isinstance(own, dict) else {"content": own} for own in said]
    spoken = (own for own in found if role_of(own) or calls_of(own) or content_of(own) is not None)
    return [own if is_item(own) else own | {"role": "assistant"} for own in spoken]
