"""Requests to a model's server: which errors are retried, which cost one piece of work, and which stop a run."""

import email.utils
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import openai
import tenacity

from replay.endpoints import dialects
from replay.endpoints.addresses import check_url
from replay.errors import BadInput, Fatal, Fault
from replay.secrets import mask
from replay.settings.keys import Key
from replay.settings.schema import ModelSettings

_FIRST_CONTACT_SECONDS = 3.0
_BACKOFF = tenacity.wait_exponential(0.125, max=7.5) + tenacity.wait_random_exponential(0.125, max=7.5)
_LONGEST_RETRY_AFTER = 300.0
_EMPTY_TRIES = 3
"""A prompt that gets an empty reply is paid for, and tends to get it again."""
T = TypeVar("T")


class TransientError(Exception):
    """An error that another attempt may not meet."""

    def __init__(self, cause: str, retry_after: float = 0.0, *, unreachable: bool = False) -> None:
        super().__init__(cause)
        self.retry_after, self.unreachable = retry_after, unreachable


@dataclass
class Rejected(Exception):
    """The server answered with an error. One that came under status 200 has its own code as `status`, if any."""

    status: int
    text: str
    retry_after: str


class Connection:
    def __init__(self, settings: ModelSettings, base_url: str, key_header: str = "") -> None:
        """Routes are appended to `base_url`. The key goes as a bearer token, and also in any `key_header`."""
        self.url = settings.url or settings.vllm
        check_url(self.url)
        self._settings, self._key = settings, Key(settings.api_key_env, self.url)
        self._client = openai.AsyncOpenAI(
            base_url=base_url, api_key=self._key.value or "none", timeout=settings.request_timeout, max_retries=0
        )
        self._headers = {key_header: self._key.value or "none"} if key_header else {}
        self._reached = False
        self.answered = False
        """For the caller to set, once a model has replied."""

    async def close(self) -> None:
        self._key.release()
        await self._client.close()

    async def send(
        self,
        route: str,
        body: dict[str, Any] | bytes | None = None,
        *,
        method: str = "",
        headers: Mapping[str, str] = {},
    ) -> bytes:
        """By default a POST, or without `body` a GET. Raises `TransientError` or `Rejected`."""
        call = getattr(self._client, method.lower() or ("get" if body is None else "post"))
        sent = {} if body is None else {"content" if isinstance(body, bytes) else "body": body}
        try:
            content: bytes = await call(route, cast_to=bytes, options={"headers": {**headers, **self._headers}}, **sent)
        except openai.APITimeoutError as error:
            self._reached |= "Connect" not in type(error.__cause__).__name__
            raise TransientError("the request timed out", unreachable=not self._reached) from error
        except openai.APIConnectionError as error:
            self._reached |= "Connect" not in type(error.__cause__).__name__
            cause = str(error.__cause__ or "") or "the connection was dropped"
            raise TransientError(cause, unreachable=True) from error
        except openai.APIStatusError as error:
            self._reached, response = True, error.response
            raise Rejected(error.status_code, response.text, response.headers.get("retry-after", "")) from error
        self._reached = True
        self._key.taken()
        return content

    async def persist(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Raises `Fault` or `Fatal` in the end. What `attempt` leaves `Rejected` is judged by its status."""
        first_error, limit = cache(time.monotonic), self._settings.retry_seconds

        def pause(state: Any) -> float:
            error, waited = state.outcome.exception(), max(0, time.monotonic() - first_error())
            if error.unreachable and not self._reached and waited >= min(limit, _FIRST_CONTACT_SECONDS):
                raise Fatal(f"cannot reach {self.url}: {error}. Is the server running?") from error
            if waited >= limit or (
                isinstance(error.__cause__, dialects.NoToken) and state.attempt_number >= _EMPTY_TRIES
            ):
                raise Fault(f"{self.url} kept failing for {waited:.0f} s: {error}") from error
            return float(max(min(_BACKOFF(state), limit - waited), min(error.retry_after, _LONGEST_RETRY_AFTER)))

        @tenacity.retry(retry=tenacity.retry_if_exception_type(TransientError), wait=pause)
        async def classified() -> T:
            try:
                return await attempt()
            except Rejected as rejected:
                raise self._classify(rejected) from rejected

        return await classified()

    def quote(self, rejected: Rejected) -> str:
        """Some servers repeat the key that they refuse."""
        text = rejected.text.replace(self._key.value, "***") if self._key.value else rejected.text
        return f"HTTP {rejected.status}: {' '.join(mask(text).split())[:300]}"

    def _classify(self, rejected: Rejected) -> Exception:
        settings, status, said = self._settings, rejected.status, self.quote(rejected)
        meaning = dialects.complaint(rejected.text)
        if dialects.is_out_of_credit(status, meaning):
            return Fatal(f"the account at {self.url} is out of credit ({said})")
        if dialects.is_flagged(status, meaning):
            return Fault(f"the moderation at {self.url} refused this prompt ({said})")
        if dialects.is_bad_key(status, meaning) and self._key.withheld:
            return BadInput(f"{self.url} wants a key, and {settings.api_key_env} was not sent: {self._key.withheld}.")
        if dialects.is_bad_key(status, meaning):
            return Fatal(f"{self.url} refused the key in {settings.api_key_env} ({said})")
        if status == 404:
            return Fatal(f"{self.url} has no model {settings.name!r}, or the URL lacks its /v1 ({said})")
        if status in (200, 408, 409, 429) or status >= 500 or dialects.is_throttled(meaning):
            return TransientError(said, _seconds(rejected.retry_after))
        # If other requests were answered, the trouble lies in this one alone.
        return (Fault if self.answered else Fatal)(f"{self.url} rejected the request ({said})")


def _seconds(retry_after: str) -> float:
    """Retry-After is a number of seconds or a date."""
    try:
        return float(retry_after)
    except ValueError:
        date = email.utils.parsedate_tz(retry_after)
        return email.utils.mktime_tz(date) - time.time() if date else 0.0
