"""The server on loopback that programs take for their model's. It hands each call to the episode whose token it has."""

import asyncio
import json
import re
import secrets
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import psutil
from aiohttp import web
from pydantic_core import from_json

from replay.limits import MAX_PROGRAM_REQUEST_BYTES
from replay.programs.routes import ROUTES
from replay.protocols import Response, Wire
from replay.secrets import SHORTEST

_PATH = re.compile(r"(?P<side>/side)?(/v1)*/+(?P<route>.*?)/*")
_NOT_PASSED_ON = re.compile(
    r"host|authorization|(x-)?api-key|cookie|connection|keep-alive|upgrade|expect|te|transfer-encoding|user-agent"
    r"|content-(length|encoding)|accept(-.*)?|proxy-.*|x-stainless-.*"
)
_HALF_A_CHARACTER = re.compile(rb"(\\\\|\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f]..", re.IGNORECASE)
_TOKEN_START = "sk-episode-"
_STREAMING = ("stream", "stream_options")


@dataclass(eq=False)
class Incoming:
    """One call of a program's. If its client gave up and asked again, it is still the same call."""

    wire: Wire
    raw: bytes
    by_side_url: bool
    connection: asyncio.BaseTransport | None
    answer: asyncio.Future[Response] = field(default_factory=asyncio.Future)
    abandoned: bool = False
    """Whether the program had hung up when the answer came."""

    @property
    def hung_up(self) -> bool:
        return self.connection is None or self.connection.is_closing()

    def give(self, response: Response) -> None:
        if not self.answer.done():
            self.abandoned = self.hung_up
            self.answer.set_result(response)


def refusal(status: int, message: str) -> Response:
    """In a shape that the clients of both OpenAI and Anthropic read."""
    return Response({"type": "error", "error": {"type": "invalid_request_error", "message": message}}, status)


@dataclass
class Line:
    """The calls of one episode."""

    on_call: Callable[[Incoming], None]
    on_unreadable: Callable[[str], None]
    token: str = field(default_factory=lambda: _TOKEN_START + secrets.token_hex(16))
    open_calls: list[Incoming] = field(default_factory=list)
    """Those whose answer has not reached the program."""
    was_refused: bool = False
    """Whether the program has called with a key of its own, as a judge's client may."""

    def take(self, call: Incoming, *, is_retry: bool) -> Incoming:
        self.open_calls = [one for one in self.open_calls if one.abandoned or not one.answer.done()]
        for earlier in self.open_calls:
            same = (earlier.wire.route, earlier.raw) == (call.wire.route, call.raw)
            if same and (earlier.hung_up or earlier.abandoned or is_retry):
                earlier.connection, earlier.abandoned = call.connection, False
                return earlier
        self.open_calls.append(call)
        self.on_call(call)
        return call


class Gateway:
    url: str

    def __init__(self) -> None:
        self._lines: dict[str, Line] = {}

    @contextmanager
    def answering(self, line: Line) -> Iterator[None]:
        self._lines[line.token] = line
        try:
            yield
        finally:
            del self._lines[line.token]
            for call in line.open_calls:
                call.give(refusal(400, "the episode is over"))

    async def handle(self, request: web.Request) -> web.Response:
        keys = [request.headers.get(name, "").rpartition(" ")[2] for name in ("authorization", "x-api-key", "api-key")]
        line = next(filter(None, map(self._lines.get, keys)), None)
        if line is None:
            if request.transport and any(len(key) >= SHORTEST and not key.startswith(_TOKEN_START) for key in keys):
                token = await asyncio.to_thread(_token_of, request.transport.get_extra_info("peername")[1])
                if caller := self._lines.get(token):
                    caller.was_refused = True
            return _written(refusal(401, "this key is no running episode's. Use the one in OPENAI_API_KEY"))
        try:
            call, streaming = await _read(request)
        except ConnectionError:
            return _written(refusal(400, "the request was cut off"))
        except ValueError as error:
            line.on_unreadable(str(error))
            return _written(refusal(400, str(error)))
        if line.token not in self._lines:
            return _written(refusal(400, "the episode is over"))
        call = line.take(call, is_retry=request.headers.get("x-stainless-retry-count", "0") != "0")
        response = await asyncio.shield(call.answer)
        if streaming.get("stream") and response.status == 200:
            events = ROUTES[call.wire.route].events(response.body, streaming.get("stream_options") or {})
            return web.Response(text="".join(events), content_type="text/event-stream")
        return _written(response)


def _token_of(port: int) -> str:
    """The token in the environment of the one of our processes that calls from `port`."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if any(link.laddr.port == port for link in process.net_connections("tcp")):
                family = (one.environ().get("OPENAI_API_KEY", "") for one in (process, *process.parents()))
                return next((key for key in family if key.startswith(_TOKEN_START)), "")
    return ""


async def _read(request: web.Request) -> tuple[Incoming, dict[str, Any]]:
    """The call, and the fields that ask for a stream. No server is asked for one, since a step is a whole reply."""
    path = _PATH.fullmatch(request.rel_url.raw_path)
    if not path or {".", ".."} & set(request.path.split("/")):
        raise ValueError(f"{request.path[:80]} is no route of a model's server")
    try:
        raw = await request.read()
    except web.HTTPRequestEntityTooLarge as error:
        raise ValueError(f"its request is over the limit of {MAX_PROGRAM_REQUEST_BYTES >> 20} MiB") from error
    route, body, streaming = path["route"], as_json(raw), {}
    headers = {name.lower(): text for name, text in request.headers.items()}
    headers = {name: text for name, text in headers.items() if not _NOT_PASSED_ON.fullmatch(name)}
    if route in ROUTES and request.method == "POST":
        items = ROUTES[route].items(body) if isinstance(body, dict) else None
        if items is None or not all(isinstance(item, dict) for item in items):
            raise ValueError(f"its request to /{route} is not a JSON object with a list of messages")
        streaming = {key: body.pop(key) for key in _STREAMING if key in body}
        headers.pop("content-type", None)
    elif request.method != "POST":
        body = b"" if request.method == "GET" else body
        route = f"{request.method} {route}"
    wire = Wire(route, body, headers, request.rel_url.raw_query_string)
    return Incoming(wire, raw, bool(path["side"]), request.transport), streaming


def as_json(raw: bytes) -> Any:
    """A JSON object, or else the bytes as they are. JavaScript writes half a character where it cuts a string."""
    for text in (lambda: raw, lambda: _HALF_A_CHARACTER.sub(lambda found: found[1] or rb"\ufffd", raw)):
        with suppress(ValueError):
            value = from_json(text(), allow_inf_nan=False)  # type: ignore[no-untyped-call]
            return value if isinstance(value, dict) else raw
    return raw


def _written(response: Response) -> web.Response:
    if isinstance(response.body, dict):
        return web.Response(text=json.dumps(response.body), status=response.status, content_type="application/json")
    starts = {b"data:": "text/event-stream", b"event:": "text/event-stream", b"[": "application/json"}
    kind = next((kind for start, kind in starts.items() if response.body.startswith(start)), None)
    return web.Response(body=response.body, status=response.status, content_type=kind)


@asynccontextmanager
async def open_gateway() -> AsyncIterator[Gateway]:
    gateway, application = Gateway(), web.Application(client_max_size=MAX_PROGRAM_REQUEST_BYTES)
    for method in ("GET", "POST", "PUT", "PATCH", "DELETE"):
        application.router.add_route(method, "/{path:.*}", gateway.handle)
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
        gateway.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        yield gateway
    finally:
        await runner.cleanup()
