"""The plainest API calls, given straight to the apps. Writing and parsing them as HTTP is a tenth of a call."""

import datetime
import importlib
import re
from dataclasses import dataclass
from functools import lru_cache, partialmethod
from json import dumps, loads
from typing import Any

from appworld.requester import Requester

_httpx: Any = importlib.import_module("httpx")
_login: Any = importlib.import_module("fastapi_login")
_PLAIN_PATH = re.compile(r"(?!admin)[a-z]+[\w/-]{1,1000}", re.ASCII)
"""A path that no rule for URLs would change. The watch has to see a request to the admin app."""
_PLAIN_HEADER = re.compile(r"[ -~]*")
_LONGEST_QUERY = 10_000
_REDIRECT = 307
_TOKENS = 64


@dataclass(frozen=True)
class _Response:
    """All that the requester reads of one."""

    status_code: int
    text: str

    def json(self) -> Any:
        return loads(self.text)


@dataclass(frozen=True)
class _PlainClient:
    """Whatever is not plain goes to AppWorld's own `client`."""

    client: Any

    def _ask(self, method: str, url: str, headers: dict[str, str], **given: Any) -> Any:
        plain = _PLAIN_PATH.fullmatch(url) and all(map(_PLAIN_HEADER.fullmatch, headers.values()))
        if plain and "data" not in given:
            body = dumps(given["json"]).encode() if "json" in given else b""
            query = str(_httpx.QueryParams(given["params"])) if given.get("params") else ""
            if len(query) <= _LONGEST_QUERY:
                response = self._send(method, url, headers, query, body)
                if response.status_code != _REDIRECT:  # The router redirects before any API has run.
                    return response
        return getattr(self.client, method)(url, headers=headers, **given)

    def _send(self, method: str, url: str, headers: dict[str, str], query: str, body: bytes) -> _Response:
        sent: list[dict[str, Any]] = []

        async def receive() -> dict[str, Any]:
            return {"type": "http.request", "body": body}

        async def send(message: dict[str, Any]) -> None:
            sent.append(message)

        headers = headers | {"content-type": "application/json"}
        scope = {"type": "http", "method": method.upper(), "path": f"/{url}", "query_string": query.encode()}
        listed = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        self.client.portal.call(self.client.app, scope | {"headers": listed}, receive, send)
        start, *parts = sent
        return _Response(start["status"], b"".join(part["body"] for part in parts).decode(errors="replace"))

    get, post, put = partialmethod(_ask, "get"), partialmethod(_ask, "post"), partialmethod(_ask, "put")
    patch, delete = partialmethod(_ask, "patch"), partialmethod(_ask, "delete")


def skip_http() -> None:
    by_name = Requester._request

    def request(requester: Any, /, *arguments: Any, client: Any = None, **data: Any) -> Any:
        return by_name(requester, *arguments, client=client or _PlainClient(requester.client), **data)

    Requester._request = request


def remember_tokens() -> None:
    """Each call checks its token's signature again. A logout is checked before that, and an expiry by the clock."""
    check = _login.LoginManager._get_payload
    checked = lru_cache(_TOKENS)(lambda manager, token, _: check(manager, token))
    _login.LoginManager._get_payload = lambda manager, token: checked(manager, token, datetime.datetime.now())
