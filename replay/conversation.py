"""How steps become chat messages, and how a reply becomes code."""

import re
from collections.abc import Sequence

from replay.prompts import Prompt
from replay.protocols import Task
from replay.records import Message, Step
from replay.settings import ActorSettings

_THINKING = re.compile(r"^[ \t]*<think>.*?(?:</think>|\Z)", re.DOTALL | re.MULTILINE)
# Some chat templates put the opening tag into the prompt, so that a reply holds only the closing one.
_OPENED_BY_THE_PROMPT = re.compile(r"\A(?:(?!<think>).)*?</think>[ \t]*\r?$", re.DOTALL | re.MULTILINE)
_BLOCK = re.compile(
    r"^[^`\n]*(?:`[^`\n]+`[^`\n]*)*(`{3,})[^`\n]*\n(.*?)(?:^[ \t]*\1|\1[ \t]*\r?$|\Z)",
    re.DOTALL | re.MULTILINE,
)
_SAID_NOTHING = "(no reply)"


def strip_thinking(text: str) -> str:
    """A tag in the middle of a line of prose or code is only a mention of one."""
    return _THINKING.sub("", _OPENED_BY_THE_PROMPT.sub("", text)).strip()


def extract_code(reply: str) -> str:
    """The first fenced block outside thinking. An unclosed block counts; no block is no code."""
    block = _BLOCK.search(strip_thinking(reply))
    if block is None:
        return ""
    lines = block[2].splitlines(keepends=True)
    indent = next((line[: len(line) - len(line.lstrip())] for line in lines if line.strip()), "")
    return "".join(line.removeprefix(indent) for line in lines).strip()


def shorten(text: str, chars: int) -> str:
    text = text.rstrip()
    return text if len(text) <= chars else text[:chars] + "\n[cut]"


def opening(prompt: Prompt, task: Task) -> list[Message]:
    return [Message(role="user", content=prompt.render(instruction=task.instruction, **task.details))]


def exchange(step: Step, actor: ActorSettings) -> list[Message]:
    """The two messages that a step adds to the conversation."""
    said = step.reply if actor.keep_thinking else strip_thinking(step.reply)
    return [
        # Some servers reject an empty message.
        Message(role="assistant", content=said if said.strip() else _SAID_NOTHING),
        Message(role="user", content=f"Output:\n```\n{shorten(step.output, actor.output_chars)}\n```"),
    ]


def history(first: Sequence[Message], steps: Sequence[Step], actor: ActorSettings) -> list[Message]:
    """The messages that the step after `steps` sees."""
    return [*first, *(message for step in steps for message in exchange(step, actor))]


def with_hint(messages: Sequence[Message], hint: str) -> list[Message]:
    """The hint joins the last user message, so that roles still alternate."""
    *earlier, last = messages
    return [*earlier, Message(role="user", content=f"{last.content}\n\nGuidance: {hint}")]
