"""The parts of a message. Each API has its own names for them, and here they get those of Anthropic's."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from replay.actions.tool_calls import read_arguments
from replay.endpoints.dialects import content_text
from replay.importers.transcript import first
from replay.records import Call

KINDS = ("text", "thinking", "tool_use", "tool_result")
_CALL = re.compile(r"(tool_use|tool_call|^function_call)$")
_RESULT = re.compile(r"(tool_result|tool_return|tool_call_response|function_response)$")
_THOUGHTS = ("thinking", "reasoning", "redacted_thinking", "reasoning_content")
_TEXTS = ("text", "input_text", "output_text", "user_prompt", "system_prompt", "retry_prompt", "retry_feedback")
_CALL_IDS = ("call_id", "tool_call_id", "toolCallId", "tool_use_id", "toolUseId", "id")
_NAMES = ("name", "function_name", "tool_name", "toolName", "function")
_ARGUMENTS = ("arguments", "input", "args", "action", "parameters", "server_tool_call")
_RESULTS = ("content", "output.value", "response", "result", "output", "value", "server_tool_call_response")


def kind_of(part: Any) -> str:
    return first(part, str, "type") or ""


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", name).lower()


def as_text(value: Any) -> str:
    """Text as it is, and any other value as JSON."""
    return content_text(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value in (None, "") else [value]


def decoded(value: Any, *, python: bool = False) -> Any:
    """Data sets and traces keep a list or an object as JSON text, and some frameworks as Python prints it."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        for parse in (json.loads, ast.literal_eval) if python else (json.loads,):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return json.loads(json.dumps(parse(value.strip())))
    return value


def read_call(call: Any) -> Call:
    """OpenAI nests the name and arguments under `function`. Inspect has only the name there."""
    call = first(call, dict, "tool_call") or call
    own = first(call, dict, "function") or decoded(first(call, str | dict, "value")) or call
    signature = first(call, str, "thoughtSignature", "thought_signature")
    extra = {"google": {"thought_signature": signature}} if signature else first(call, dict, "extra_content")
    return Call(
        id=as_text(first(call, str | int, *_CALL_IDS) or ""),
        name=first(own, str, *_NAMES) or "",
        arguments=read_arguments(first(own, object, *_ARGUMENTS) if isinstance(own, dict) else own),
        echo={"extra_content": extra} if extra and isinstance(read_arguments(extra), dict) else {},
    )


def parts_of(content: Any) -> list[Any]:
    """Text stays text. Any other part has a `type`, which is its own unless it is one of `KINDS`."""
    return [part for given in as_list(content) for part in _renamed(given)]


def _renamed(part: Any) -> list[Any]:
    if not isinstance(part, dict):
        return [part]
    part = {key: value for key, value in (first(part, dict, "message_content") or part).items() if value is not None}
    name = first(part, str, "part_kind", "type") or ("text" if "text" in part else "")
    if not name:
        # Gemini and Bedrock name a part by its key.
        name = next((key for key, value in part.items() if isinstance(value, dict)), next(iter(part), "text"))
        part = part | (first(part, dict, name) or {})
    kind = snake_case(name)
    if _CALL.search(kind):
        return [part | {"type": "tool_use"}]
    if _RESULT.search(kind) or (kind == "retry_prompt" and "tool_name" in part):
        return [as_result(part | {"is_error": True} if kind == "retry_prompt" else part)]
    if kind in _THOUGHTS or part.get("thought") is True:
        text = first(part, object, "thinking", "reasoning", "text", "reasoningText.text", "value", "content")
        return [part | {"type": "thinking", "thinking": text}]
    if kind in _TEXTS and not isinstance(part.get("text"), str):
        said = parts_of(first(part, object, "content", "value", "text.value"))
        return [{"type": "text", "text": own} if isinstance(own, str) else own for own in said]
    return [] if kind == "cache_point" else [part | {"type": name}]


def as_result(fields: dict[str, Any]) -> dict[str, Any]:
    """From a part or a message that holds what a tool returned."""
    content = first(fields, object, *_RESULTS)
    # Gemini takes only an object, so a plain value is sent under one of these keys.
    if content is fields.get("response") and isinstance(content, dict) and content.keys() in ({"result"}, {"output"}):
        (content,) = content.values()
    status = first(fields, str, "status", "outcome", "output.type") or ""
    failed = fields.get("is_error") is True or status.startswith(("error", "failed"))
    names = {"id": first(fields, str | int, *_CALL_IDS), "name": first(fields, str, *_NAMES)}
    return {"type": "tool_result", **names, "content": content, "is_error": failed}
