"""Passes a program's calls on to a model's server, by the route that the program used."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from pydantic_core import to_json

from replay.endpoints import dialects
from replay.endpoints.addresses import base_of
from replay.endpoints.cuts import CutWatch, Reading, count_of
from replay.endpoints.garbled import own_reply
from replay.endpoints.retries import Connection, Rejected, TransientError
from replay.endpoints.token_budget import guess_tokens, with_counts
from replay.errors import BadInput, Fatal
from replay.importers.bodies import read_response
from replay.programs.gateway import as_json
from replay.programs.routes import ROUTES
from replay.programs.routes.route import Body, is_system
from replay.protocols import Reply, Request, Response, Wire
from replay.records import Message, Tool
from replay.secrets import mask, without_secrets
from replay.settings.engines import AS_NAMED
from replay.settings.keys import USUAL_VARIABLE, is_strange
from replay.settings.loader import merge
from replay.settings.schema import ModelSettings

ANTHROPIC_VARIABLE = "ANTHROPIC_API_KEY"
_SEED_REFUSED = (400, 422)


class Upstream:
    """A failing request is tried again here, while the program waits."""

    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        self._connections: dict[bool, Connection] = {}

    async def close(self) -> None:
        for connection in self._connections.values():
            await connection.close()

    def connection(self, wire: Wire) -> Connection:
        """Anthropic's clients have a key of their own, and a base URL without /v1."""
        anthropic = "anthropic-version" in wire.headers or wire.route == "messages"
        if anthropic not in self._connections:
            settings, base = self._settings, base_of(self._settings.url)
            if settings.api_key_env == USUAL_VARIABLE and _wants_anthropics_key(base, on_its_route=anthropic):
                settings = settings.model_copy(update={"api_key_env": ANTHROPIC_VARIABLE})
            base = f"{base.removesuffix('/v1')}/v1" if anthropic else base
            self._connections[anthropic] = Connection(settings, base, key_header="x-api-key" if anthropic else "")
        return self._connections[anthropic]

    async def send(self, wire: Wire) -> Response:
        """One attempt, for `Connection.persist`."""
        method, _, route = wire.route.rpartition(" ")
        path, connection = f"/{route}?{wire.query}".removesuffix("?"), self.connection(wire)
        content, headers = wire.body or None, wire.headers
        if isinstance(wire.body, dict):  # The client's own encoder takes several milliseconds for a long history.
            content, headers = to_json(wire.body), {"content-type": "application/json", **headers}
        try:
            body = as_json(await connection.send(path, content, method=method or "POST", headers=headers))
        except Rejected as rejected:
            if rejected.status == 404 and wire.route in ROUTES:
                raise Fatal(
                    f"{connection.url} has no model {_model(wire)!r} at /{route}, which the program calls, or the URL "
                    f"lacks its /v1 ({connection.quote(rejected)})"
                ) from rejected
            raise
        if wire.route in ROUTES:
            if error := dialects.passed_on(body):
                raise Rejected(*error, retry_after="")
            _require_reply(wire.route, body)
        connection.answered = True
        return Response(body)

    async def side_call(self, wire: Wire) -> Response:
        """If a model's server fails, the program never hears of it, since it might take that for the actor's fail."""

        async def attempt() -> Response:
            try:
                return await self.send(wire)
            except Rejected as rejected:
                only_asks = not _model(wire) or wire.route.endswith(("count_tokens", "input_tokens"))
                if only_asks and rejected.status in (400, 404, 405, 422):
                    return _as_response(rejected)
                raise

        return await self.connection(wire).persist(attempt)


@dataclass(frozen=True)
class _Read:
    """A request, and the server's count of it."""

    messages: tuple[Message, ...]
    tools: Sequence[Tool]
    reading: Reading

    def is_continued_by(self, request: Request) -> bool:
        """A program may shorten its own history, or hand it to an agent with other tools."""
        return tuple(request.messages[: len(self.messages)]) == self.messages and request.tools == self.tools


class Relay:
    """The actor of a program whose model is on a server. A request keeps its own sampling, and gains the seed."""

    def __init__(self, settings: ModelSettings) -> None:
        self._settings, self._upstream = settings, Upstream(settings)
        self._extra = without_secrets(settings.extra_body) if is_strange(settings.url) else settings.extra_body
        self._seedless = {name for name, route in ROUTES.items() if not route.takes_seed}
        self._cuts: dict[str, CutWatch] = {}
        self.refused: set[str] = set()
        self.greedy = False
        """Whether the program has asked for temperature 0."""

    async def aclose(self) -> None:
        await self._upstream.close()

    async def reply(self, request: Request) -> Reply:
        if (wire := request.wire) is None:
            raise BadInput("this actor only passes on the calls of a program")
        named = {} if self._settings.name == AS_NAMED else {"model": self._settings.name}
        body = merge(wire.body | named, self._extra)
        # TOML has no null with which to take a field out.
        wire = replace(wire, body={key: value for key, value in body.items() if self._extra.get(key) != ""})
        self.greedy |= wire.body.get("temperature") == 0
        reply = await self._upstream.connection(wire).persist(partial(self._ask, request, wire))
        if not reply.response or reply.response.status != 200:
            return reply
        read = _Read(tuple(request.messages), request.tools, Reading.of(request.messages, reply.response.body))
        last = request.previous.cache if request.previous else None
        before = last.reading if isinstance(last, _Read) and last.is_continued_by(request) else None
        if wire.route not in self._cuts:
            self._cuts[wire.route] = CutWatch(self._settings.url, partial(self._count_plain, wire))
        await self._cuts[wire.route].require_whole(read.messages, read.reading, before, partial(self._recount, wire))
        return replace(reply, cache=read)

    async def _count_plain(self, wire: Wire, messages: Sequence[Message]) -> int:
        """With the program's model, and nothing else of its request that is not required."""
        required = {key: wire.body[key] for key in ("model", "max_tokens") if key in wire.body}
        items = [{"role": message.role, "content": message.content} for message in messages]
        return await self._count(replace(wire, body=ROUTES[wire.route].with_items(required, items)))

    async def _recount(self, wire: Wire, filler: str) -> int:
        route = ROUTES[wire.route]
        items = list(route.items(wire.body))
        oldest = next((n for n, item in enumerate(items) if "role" in item and not is_system(item)), None)
        if filler and oldest is not None:
            items[oldest] = items[oldest] | {"content": route.extended(items[oldest].get("content"), filler)}
        return await self._count(replace(wire, body=route.with_items(wire.body, items)))

    async def _count(self, wire: Wire) -> int:
        with suppress(Rejected, TransientError):
            return count_of((await self._upstream.send(wire)).body)
        return 0

    async def _ask(self, request: Request, wire: Wire) -> Reply:
        try:
            response = await self._with_seed(wire, request.seed)
        except Rejected as rejected:
            said = dialects.complaint(rejected.text)
            if dialects.is_overflow(rejected.status, said):  # The program may know how to shorten its history.
                return Reply("", 0, guess_tokens(request.messages), response=_as_response(rejected))
            if own := own_reply(rejected.status, rejected.text, request.max_tokens):
                return replace(own, prompt_tokens=guess_tokens(request.messages), response=_as_response(rejected))
            if wire.hint_follows_result and dialects.may_refuse_roles(rejected.status, said):
                raise dialects.HintRefused(self._upstream.connection(wire).quote(rejected)) from rejected
            raise
        reply = with_counts(read_response(response.body), request)
        return replace(reply, cached_tokens=dialects.cached_tokens(response.body), response=response)

    async def _with_seed(self, wire: Wire, seed: int) -> Response:
        if "seed" in self._extra:
            return await self._upstream.send(wire)
        if wire.route not in self._seedless:
            try:
                return await self._upstream.send(replace(wire, body=wire.body | {"seed": seed}))
            except Rejected as rejected:
                if rejected.status not in _SEED_REFUSED or "seed" not in dialects.complaint(rejected.text):
                    raise
        response = await self._upstream.send(wire)
        self._seedless.add(wire.route)
        self.refused.add("seed")
        return response


def _wants_anthropics_key(url: str, *, on_its_route: bool) -> bool:
    """A program may call two providers, and all its calls go to one server. Neither may get the other's key."""
    host = urlsplit(url).hostname
    is_its_own = host in ("127.0.0.1", "localhost", "::1", urlsplit(os.environ.get("ANTHROPIC_BASE_URL", "")).hostname)
    return host == "api.anthropic.com" or (on_its_route and is_its_own and bool(os.environ.get(ANTHROPIC_VARIABLE)))


def _require_reply(route: str, body: Any) -> None:
    if route == "chat/completions":
        try:
            dialects.read_completion(body, with_tools=True, counts=False)
        except dialects.Unusable as error:
            raise TransientError(str(error)) from error
        return
    parts = body.get("output" if route == "responses" else "content") if isinstance(body, dict) else None
    if not isinstance(parts, list) or not all(isinstance(part, dict) for part in parts):
        raise TransientError(f"the reply was not one of /{route}")
    if body.get("status") not in (None, "completed", "incomplete"):
        raise TransientError(f"the server left the reply {str(body['status'])[:40]}")


def _model(wire: Wire) -> str:
    body: Body = wire.body if isinstance(wire.body, dict) else {}
    return str(body.get("model") or "")


def _as_response(rejected: Rejected) -> Response:
    return Response(as_json(mask(rejected.text).encode()), rejected.status if rejected.status != 200 else 400)
