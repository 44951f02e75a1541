"""Messages and their parts, under the names that each API and framework has for them."""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Literal

from replay.actions.tool_calls import read_arguments
from replay.endpoints.dialects import content_text
from replay.importers.transcript import first
from replay.records import Call

RESULT_ROLES = ("tool", "function", "ipython", "tool_response", "tool_result", "function_response")
CALL_ROLES = ("function_call", "tool_call")
ROLES: dict[str, Literal["system", "user", "assistant"]] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "environment", "observation", *RESULT_ROLES), "user"),
    **dict.fromkeys(("assistant", "gpt", "ai", "model", "agent", "bot", "gemini", *CALL_ROLES), "assistant"),
}
_MESSAGES = (
    *("messages", "chat_history", "task_history", "history", "conversation", "conversations", "trajectory"),
    *("chat", "dialog", "dialogue", "turns", "steps", "messages.messages", "trajectory.messages"),
    *("traj", "request.messages", "items", "contents", "request.contents", "events", "values.messages"),
)
_SPEAKER_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "contents", "value", "text", "parts", "message", "system_prompt")
_CLASS_NAME = re.compile(r"(?<=.)message(chunk)?$")
_EVENT = re.compile(r"(Text|MultiModal|Stop|Handoff|ToolCallSummary)Message")
_EVENT_PARTS = {"ToolCallRequestEvent": "tool_use", "ToolCallExecutionEvent": "tool_result", "ThoughtEvent": "thinking"}
KINDS = {"text", "thinking", "tool_use", "tool_result"}
_CALL = re.compile(r"(tool_use|tool_call|^function_call)$")
_RESULT = re.compile(r"(tool_result|tool_return|tool_call_response|function_response)$")
_MEDIA = re.compile("inline_?data|image|audio|video|document", re.IGNORECASE)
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
    """Text stays text. Any other part has a `type`: one of `KINDS`, with Anthropic's fields, or else its own."""
    return [part for given in as_list(content) for part in _renamed(given)]


def text_of(content: Any) -> str:
    return content_text(parts_of(content))


def _renamed(part: Any) -> list[Any]:
    if not isinstance(part, dict):
        return [part]
    part = {key: value for key, value in (first(part, dict, "message_content") or part).items() if value is not None}
    name = first(part, str, "part_kind", "type") or ("text" if "text" in part else "")
    if not name:
        # Gemini and Bedrock name a part by its key.
        name = next((key for key, value in part.items() if isinstance(value, dict)), next(iter(part), "text"))
        part = part | (first(part, dict, name) or {}) | ({} if _MEDIA.search(name) else {"json_text": as_text(part)})
    kind = snake_case(name)
    if _CALL.search(kind):
        return [part | {"type": "tool_use"}]
    if _RESULT.search(kind) or (kind == "retry_prompt" and "tool_name" in part):
        return [as_result(part | {"is_error": True} if kind == "retry_prompt" else part)]
    if kind in _THOUGHTS or part.get("thought") is True:
        text = first(part, object, "thinking", "reasoning", "text", "reasoningText.text", "value", "content")
        signature = first(part, str, "reasoningText.signature")
        return [({"signature": signature} if signature else part) | {"type": "thinking", "thinking": text}]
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


def unwrapped(message: Any) -> dict[str, Any]:
    """LangChain, OpenInference and Google's ADK keep a message within another object."""
    if not isinstance(message, dict):
        return {}
    if "source" in message and (_EVENT.fullmatch(kind := kind_of(message)) or kind in _EVENT_PARTS):
        return message | _from_autogen(message, _EVENT_PARTS.get(kind))
    for key in ("kwargs", "data", "message", "content"):
        inner = message.get(key)
        if isinstance(inner, dict) and inner.keys() & ({"parts"} if key == "content" else {"role", "content"}):
            return {name: value for name, value in message.items() if name != key} | inner
    return message


def _from_autogen(event: dict[str, Any], kind: str | None) -> dict[str, Any]:
    """Its `source` is who spoke, and its type tells the `kind` of its parts."""
    parts = [own if isinstance(own, dict) else {"text": own} for own in as_list(event.get("content"))]
    role = "user" if event["source"] == "user" or kind == "tool_result" else "assistant"
    content = [{"type": kind} | part for part in parts]
    return {"type": None, "role": role, "name": event["source"], "content": content, "usage": event.get("models_usage")}


def role_of(message: Any) -> str:
    own = unwrapped(message)
    role = first(own, str, *_SPEAKER_KEYS, "type") or ""
    if role == "constructor":
        role = str((first(message, list, "id") or [role])[-1])
    elif not role and "parts" in own:
        role = "assistant" if own.get("kind") == "response" else "user"
    return role if role in ROLES else _CLASS_NAME.sub("", role.strip().lower().replace("-", "_"))


def messages_in(record: Any) -> list[Any] | None:
    found = [record] if isinstance(record, list) else (decoded(first(record, list | str, key)) for key in _MESSAGES)
    lists = (own for own in found if own and isinstance(own, list))
    return next((own for own in lists if any(map(opens_chat, own[:2]))), None)


def opens_chat(entry: Any) -> bool:
    """Whether it is a message, an item or a step. Its role may be unknown, as the name of an agent in a team is."""
    spoken = first(entry, str, *_SPEAKER_KEYS) and entry.keys() & set(_CONTENT_KEYS)
    return role_of(entry) in ROLES or bool(spoken) or is_item(entry) or is_memory_step(entry)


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
    calls = [*(() if isinstance(calls, str) else as_list(calls)), *as_list(own.get("invalid_tool_calls"))]
    return calls or as_list(first(own, list | dict, "additional_kwargs.tool_calls", "additional_kwargs.function_call"))


def has_calls(messages: Sequence[Any]) -> bool:
    kinds = (kind_of(part) for message in messages for part in parts_of(content_of(message)))
    beside = any(is_item(message) or calls_of(message) or role_of(message) in CALL_ROLES for message in messages)
    return beside or any(kind in ("tool_use", "tool_result") for kind in kinds)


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
    return isinstance(entry, dict) and bool(entry.keys() & {"task_images", "model_output_message", "action_output"})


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
