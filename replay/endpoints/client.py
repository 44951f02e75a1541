"""A model behind an OpenAI-compatible `/chat/completions`."""

import asyncio
import json
import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from replay.actions.conversation import ends_in_hint_after_result
from replay.actions.text_calls import OPENING_TAG
from replay.actions.thinking import split_thinking
from replay.endpoints import dialects
from replay.endpoints.addresses import base_of
from replay.endpoints.cuts import CutWatch, Reading, longer
from replay.endpoints.garbled import own_reply
from replay.endpoints.history import Wording
from replay.endpoints.retries import Connection, Rejected, TransientError
from replay.endpoints.token_budget import with_counts
from replay.protocols import Reply, Request
from replay.records import Message
from replay.secrets import mask_within, without_secrets
from replay.settings.keys import is_strange
from replay.settings.loader import merge
from replay.settings.schema import ModelSettings

log = logging.getLogger(__name__)

_SHORTEST_TURN = 32
_SHORT_QUESTION = Request([Message(role="user", content="Reply with the word OK.")], seed=0, max_tokens=512)


class _Adapted(Exception):
    """The server refused something that the next request does without."""


class Endpoint:
    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        self._connection = Connection(settings, base_of(settings.url))
        self._extra = without_secrets(settings.extra_body) if is_strange(settings.url) else settings.extra_body
        self._cuts = CutWatch(settings.url, partial(self._count, _SHORT_QUESTION))
        self._counts_replies = True
        self.refused: set[str] = set()
        """The fields that the server does not take, and that are no longer sent."""
        self.longest_turn: int | None = None
        """Set if the server allows fewer tokens a turn than were asked for."""
        # Gemini checks only the calls since the last user message, so it would refuse BASE and take HINT.
        self._wording = Wording(signed="gemini" in settings.name.lower())
        self._thinks: bool | None = None
        """Whether the model thinks before it answers, once a whole reply has shown that."""
        self._asking = asyncio.Lock()

    async def close(self) -> None:
        await self._connection.close()

    async def reply(self, request: Request) -> Reply | None:
        """Some servers count `max_tokens` against the context, which is full only if a short turn does not fit."""
        while (reply := await self._persist(request)) is None and request.max_tokens > _SHORTEST_TURN:
            request = replace(request, max_tokens=request.max_tokens // 2)
        if reply is None:
            return None
        await self._require_whole(request, reply)
        if reply.cut_off and "</think>" not in reply.text and reply.text.lstrip().startswith("<think>"):
            return replace(reply, calls=(), echo={})  # The server took a draft for a call.
        if await self._is_untagged_thinking(reply):
            return replace(reply, text=f"<think>{reply.text}", calls=(), echo={})
        return reply

    async def _require_whole(self, request: Request, reply: Reply) -> None:
        before = request.previous.cache if request.previous else None
        assert isinstance(reply.cache, Reading)
        await self._cuts.require_whole(
            request.messages, reply.cache, before, lambda filler: self._count(request, longer(request.messages, filler))
        )

    async def _count(self, request: Request, messages: Sequence[Message]) -> int:
        """How many tokens the server reads of `messages`, or 0 if it does not say."""
        fields = self._fields(replace(request, max_tokens=_SHORTEST_TURN))
        with suppress(Rejected, TransientError, LookupError, TypeError, ValueError, OverflowError):
            return int((await self._send(messages, fields))["usage"]["prompt_tokens"])
        return 0

    async def _send(self, messages: Sequence[Message], fields: dict[str, Any]) -> Any:
        body = {"messages": mask_within(self._wording(messages)), "model": self._settings.name, **fields}
        return _parse(await self._connection.send("/chat/completions", body))

    async def _is_untagged_thinking(self, reply: Reply) -> bool:
        """Some templates open <think> in the prompt, so thinking that reaches the limit can come with no tag."""
        if not reply.cut_off or "</think>" in reply.text or not (reply.text or reply.calls):
            return False
        if self._thinks is None and (reply.calls or "```" in reply.text or OPENING_TAG in reply.text):
            async with self._asking:
                if self._thinks is None:
                    await self._persist(_SHORT_QUESTION)
                    self._thinks = self._thinks is not False  # It may have thought up to the limit again.
        return bool(self._thinks)

    async def _persist(self, request: Request) -> Reply | None:
        while True:
            with suppress(_Adapted):
                return await self._connection.persist(partial(self._ask, request))

    async def _ask(self, request: Request) -> Reply | None:
        fields, wording = self._fields(request), self._wording
        try:
            completion = await self._send(request.messages, fields)
        except Rejected as rejected:
            sent = wording(request.messages)
            is_valid = sent == replace(wording, valid_calls=True)(request.messages)
            if own := own_reply(rejected.status, rejected.text, self._limit(request), history_is_valid=is_valid):
                self._connection.answered = True
                return replace(with_counts(own, request), cache=Reading())
            said = dialects.complaint(rejected.text)
            if dialects.is_overflow(rejected.status, said):
                return None
            if dialects.objects_to_request(rejected.status, said):
                self._adapt(said, fields)
                self._reword(self._wording.after_refusal(rejected.status, said), request, sent)
                if ends_in_hint_after_result(request.messages) and dialects.may_refuse_roles(rejected.status, said):
                    raise dialects.HintRefused(self._connection.quote(rejected)) from rejected
            raise
        return self._read(completion, request)

    def _reword(self, wordings: Iterable[Wording], request: Request, sent: list[dict[str, Any]]) -> None:
        """Raises `_Adapted` if one of them would send something else than what was refused."""
        for wording in wordings:
            if wording(request.messages) != sent:
                self._wording = wording
                raise _Adapted

    def _limit(self, request: Request) -> int:
        return min(request.max_tokens, self.longest_turn or request.max_tokens)

    def _read(self, completion: Any, request: Request) -> Reply:
        try:
            reply = dialects.read_completion(completion, with_tools=bool(request.tools), counts=self._counts_replies)
        except dialects.Unusable as error:
            raise TransientError(str(error)) from error
        self._connection.answered = True
        if reply.text.strip() or reply.calls:
            self._counts_replies = reply.tokens > 0
        # A server that finds a call gives that as the reason, also at the limit.
        at_limit = reply.calls and reply.tokens >= self._limit(request)
        cut_off = bool(at_limit or dialects.reached_limit(completion))
        if split_thinking(reply.text)[0].removeprefix("<think>").removesuffix("</think>").strip():
            self._thinks = True
        elif not cut_off and self._thinks is None:
            self._thinks = False
        return replace(with_counts(reply, request), cut_off=cut_off, cache=Reading.of(request.messages, completion))

    def _fields(self, request: Request) -> dict[str, Any]:
        settings = self._settings
        fields: dict[str, Any] = {"temperature": settings.temperature, "seed": request.seed}
        if limit := next((field for field in dialects.LIMIT_FIELDS if field not in self.refused), None):
            fields[limit] = self._limit(request)
        if request.tools:
            fields["tools"] = mask_within(list(request.tools))
        if settings.top_p < 1:
            fields["top_p"] = settings.top_p
        if settings.top_k:
            fields["top_k"] = settings.top_k
        if settings.stop:
            fields["stop"] = list(settings.stop)
        if settings.thinking is not None:
            fields["chat_template_kwargs"] = {"enable_thinking": settings.thinking}
        fields = merge({key: value for key, value in fields.items() if key not in self.refused}, self._extra)
        # TOML has no null with which to take a field out.
        return {key: value for key, value in fields.items() if value != ""}

    def _adapt(self, said: str, fields: dict[str, Any]) -> None:
        """Raises `_Adapted` if the request can do without what was refused. The user's own fields are never dropped."""
        ours = fields.keys() - self._settings.extra_body.keys()
        asked = next((fields[field] for field in dialects.LIMIT_FIELDS if field in ours), 0)
        if field := dialects.refused_field(said, ours):
            if field not in self.refused and field != "max_tokens":
                log.warning("%s does not take `%s`, so it is no longer sent.", self._settings.name, field)
            self.refused.add(field)
            raise _Adapted
        if dialects.wants_shorter_turns(said) and asked > _SHORTEST_TURN:
            self.longest_turn = min(asked // 2, self.longest_turn or asked)
            raise _Adapted


def _parse(content: bytes) -> Any:
    try:
        completion = json.loads(content)
    except (ValueError, RecursionError):
        return None
    if error := dialects.passed_on(completion):
        raise Rejected(*error, retry_after="")
    return completion
