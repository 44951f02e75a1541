"""The body of one request to a model, or of its response, in any provider's shape."""

from dataclasses import dataclass
from typing import Any

from replay.importers.dialogue import Dialogue
from replay.importers.formats.tool_chat import add_messages
from replay.importers.transcript import first
from replay.protocols import Reply
from replay.records import Message, Tool


@dataclass(frozen=True)
class Asked:
    messages: list[Message]
    tools: list[Tool]
    doubts: list[str]
    """What found no place in the messages, such as an image."""


def read_request(body: Any) -> Asked:
    dialogue = Dialogue("request")
    dialogue.offer(first(body, list, "tools", "functions"))
    dialogue.hear(first(body, str | list, "system", "instructions"), system=True)
    said = first(body, list | str, "messages", "input") or []
    add_messages(dialogue, said if isinstance(said, list) else [{"role": "user", "content": said}])
    dialogue.end_examples()
    return Asked(dialogue.transcript.prompt, dialogue.transcript.tools, dialogue.transcript.doubts)


def read_response(body: Any) -> Reply:
    dialogue = Dialogue("response")
    choices = [choice.get("message") for choice in first(body, list, "choices") or () if isinstance(choice, dict)]
    said = choices[:1] or first(body, list, "output") or [{"content": first(body, list, "content")}]
    add_messages(
        dialogue,
        [
            {"role": "assistant"} | m if isinstance(m, dict) and "content" in m and m.get("type") != "reasoning" else m
            for m in said
        ],
    )
    turn = dialogue.last or dialogue.begin_reply()
    dialogue.count_tokens(turn, first(body, dict, "usage"))
    return Reply(turn.whole_reply, turn.tokens, turn.prompt_tokens, calls=turn.calls or [], echo=turn.echo)
