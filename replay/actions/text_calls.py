"""Tool calls that a model writes into its text, between <tool_call> tags."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from replay.actions.bare_values import typed
from replay.actions.thinking import split_thinking, strip_thinking
from replay.actions.tool_calls import read_arguments
from replay.protocols import Reply
from replay.records import Call, Message, Tool, ToolCall

OPENING_TAG, CLOSING_TAG = "<tool_call>", "</tool_call>"
_ENDS = ("</function>", CLOSING_TAG)
_BEGINS = re.compile(r"<tool_call>|<function=")
_TAG_ENDS = re.compile(r"</tool_call>|(?=<tool_call>)|\Z")
_FUNCTION = re.compile(
    r"<function=(?P<name>[^<>]*)(?:>(?P<body>.*?)(?:(?P<end></function>)|(?=<function=)|\Z)|(?:</function>)?)"
    r"(?:\s*(?P<closed></tool_call>)|\s*(?=<function=))?",
    re.DOTALL,
)
_PARAMETER = re.compile(
    r"<\s*parameter\s*=\s*([^<>]*)>\n?(.*?)\n?(?:(<\s*/\s*parameter\s*>)|(?=<\s*parameter\s*=)|\Z)", re.DOTALL
)


@dataclass(frozen=True)
class _Found:
    """A stretch of text that holds calls."""

    start: int
    end: int
    calls: list[Call]
    as_elements: bool


def with_calls_read(reply: Reply, tools: Sequence[Tool]) -> Reply:
    """A tag may hold a JSON object, a list of them, or Qwen's <function=…> elements, which also count without the
    tag. Anything else in a tag is a call with no name, which the world answers with an error."""
    thinking, said = split_thinking(reply.text)
    early = [] if reply.cut_off and not said.strip() else _in_thinking(thinking, tools, answered=bool(said.strip()))
    later = list(_find(said, tools, cut_off=reply.cut_off))
    if not early and not later:
        return reply
    thinking = _without(thinking, early)
    if thinking and "</think>" not in thinking:
        thinking += "</think>"
    calls = [call for found in (*early, *later) for call in found.calls]
    return replace(reply, text=(thinking + _without(said, later)).strip(), calls=calls, written=reply.text)


def _in_thinking(thinking: str, tools: Sequence[Tool], *, answered: bool) -> list[_Found]:
    """vLLM ends Qwen's thinking at a whole call in tags. One in JSON is a draft, unless the reply ends with it."""
    text = thinking.rstrip().removesuffix("</think>").rstrip()
    return [
        found
        for found in _find(text, tools, cut_off=False)
        if text.startswith(OPENING_TAG, found.start)
        and text.endswith(_ENDS, 0, found.end)
        and all(call.name for call in found.calls)
        and (found.as_elements or (found.end == len(text) and not answered))
    ]


def _find(text: str, tools: Sequence[Tool], *, cut_off: bool) -> Iterator[_Found]:
    place = 0
    while begun := _BEGINS.search(text, place):
        start = inner = begun.start()
        if begun[0] == OPENING_TAG:
            ends = _TAG_ENDS.search(text, begun.end())
            assert ends
            body, inner = text[begun.end() : ends.start()].strip(), text.find("<function=", start, ends.start())
            if inner < 0 or body.startswith(("{", "[")):
                yield _Found(start, place := ends.end(), list(_read_json(body)), as_elements=False)
                continue
        calls = []
        while function := _FUNCTION.match(text, inner):
            calls.append(_read_function(function, tools, cut_off=cut_off))
            place = inner = function.end()
            if function["closed"]:
                break
        yield _Found(start, place, calls, as_elements=True)


def _read_function(function: re.Match[str], tools: Sequence[Any], *, cut_off: bool) -> Call:
    """Any closing tag may be missing. A call that was broken off is never run."""
    name, body = function["name"].strip(), function["body"] or ""
    if not function["end"]:
        body = re.split("</?tool_call>", body)[0].rstrip()
    parameters = _PARAMETER.findall(body)
    is_last = function.end() == len(function.string) and not any(end in function[0] for end in _ENDS)
    broken_off = is_last and (cut_off or not parameters or not parameters[-1][2])
    unnamed = function["body"] is None and function.string.startswith("<parameter", function.end())
    if broken_off or unnamed or not name.isprintable() or not name:
        return Call(name="", arguments=read_arguments(function[0]))
    if not parameters and body.lstrip().startswith("{"):  # As Llama writes it.
        return Call(name=name, arguments=read_arguments(body))
    known = (tool["function"].get("parameters") or {} for tool in tools if tool["function"]["name"] == name)
    schema = next(known, None)
    return Call(name=name, arguments=read_arguments({key: typed(text, key, schema) for key, text, _ in parameters}))


def _read_json(body: str) -> Iterator[Call]:
    try:
        value = json.loads(body)
    except (ValueError, RecursionError):
        value = None
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, dict) and isinstance(name := item.get("name"), str) and name.isprintable():
            yield Call(name=name, arguments=read_arguments(item.get("arguments", item.get("parameters"))))
        else:
            yield Call(name="", arguments=body)


def _without(text: str, found: Sequence[_Found]) -> str:
    starts, ends = [0, *(own.end for own in found)], [*(own.start for own in found), len(text)]
    return "".join(text[start:end] for start, end in zip(starts, ends, strict=True))


def written_without_thinking(written: str, calls: int) -> str | None:
    """None if some of its `calls` stood in the thinking, so that they have to be written anew."""
    rest = strip_thinking(written)
    in_thinking = OPENING_TAG in split_thinking(written)[0]
    return None if in_thinking and len(with_calls_read(Reply(rest, 0), ()).calls) < calls else rest


def as_plain_chat(messages: Sequence[Message], instructions: str) -> list[Message]:
    """The conversation with no tool fields: `instructions` join the system message, and results are the user's."""
    plain = [_plain(message) for message in messages]
    plain.insert(int(plain[0].role == "system"), Message(role="system", content=instructions))
    return [
        Message(role=role, content="\n\n".join(message.content for message in run))
        for role, run in itertools.groupby(plain, key=lambda message: message.role)
    ]


def _plain(message: Message) -> Message:
    if message.role == "tool":
        return Message(role="user", content=f"<tool_response>{message.content}</tool_response>")
    if not message.tool_calls:
        return message
    tag = f"{OPENING_TAG}[{', '.join(map(_as_json, message.tool_calls))}]{CLOSING_TAG}"
    return Message(role="assistant", content=message.written or f"{message.content}\n{tag}".lstrip())


def _as_json(call: ToolCall) -> str:
    return f'{{"name": {json.dumps(call.function.name)}, "arguments": {call.function.arguments}}}'
