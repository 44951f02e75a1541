"""Calls that a model got wrong in form, and calls that its server left as text."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from replay.actions.thinking import split_thinking
from replay.records import Call, Step, Tool

_MARKS = re.compile(
    r"<(\w+:)?(tool|function)_?calls?>|<function[= ]|<invoke name=|\[TOOL_CALLS\]|<\|(tool_call|python_tag)"
    r"|<\uff5c+(tool\u2581call|DSML)|\bto=functions\."
)
"""How model families begin a call. DeepSeek's bars are full-width."""


@dataclass(frozen=True)
class CallCount:
    calls: int = 0
    """All that the model attempted, the malformed ones included."""
    malformed: int = 0

    def __add__(self, other: "CallCount") -> "CallCount":
        return CallCount(self.calls + other.calls, self.malformed + other.malformed)

    @property
    def share(self) -> float | None:
        return self.malformed / self.calls if self.calls else None


def count_calls(steps: Iterable[Step], tools: Sequence[Tool] = ()) -> CallCount:
    """A call is malformed if it could not be read, names none of `tools`, or was left in the reply's text.

    Wrong arguments are not a matter of form. Steps of code have no calls.
    """
    names, count = _names(tools), CallCount()
    for step in steps:
        if step.calls:
            count += CallCount(len(step.calls), sum(_is_malformed(call, names) for call in step.calls))
        elif step.calls is not None and holds_call(step.reply, tools):
            count += CallCount(1, 1)
    return count


def holds_call(reply: str, tools: Sequence[Tool]) -> bool:
    """Whether a reply with no call has one in its text. One in the thinking is only a draft if an answer follows."""
    thinking, answer = split_thinking(reply)
    text, names = answer.strip() or thinking, "|".join(map(re.escape, _names(tools)))
    as_json = rf'"name"\s*:\s*"({names})"\s*,\s*"(arguments|parameters)"'
    return bool(_MARKS.search(text) or (names and re.search(rf"{as_json}|\A\[({names})\(", text)))


def _is_malformed(call: Call, names: Sequence[str]) -> bool:
    # A world may offer more tools later than its trajectory lists, so only a call that failed can be to no tool.
    unknown = call.failed and bool(names) and call.name not in names
    return unknown or not call.name or isinstance(call.arguments, str)


def _names(tools: Sequence[Any]) -> list[str]:
    return [tool["function"]["name"] for tool in tools]
