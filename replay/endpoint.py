"""A model behind an OpenAI-compatible `/chat/completions`."""

import asyncio
import email.utils
import json
import os
import random
import re
import time
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import openai

from replay.errors import BadInput, Fatal, Fault
from replay.protocols import Reply, Request
from replay.settings import ModelSettings

_OVERFLOW = re.compile(
    r"maximum (context|model) length|context[_ ](length|size|window)|prompt is too long|too many (input )?tokens"
    r"|max_new_tokens\W+must be|input token count",
    re.IGNORECASE,
)
_SHORTEST_TURN = 32
_FIRST_CONTACT_SECONDS = 3.0
_LONGEST_PAUSE = 15.0
_LONGEST_RETRY_AFTER = 300.0


class _Passing(Exception):
    """An error that another attempt may not meet."""

    def __init__(self, cause: str, retry_after: float = 0.0, *, unreachable: bool = False) -> None:
        super().__init__(cause)
        self.retry_after, self.unreachable = retry_after, unreachable


def check_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if "@" in url or "?" in url:
        raise BadInput("an endpoint's URL is stored with the run, so it cannot hold a key. Set OPENAI_API_KEY instead.")
    if not valid:
        raise BadInput(f"{url!r} is not an endpoint's URL, such as http://localhost:8000/v1")


class Endpoint:
    def __init__(self, settings: ModelSettings) -> None:
        check_url(settings.url)
        self._settings, self._key = settings, os.environ.get(settings.api_key_env, "").strip()
        self._client = openai.AsyncOpenAI(
            base_url=settings.url.rstrip("/").removesuffix("/chat/completions"),
            api_key=self._key or "none",
            timeout=settings.request_timeout,
            max_retries=0,
        )
        self._reached = self._answered = False

    async def close(self) -> None:
        await self._client.close()

    async def reply(self, request: Request) -> Reply | None:
        """Some servers count `max_tokens` against the context, which is full only if a short turn does not fit."""
        while (reply := await self._persist(request)) is None and request.max_tokens > _SHORTEST_TURN:
            request = replace(request, max_tokens=request.max_tokens // 2)
        return reply

    async def _persist(self, request: Request) -> Reply | None:
        first_error: float | None = None
        pause = 0.25
        while True:
            try:
                return await self._ask(request)
            except _Passing as error:
                first_error = first_error or time.monotonic()
                waited, patience = time.monotonic() - first_error, self._settings.retry_seconds
                if error.unreachable and not self._reached and waited >= min(patience, _FIRST_CONTACT_SECONDS):
                    raise Fatal(f"cannot reach {self._settings.url}: {error}. Is the server running?") from error
                if waited >= patience:
                    raise Fault(f"{self._settings.url} kept failing for {waited:.0f} s: {error}") from error
                backoff = min(pause * random.uniform(0.5, 1.0), patience - waited)
                await asyncio.sleep(max(backoff, min(error.retry_after, _LONGEST_RETRY_AFTER)))
                pause = min(2 * pause, _LONGEST_PAUSE)

    async def _ask(self, request: Request) -> Reply | None:
        try:
            response = await self._client.chat.completions.with_raw_response.create(**self._body(request))
        except openai.APITimeoutError as error:
            self._reached |= "Connect" not in type(error.__cause__).__name__
            raise _Passing("the request timed out", unreachable=not self._reached) from error
        except openai.APIConnectionError as error:
            self._reached |= "Connect" not in type(error.__cause__).__name__
            raise _Passing(str(error.__cause__ or "") or "the connection was dropped", unreachable=True) from error
        except openai.APIStatusError as error:
            self._reached = True
            if error.status_code == 413 or (error.status_code in (400, 422) and _OVERFLOW.search(error.response.text)):
                return None
            raise self._classify(error) from error
        self._reached = True
        reply = _read_completion(response.content)
        self._answered = True
        return reply

    def _body(self, request: Request) -> dict[str, Any]:
        settings = self._settings
        body: dict[str, Any] = {
            "model": settings.name,
            "messages": [{"role": message.role, "content": message.content} for message in request.messages],
            "temperature": settings.temperature,
            "max_tokens": request.max_tokens,
            "seed": request.seed,
            "extra_body": {},
        }
        if settings.top_p < 1:
            body["top_p"] = settings.top_p
        if settings.top_k:
            body["extra_body"]["top_k"] = settings.top_k
        if settings.thinking is not None:
            body["extra_body"]["chat_template_kwargs"] = {"enable_thinking": settings.thinking}
        body["extra_body"] |= settings.extra_body
        return body

    def _classify(self, error: openai.APIStatusError) -> Exception:
        settings, status, text = self._settings, error.status_code, error.response.text
        # Some servers repeat the key that they refuse.
        said = f"HTTP {status}: {' '.join((text.replace(self._key, '***') if self._key else text).split())[:300]}"
        if status in (401, 403):
            return Fatal(f"{settings.url} refused the key in {settings.api_key_env} ({said})")
        if status == 404:
            return Fatal(f"{settings.url} has no model {settings.name!r}, or the URL lacks its /v1 ({said})")
        if status == 402 or "insufficient_quota" in text:
            return Fatal(f"the account at {settings.url} is out of credit ({said})")
        if status in (408, 409, 429) or status >= 500:
            return _Passing(said, _seconds(error.response.headers.get("retry-after", "")))
        # If other requests were answered, the trouble lies in this one alone.
        return (Fault if self._answered else Fatal)(f"{settings.url} rejected the request ({said})")


def _read_completion(content: bytes) -> Reply:
    try:
        completion = json.loads(content)
        choice = completion["choices"][0]
        message = choice["message"]
        text, reasoning = message.get("content") or "", message.get("reasoning_content") or message.get("reasoning")
        if isinstance(text, list):
            text = "".join(part.get("text", "") for part in text)
        text = f"<think>{reasoning}</think>\n\n" + text if reasoning else text
        # Tokens spent on hidden thinking, a refusal and a tool call are all the model's own doing.
        acted = choice.get("finish_reason") in ("length", "content_filter", "tool_calls") or message.get("refusal")
        if not text and not acted:
            raise _Passing("the reply was empty")
        usage = completion.get("usage") or {}
        tokens, read = int(usage.get("completion_tokens") or len(text) // 4), int(usage.get("prompt_tokens") or 0)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise _Passing("the reply was not a chat completion") from error
    return Reply(text.encode(errors="backslashreplace").decode(), tokens, read)


def _seconds(retry_after: str) -> float:
    """Retry-After is a number of seconds or a date."""
    try:
        return float(retry_after)
    except ValueError:
        date = email.utils.parsedate_tz(retry_after)
        return email.utils.mktime_tz(date) - time.time() if date else 0.0
