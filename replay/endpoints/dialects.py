"""How OpenAI-compatible servers differ: in the fields that they refuse, in their errors and in their completions."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any

from replay.actions.thinking import split_thinking
from replay.actions.tool_calls import read_arguments, unread_call
from replay.errors import Fatal
from replay.protocols import Reply
from replay.records import REASONING_FIELDS, Call, Function, Message

_OVERFLOW = re.compile(
    r"maximum (context|model|prompt) length|context[_ ](length|size|window|limit)|prompt (is )?too long"
    r"|too many (input )?tokens|max_new_tokens\W+must be|input token count|input is too long|model token limit"
    r"|maximum allowed (input )?length|reduce the length of the messages|prompt token count|range of input length"
    r"|tokens exceed the configured limit",
    re.IGNORECASE,
)
_THROTTLED = re.compile(r"throttl|too many requests|please wait|wait before", re.IGNORECASE)
# A quota per minute, and llama.cpp's cache when other requests have filled it, are not this conversation's length.
_LOAD = re.compile(r"per min|rate.limit|context size has been exceeded", re.IGNORECASE)
_REFUSAL = re.compile(
    r"unsupported|not support|n't support|unknown|unrecogni[sz]ed|unexpected|extra.(forbidden|inputs|fields)"
    r"|not (permitted|allowed|enabled)|deprecated|cannot both|only (the default|be set to|1 is allowed)",
    re.IGNORECASE,
)
_TOO_MANY = re.compile(r"too large|at most|less than or equal|valid range|range of|maximum|exceed", re.IGNORECASE)
_NO_CREDIT = re.compile(
    r"insufficient.(quota|balance|credit|funds)|credit balance|(out of|enough|available) credits|billing.hard.limit"
    r"|specified API usage limits|spending (limit|cap)|in good standing",
    re.IGNORECASE,
)
_BAD_KEY = re.compile(r"(invalid|incorrect).(x-)?api.key|api.key.(not valid|invalid|expired)", re.IGNORECASE)
_FLAGGED = re.compile(
    r"moderation|flagged|guardrail|content.(filter|policy|management|exists risk)|inappropriate content", re.IGNORECASE
)
LIMIT_FIELDS = ("max_tokens", "max_completion_tokens")
DISPENSABLE = (*LIMIT_FIELDS, "stop", "seed", "top_p", "temperature")
ECHOED = (*REASONING_FIELDS, "reasoning_details", "thinking_blocks", "extra_content")
"""A model that has tools needs its reasoning back, and some providers refuse a request that lacks it."""
_TOOL_NAME = re.compile(r"[\w-]{1,64}", re.ASCII)
_AT_LIMIT = ("length", "max_tokens", "model_length", "model_context_window_exceeded")
_DISCARDED = ("function_call_filter", "malformed_function_call", "unexpected_tool_call", "malformed_tool_use")
"""The model wrote a call, which the server threw away and does not count."""
_OWN_ENDS = (*_AT_LIMIT, *_DISCARDED, "content_filter", "refusal", "tool_calls")
"""How a finish reason begins if the model brought it about. Gemini adds a cause: `content_filter: RECITATION`."""
_INTERRUPTED = re.compile(r"error|abort|cancel|interrupt|insufficient|overload|time.?out|fail")
_ABOUT_ROLES = re.compile(r"\broles?\b|alternate|after (a )?(tool|function)", re.IGNORECASE)
_CACHED = (
    *("usage.prompt_tokens_details.cached_tokens", "usage.input_tokens_details.cached_tokens", "usage.cached_tokens"),
    *("usage.prompt_cache_hit_tokens", "usage.cache_read_input_tokens", "usage.num_cached_tokens", "timings.cache_n"),
)
"""Where OpenAI's two APIs, Kimi, DeepSeek, Anthropic, Mistral and llama.cpp count what they took from their cache."""
GENERATION = "failed_generation"
QUOTED = ("input", "body", "flagged_input", GENERATION)
"""Fields of an error that repeat the request, or what the model wrote."""
_QUOTE_BEGINS = re.compile(rf"""['"]input['"]: [\[{{]|['"]{GENERATION}['"]: ?""")


class Unusable(Exception):
    """A response with status 200 that holds no reply."""


class NoToken(Unusable):
    """The server itself counts no token in an empty reply, so the model never had its turn."""


class HintRefused(Fatal):
    """The server refused a request in which a hint follows a tool's result as a user message."""


def complaint(body: str) -> str:
    return " ".join(complaints(body))


def complaints(body: str) -> list[str]:
    """What an error says. It may repeat the request or the model's reply, whose words must not be taken for its own."""

    def words(value: Any) -> Iterator[str]:
        # A gateway answers with a status of its own, and has the provider's in the body.
        if isinstance(value, dict) and any(value.get(key) in (429, "429") for key in ("code", "status", "status_code")):
            yield "Too many requests."
        if isinstance(value, dict | list):
            said = [v for k, v in value.items() if k not in QUOTED] if isinstance(value, dict) else value
            yield from (text for part in said for text in words(part))
        elif isinstance(value, str):
            yield _QUOTE_BEGINS.split(value)[0]

    try:
        return list(words(json.loads(body)))
    except (ValueError, RecursionError):
        return list(words(body))


def is_refusal(said: str) -> bool:
    """Whether the server does not take something that it was sent."""
    return bool(_REFUSAL.search(said))


def is_throttled(said: str) -> bool:
    return bool(_THROTTLED.search(said))


def is_out_of_credit(status: int, said: str) -> bool:
    return status == 402 or bool(_NO_CREDIT.search(said))


def is_bad_key(status: int, said: str) -> bool:
    return status in (401, 403) or bool(_BAD_KEY.search(said))


def is_flagged(status: int, said: str) -> bool:
    """Whether the provider's moderation refused this one prompt."""
    return status in (200, 400, 403, 422, 451) and bool(_FLAGGED.search(said))


def objects_to_request(status: int, said: str) -> bool:
    """Whether the server objects to the request's form, and not to its load, the account or the prompt's subject."""
    elsewhere = is_throttled(said) or is_out_of_credit(status, said) or is_flagged(status, said)
    return status in (400, 422, 500) and not elsewhere


def passed_on(completion: Any) -> tuple[int, str] | None:
    """The status and text of an error that a gateway sent under status 200, alone or beside a part of a reply."""
    places = [completion, *completion[:1]] if isinstance(completion, list) else [completion]
    with suppress(LookupError, TypeError):
        places.append(completion["choices"][0])
    error = next((place["error"] for place in places if isinstance(place, dict) and place.get("error")), None)
    if error is None:
        return None
    codes = (str(error.get(key)) for key in ("code", "status", "status_code") if isinstance(error, dict))
    return next((int(code) for code in codes if re.fullmatch("[45][0-9][0-9]", code)), 200), json.dumps(error)


def is_overflow(status: int, said: str) -> bool:
    return not (_LOAD.search(said) or is_throttled(said) or is_out_of_credit(status, said)) and (
        status == 413 or (status in (200, 400, 422, 500) and bool(_OVERFLOW.search(said)))
    )


def refused_field(said: str, sent: Collection[str]) -> str | None:
    named = (field for field in DISPENSABLE if field in sent and re.search(rf"\b{field}\b", said))
    return next(named, None) if is_refusal(said) else None


def may_refuse_roles(status: int, said: str) -> bool:
    """llama.cpp reports a template's objection under status 500."""
    refuses = bool(_ABOUT_ROLES.search(said)) if status == 500 else not is_bad_key(status, said)
    return refuses and objects_to_request(status, said)


def wants_shorter_turns(said: str) -> bool:
    return any(field in said for field in LIMIT_FIELDS) and bool(_TOO_MANY.search(said))


def as_template_turn(message: Message) -> dict[str, Any]:
    """Chat templates take arguments as objects. Given JSON text, they would encode it a second time."""
    turn = with_valid_calls(message).model_dump(include={"role", "content", "tool_calls", "tool_call_id"})
    for call in turn.get("tool_calls", ()):
        call["function"]["arguments"] = read_arguments(call["function"]["arguments"])
    return turn


def with_thinking_apart(turn: dict[str, Any], reasoning: str = "") -> dict[str, Any]:
    """Newer templates do not look for <think> in a reply's text, and would put an empty block before it.

    Most read `reasoning_content`. That of gpt-oss reads `thinking`, and refuses it beside both text and calls.
    """
    thinking, said = split_thinking(turn["content"]) if turn["role"] == "assistant" else ("", "")
    if not (thinking or reasoning):
        return turn
    text = thinking.strip().removeprefix("<think>").removesuffix("</think>").strip() or reasoning
    turn = turn | {"content": said.lstrip("\n"), "reasoning_content": text}
    return turn if turn["content"] and turn.get("tool_calls") else turn | {"thinking": text}


def with_valid_calls(message: Message) -> Message:
    """For a server that refuses a history in which the model wrote a malformed call."""
    calls = []
    for call in message.tool_calls:
        name, arguments = call.function.name, call.function.arguments
        function = Function(
            name=name if _TOOL_NAME.fullmatch(name) else "malformed_name",
            arguments=json.dumps({"malformed": arguments}) if isinstance(read_arguments(arguments), str) else arguments,
        )
        calls.append(call.model_copy(update={"function": function}))
    return message.model_copy(update={"tool_calls": calls})


def content_text(content: Any) -> str:
    """A message's content is text, null, or a list of parts, of which some may be thinking."""
    if isinstance(content, dict) and content.get("type") == "thinking":
        return f"<think>{content_text(content.get('thinking'))}</think>\n\n"
    if isinstance(content, dict):
        return content_text(content.get("text"))
    if isinstance(content, list):
        return "".join(map(content_text, content))
    return content.encode(errors="backslashreplace").decode() if isinstance(content, str) else ""


def reply_text(message: dict[str, Any]) -> str:
    """Reasoning that came in a field of its own goes back in front, as thinking."""
    reasoning = content_text(message.get("reasoning_content") or message.get("reasoning"))
    return f"<think>{reasoning}</think>\n\n" * bool(reasoning) + content_text(message.get("content"))


def read_call(call: Any) -> Call:
    """From an entry of `tool_calls`. Gemini puts a signature beside it, and wants that back."""
    function = call.get("function") or call
    return Call(
        id=content_text(call.get("id")),
        name=content_text(function.get("name")),
        arguments=read_arguments(function.get("arguments")),
        echo={key: call[key] for key in ("extra_content",) if call.get(key)},
    )


def read_completion(completion: Any, *, with_tools: bool = False, counts: bool = True) -> Reply:
    """Its token counts are 0 if the server does not give them. One that `counts` means it when it gives 0."""
    try:
        choice, usage = completion["choices"][0], completion.get("usage") or {}
        message, end = choice.get("message") or {}, _end(choice)
        text, read = reply_text(message), int(usage.get("prompt_tokens") or 0)
        # Some servers count hidden thinking only in the total.
        written = max(
            int(usage.get("completion_tokens") or 0), int(usage.get("total_tokens") or 0) - read if read else 0
        )
        thought = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
        # Tokens spent on hidden thinking, a refusal and a tool call are all the model's own doing.
        acted = text or thought or message.get("refusal") or message.get("tool_calls") or end.startswith(_DISCARDED)
        counted_none = counts and not written and usage.get("completion_tokens") is not None
        calls = [read_call(call) for call in message.get("tool_calls") or ()] if with_tools else []
        if with_tools and not calls and (end.startswith(_DISCARDED) or (end == "tool_calls" and not text)):
            calls = [unread_call(None, end)]
        echo = _echo(message, whole=not end.startswith(_AT_LIMIT)) if with_tools else {}
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        raise Unusable("the reply was not a chat completion") from error
    if _INTERRUPTED.search(end) and not end.startswith(_OWN_ENDS):
        raise Unusable(f"the server broke off the reply, with finish_reason {end[:60]!r}")
    if not acted and counted_none:
        raise NoToken("the reply was empty, and the server wrote no token for it")
    # An agent that calls tools may end its turn without a word.
    if not (acted or end.startswith(_OWN_ENDS) or (with_tools and end == "stop")):
        raise Unusable("the reply was empty")
    cached = cached_tokens(completion)
    # Some servers count only the rest of the prompt.
    return Reply(text, written, read if cached <= read else read + cached, calls=calls, echo=echo, cached_tokens=cached)


def _echo(message: dict[str, Any], *, whole: bool) -> dict[str, Any]:
    """DeepSeek wants even an empty text back. Mistral wants its thinking parts, unless they were cut off."""
    echo = {key: message[key] for key in ECHOED if message.get(key)}
    if message.get("reasoning_content") == "":
        echo["reasoning_content"] = ""
    if whole and isinstance(message.get("content"), list) and content_text(message["content"]).startswith("<think>"):
        echo["content"] = message["content"]
    for key, value in echo.items():
        if isinstance(read_arguments({key: value}), str):  # A record cannot hold it, as with half a character.
            echo[key] = content_text(value)
    return echo


def cached_tokens(completion: Any) -> int:
    """How many of the prompt's tokens the server took from its cache, or 0 if it does not say."""
    counts = [0]
    for path in _CACHED:
        with suppress(LookupError, TypeError, ValueError, OverflowError):
            counts.append(int(reduce(getitem, path.split("."), completion)))
    return max(counts)


def reached_limit(completion: Any) -> bool:
    """Of a completion that `read_completion` has read."""
    return _end(completion["choices"][0]).startswith(_AT_LIMIT)


def _end(choice: Any) -> str:
    """OpenRouter reports a call that the model garbled as an error. That must not get an episode quarantined."""
    end, native = (str(choice.get(key) or "").lower() for key in ("finish_reason", "native_finish_reason"))
    return native if native.startswith(_DISCARDED) else end
