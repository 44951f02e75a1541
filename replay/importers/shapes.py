"""A message under the names that each API and framework gives its role, its content and its calls."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from replay.importers.parts import as_list, decoded, kind_of, parts_of
from replay.importers.transcript import first

RESULT_ROLES = ("tool", "function", "ipython", "tool_response", "tool_result", "function_response")
CALL_ROLES = ("function_call", "tool_call")
ROLES: dict[str, Literal["system", "user", "assistant"]] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "environment", "observation", *RESULT_ROLES), "user"),
    **dict.fromkeys(("assistant", "gpt", "ai", "model", "agent", "bot", "gemini", *CALL_ROLES), "assistant"),
}
_SPEAKER_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "contents", "value", "text", "parts", "message", "system_prompt")
_CLASS_NAME = re.compile(r"(?<=.)message(chunk)?$")


def unwrapped(message: Any) -> dict[str, Any]:
    """LangChain, OpenInference and Google's ADK keep a message within another object."""
    if not isinstance(message, dict):
        return {}
    for key in ("kwargs", "data", "message", "content"):
        inner = message.get(key)
        if isinstance(inner, dict) and inner.keys() & ({"parts"} if key == "content" else {"role", "content"}):
            return {name: value for name, value in message.items() if name != key} | inner
    return message


def role_of(message: Any) -> str:
    own = unwrapped(message)
    role = first(own, str, *_SPEAKER_KEYS, "type") or ""
    if role == "constructor":
        role = str((first(own, list, "id") or [role])[-1])
    elif not role and "parts" in own:
        role = "assistant" if own.get("kind") == "response" else "user"
    return _CLASS_NAME.sub("", role.strip().lower().replace("-", "_"))


def unknown_roles(messages: Iterable[Any]) -> list[str]:
    roles = dict.fromkeys(role[:40].replace(";", ",") for role in map(role_of, messages) if role not in ROLES)
    return [f"a message whose role is {role!r} is kept as the user's" for role in roles]


def is_message(message: Any) -> bool:
    """Also one whose role is not known, such as the name of an agent in a team."""
    spoken = first(message, str, *_SPEAKER_KEYS) and message.keys() & set(_CONTENT_KEYS)
    return role_of(message) in ROLES or bool(spoken)


def is_item(value: Any) -> bool:
    """Of the Responses API. A message is in chats too, so it does not tell the format."""
    kind = kind_of(value)
    return (kind == "reasoning" or kind.endswith(("_call", "_call_output"))) and not value.get("role")


def content_of(message: Any) -> Any:
    return first(unwrapped(message), object, *_CONTENT_KEYS)


def calls_of(message: Any) -> list[Any]:
    """Those beside its content. LangChain keeps the malformed ones apart."""
    own = unwrapped(message)
    calls = decoded(next(filter(None, map(own.get, ("tool_calls", "toolCalls", "function_call"))), None))
    calls = [*(as_list(calls) if calls != "null" else ()), *as_list(own.get("invalid_tool_calls"))]
    return calls or as_list(first(own, list | dict, "additional_kwargs.tool_calls", "additional_kwargs.function_call"))


def has_calls(messages: Iterable[Any]) -> bool:
    return any(
        is_item(message)
        or calls_of(message)
        or role_of(message) in CALL_ROLES
        or any(kind_of(part) in ("tool_use", "tool_result") for part in parts_of(content_of(message)))
        for message in messages
    )


def spread(entry: Any) -> Iterator[Any]:
    """The messages in one entry of a log. That is the entry itself, unless it holds several, or none."""
    own = unwrapped(entry)
    if not role_of(entry) and is_memory_step(entry):
        yield from _memory_step(entry)
    elif own.get("kind") == "request" and isinstance(parts := own.get("parts"), list):
        # pydantic-ai has the system prompt among the parts of a request.
        for part in parts:
            yield {"role": "system" if first(part, str, "part_kind") == "system-prompt" else "user", "content": [part]}
    elif not ("author" in own and not role_of(own)):
        yield entry


def is_memory_step(entry: Any) -> bool:
    """Of smolagents."""
    return isinstance(entry, dict) and bool(entry.keys() & {"task_images", "model_output_message", "model_output"})


def _memory_step(step: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if "task" in step:
        yield {"role": "user", "content": step["task"]}
        return
    reply = first(step, dict, "model_output_message") or {"content": step.get("model_output")}
    calls = calls_of(reply) or calls_of(step)
    yield reply | {"role": "assistant", "tool_calls": calls, "usage": step.get("token_usage")}
    # The calls of a step share one observation.
    if seen := "\n".join(filter(None, (first(step, str, key) for key in ("observations", "error.message")))):
        last = first(calls[-1], str, "id") if calls else None
        yield {"role": "observation", "call_id": last, "content": seen, "is_error": bool(step.get("error"))}
