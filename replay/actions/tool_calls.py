"""Tool calls as records, as OpenAI's objects, and as text for people and curators."""

import itertools
import json
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import orjson
from pydantic import JsonValue

from replay.files import digest
from replay.limits import MAX_ARGUMENT_DEPTH, depth_of
from replay.records import Call, Function, Step, ToolCall

_COUNTED = re.compile(r"(.+):\d+")


def read_arguments(given: object) -> dict[str, JsonValue] | str:
    """An object, from an object or from JSON text. Anything else stays as it was written."""
    text = given if isinstance(given, str) else "" if given is None else json.dumps(given, default=str)
    try:
        # Unlike json, orjson refuses what a record cannot hold: NaN, and half a character.
        orjson.loads(text.strip() or "{}")
        arguments = json.loads(text.strip() or "{}")
    except (ValueError, RecursionError):
        return text.encode(errors="backslashreplace").decode()
    return arguments if isinstance(arguments, dict) and depth_of(arguments) <= MAX_ARGUMENT_DEPTH else text


def unread_call(written: str | None, cause: str) -> Call:
    """A call that a server could not parse. It has no name, so a world answers it with an error."""
    text = written if written and written.strip() else f"[the server did not pass it on: {cause[:300]}]"
    return Call(name="", arguments=text.encode(errors="backslashreplace").decode())


def with_ids(calls: Iterable[Call], turn: int, earlier: Collection[str] = (), *, unique: bool = False) -> list[Call]:
    """An id that is empty, or repeats within the turn, is replaced. With `unique`, so is one of an `earlier` turn.

    Kimi repeats ids across turns, and stalls on any that is not like its own `functions.refund:0`.
    """
    named: list[Call] = []
    seen = {"", *(earlier if unique else ())}
    for position, call in enumerate(calls):
        new = call.id
        if new in seen and (like := _COUNTED.fullmatch(new or next(filter(_COUNTED.fullmatch, earlier), ""))):
            stem = like[1] if new else f"functions.{call.name or 'malformed_name'}"
            new = next(own for n in itertools.count(len(earlier) + position) if (own := f"{stem}:{n}") not in seen)
        elif new in seen:
            new = plain_id(turn, position)
        named.append(call.model_copy(update={"id": new}))
        seen.add(new)
    return named


def plain_id(turn: int, position: int) -> str:
    """Nine letters and digits, as Mistral demands."""
    return digest([turn, position])[:9]


def as_tool_call(call: Call) -> ToolCall:
    text = call.arguments if isinstance(call.arguments, str) else json.dumps(call.arguments, ensure_ascii=False)
    return ToolCall.model_validate(call.echo | {"id": call.id, "function": Function(name=call.name, arguments=text)})


def show_call(call: Call) -> str:
    """Such as `refund(order=7)`."""
    if isinstance(call.arguments, str):
        return f"{call.name}({call.arguments})"
    return f"{call.name}({', '.join(f'{key}={value!r}' for key, value in call.arguments.items())})"


def tool_step(reply: str, calls: Sequence[Call], **fields: Any) -> Step:
    """`fields` are those of the step's that do not follow from its calls."""
    return Step(reply=reply, **fields_from(calls), **fields)


def fields_from(calls: Sequence[Call]) -> dict[str, Any]:
    """The fields of a step that follow from its calls."""
    return {
        "code": "\n".join(map(show_call, calls)),
        "output": "\n".join(call.result for call in calls if call.result is not None),
        "failed": any(call.failed for call in calls),
        "calls": list(calls),
    }
