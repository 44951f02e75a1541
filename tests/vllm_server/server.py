"""HTTP, and the hooks with which a test makes a route lie or fail."""

import json
import socket
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl

from pydantic import ValidationError

from .arguments import parse
from .protocol import Body, Pause, Refusal, Reset, Sleep, Wake
from .routes import Routes

Answer = tuple[int, Any]  # A status, and JSON or plain text.


class Server(ThreadingHTTPServer):
    """`hooks[path] = lambda body, answer: ...` replaces a route; `answer()` runs the real one and returns an Answer."""

    daemon_threads = False  # Closing waits for them: torch aborts if one is still computing at exit.
    request_queue_size = 1024

    def __init__(self, argv: Sequence[str], env: Mapping[str, str] | None):
        self.args = parse(argv, env)
        self.routes = Routes(self.args)
        self.requests: list[tuple[str, Any]] = []
        self.hooks: dict[str, Callable[[Any, Callable[[], Answer]], Answer]] = {}
        self.connections: set[socket.socket] = set()
        super().__init__(("127.0.0.1", self.args.port), Handler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}/v1"

    def fake(self, path: str, status: int, reply: Any = None, times: int | None = None) -> None:
        """Gives this answer and does nothing, always or for the next few requests."""
        if reply is None:
            reply = Refusal(HTTPStatus(status).phrase, status, HTTPStatus(status).phrase).body if status >= 400 else ""
        left = iter(range(1, (times or 0) + 1))
        self.hooks[path] = lambda _, answer: (status, reply) if times is None or next(left, 0) else answer()

    def get_request(self):
        connection, address = super().get_request()
        self.connections.add(connection)
        return connection, address

    def close_request(self, request):
        self.connections.discard(request)
        super().close_request(request)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass

    def do_POST(self):
        path, _, query = self.path.partition("?")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))) or None
        with suppress(TypeError, ValueError):
            body = json.loads(body)
        self.server.requests.append((path, body))
        hook = self.server.hooks.get(path, lambda _, answer: answer())
        status, reply = hook(body, lambda: self.answer(path, dict(parse_qsl(query)), body))
        content = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
        self.send_response(status)
        if not isinstance(reply, str):
            self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST

    def answer(self, path: str, query: dict[str, str], body: Any) -> Answer:
        scheme, _, key = self.headers.get("Authorization", "").partition(" ")
        keys = self.server.args.api_key
        if keys and path.startswith("/v1") and not (scheme.lower() == "bearer" and key in keys):
            return 401, {"error": "Unauthorized"}
        if path not in self.server.routes.table:
            return 404, {"detail": "Not Found"}
        method, kind, route = self.server.routes.table[path]
        if self.command != method:
            return 405, {"detail": "Method Not Allowed"}
        try:
            return 200, route(self.read(path, kind, query, body))
        except Refusal as refusal:
            return refusal.status, refusal.body

    def read(self, path: str, kind: type[Body], query: dict[str, str], body: Any) -> Body:
        fields, ignored = (query, body) if kind in (Body, Pause, Reset, Sleep, Wake) else (body, query)
        if ignored:
            raise Refusal(f"vLLM would ignore {ignored}: {path} does not read it from there")
        typed = self.headers.get_content_type() == "application/json"
        if fields is body and not typed and path != "/collective_rpc":
            raise Refusal("Unsupported Media Type: Only 'application/json' is allowed", kind="Bad Request")
        try:
            return kind.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(["query" if fields is query else "body", *map(str, first["loc"][:1])])
            if first["type"] == "extra_forbidden":
                first["msg"] = "either vLLM would ignore this field or the loopback server does not implement it"
            raise Refusal(f"validation error: {place}: {first['msg']}", kind="Bad Request", param=place) from error


@contextmanager
def serve(argv: Sequence[str], env: Mapping[str, str] | None = None) -> Iterator[Server]:
    """Serves what `vllm serve *argv` would under `env`, from threads of this process."""
    with Server(argv, env) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
            server.routes.engine.pause("abort", clear_cache=True)
            for connection in list(server.connections):
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
