"""The earlier turns of a request, as one server wants them. They go back unchanged until it refuses that."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from replay.actions.conversation import as_openai
from replay.actions.thinking import split_thinking
from replay.actions.tool_calls import plain_id, with_ids
from replay.endpoints import dialects
from replay.records import REASONING_FIELDS, Call, Message

_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}
"""Gemini's documented stand-in for the signature of a call that it did not make."""
_NO_REASONING = " "
"""Kimi refuses an empty text."""
_WANTS_SIGNATURE = re.compile(r"missing (a )?.?thought.?signature", re.IGNORECASE)
_WANTS_FIELD = re.compile(r"missing|required|passed back|(send|pass) (it )?back|must (be|include|have)", re.IGNORECASE)
_ABOUT_MESSAGES = re.compile(r"message|assistant|propert|field", re.IGNORECASE)
_ABOUT_IDS = re.compile(r"tool.?(call|use)s?\W*\d*\W*_?ids?\b", re.IGNORECASE)
_ABOUT_FORM = re.compile(r"a-z|length|pattern|too long", re.IGNORECASE)


@dataclass(frozen=True)
class Wording:
    """What a server's refusals have taught."""

    dropped: frozenset[str] = frozenset()
    """Fields of a reply that it does not take back."""
    demanded: frozenset[str] = frozenset()
    """Fields for reasoning that each reply must have."""
    signed: bool = False
    plain_ids: bool = False
    unique_ids: bool = False
    valid_calls: bool = False

    def __call__(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        renamed = self._with_ids(messages) if self.plain_ids or self.unique_ids else messages
        return [self._reply(message) if message.role == "assistant" else as_openai(message) for message in renamed]

    def after_refusal(self, status: int, said: str) -> Iterator["Wording"]:
        """What to try in its place, the likeliest first."""
        named = frozenset(field for field in (*dialects.ECHOED, "content") if re.search(rf"\b{field}\b", said))
        if dialects.is_refusal(said) and _ABOUT_MESSAGES.search(said):
            yield replace(self, dropped=self.dropped | named)
        if _WANTS_FIELD.search(said):
            yield replace(self, demanded=self.demanded | named.intersection(REASONING_FIELDS))
        if _WANTS_SIGNATURE.search(said):
            yield replace(self, signed=True)
        if _ABOUT_IDS.search(said) and _ABOUT_FORM.search(said):
            yield replace(self, plain_ids=True)
        # Servers refuse these in words of their own. Otherwise a model could get its own episode quarantined.
        yield replace(self, valid_calls=True)
        if status < 500:
            yield replace(self, unique_ids=True)

    def _reply(self, message: Message) -> dict[str, Any]:
        if self.valid_calls or not all(call.function.name for call in message.tool_calls):
            message = dialects.with_valid_calls(message)
        reasoning = message.reasoning
        echo = message.echo | {
            field: reasoning or _NO_REASONING for field in sorted(self.demanded) if not message.echo.get(field)
        }
        echo = {field: value for field, value in echo.items() if field not in self.dropped}
        thinking, answer = split_thinking(message.content)
        said_twice = reasoning and reasoning in thinking and any(echo.get(field) for field in REASONING_FIELDS)
        # Some servers refuse a reply with neither text nor calls.
        content = answer.lstrip("\n") if said_twice and (answer.strip() or message.tool_calls) else message.content
        turn = as_openai(message.model_copy(update={"echo": echo, "content": content}))
        calls = turn.get("tool_calls", ())
        if self.signed and calls and not _is_signed(message):
            calls[0]["extra_content"] = _UNSIGNED
        for call in calls if "extra_content" in self.dropped else ():
            call.pop("extra_content", None)
        return turn

    def _with_ids(self, messages: Sequence[Message]) -> Iterator[Message]:
        taken: set[str] = set()
        new: dict[str | None, str] = {}
        for turn, message in enumerate(messages):
            if message.tool_calls:
                calls = [Call(id=call.id, name=call.function.name, arguments={}) for call in message.tool_calls]
                if self.plain_ids:
                    ids = [plain_id(turn, position) for position in range(len(calls))]
                else:
                    ids = [call.id for call in with_ids(calls, turn, taken, unique=True)]
                taken.update(ids)
                new = dict(zip((call.id for call in calls), ids, strict=True))
                renamed = [call.model_copy(update={"id": new[call.id]}) for call in message.tool_calls]
                yield message.model_copy(update={"tool_calls": renamed})
            else:
                yield message.model_copy(update={"tool_call_id": new.get(message.tool_call_id, message.tool_call_id)})


def _is_signed(reply: Message) -> bool:
    """Google keeps a signature beside the first call, OpenRouter in the reply, and LiteLLM in the call's id."""
    first = reply.tool_calls[0]
    return bool(first.model_extra or reply.echo.get("reasoning_details") or "__thought__" in first.id)
