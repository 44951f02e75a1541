"""Tells from a server's count of prompt tokens that it dropped part of a conversation, as Ollama does when it is full.

A count may also fall because of a cache, or a template that drops old reasoning. So a low count is only a suspicion,
and a second request settles it.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from replay.actions.conversation import is_result
from replay.actions.thinking import strip_thinking
from replay.errors import Fault
from replay.records import Message

Counter = Callable[[Sequence[Message]], Awaitable[int]]
"""The server's count for some messages, or 0 if it gives none."""
Recount = Callable[[str], Awaitable[int]]
"""Its count for a request that is sent again, with this text added to the oldest message after the system prompt."""
_SMALLEST_CONTEXT = 128
"""A smaller count is believed only if it is near the highest of several."""
_LETTERS_PER_TOKEN = 6
"""Prose has about 4, and code and data have fewer."""
_MARKS_PER_REPLY = 8
_SLACK = 8
_REMEMBERED_TEXTS = 2048
"""Each request repeats the messages of the one before."""
_FILLER = " and so on" * 20
_HELLO = [Message(role="user", content="Hello.")]
_HELLO_AGAIN = [*_HELLO, Message(role="assistant", content="Hello."), *_HELLO]


@dataclass(frozen=True)
class Reading:
    """One request's size, by the server's count and by ours. Ours leaves out reasoning, which templates drop."""

    tokens: int = 0
    cached: int = 0
    """Some servers leave these out of `tokens`."""
    provider: str = ""
    """A router's providers each have their own template."""
    least: int = 0
    """No tokenizer needs fewer tokens."""
    likely: int = 0
    """Few need fewer."""
    length: int = 0

    @classmethod
    def of(cls, messages: Sequence[Message], completion: Any) -> "Reading":
        usage = completion.get("usage") or {}
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        fields = usage | (details if isinstance(details, dict) else {})
        cached = sum(n for name, n in fields.items() if "cache" in name and "miss" not in name and isinstance(n, int))
        heard = [message.content for message in messages if message.role != "assistant"]
        least = min(sum(map(_words, heard)), sum(map(_letters, heard)) // 4) // 2
        said = [strip_thinking(m.content) for m in messages if m.role == "assistant" and not m.tool_calls]
        said += [call.function.arguments for message in messages for call in message.tool_calls]
        likely = max(sum(map(_words, heard + said)), sum(map(_letters, heard + said)) // _LETTERS_PER_TOKEN)
        tokens, provider = count_of(completion), str(completion.get("provider", ""))
        return cls(tokens, cached, provider, least, likely, len(messages))


class CutWatch:
    """For one server."""

    def __init__(self, url: str, count: Counter) -> None:
        self._url, self._count = url, count
        self._lowest, self._peak = 0, Reading()
        self._ceiling = 0
        """The count at which it was last found to cut."""
        self._counts: bool | None = None
        """Whether its count depends on the whole prompt. Some give a fixed number, or only what was not cached."""
        self._counts_earlier: bool | None = None
        """Whether it counts more than the last message."""
        self._testing = asyncio.Lock()

    async def require_whole(self, messages: Sequence[Message], now: Reading, before: object, again: Recount) -> None:
        """`before` is the conversation's last reading, if it has one."""
        if await self._was_cut(messages, now, before, again):
            raise Fault(
                f"{self._url} cut the conversation: it read only {now.tokens:,} tokens of it. "
                "Give the server a longer context, such as OLLAMA_CONTEXT_LENGTH=32768 for Ollama"
            )

    async def _was_cut(self, messages: Sequence[Message], now: Reading, before: object, again: Recount) -> bool:
        if not now.tokens or self._counts is False:
            return False
        peak, self._lowest = self._peak, min(self._lowest or now.tokens, now.tokens)
        if now.tokens > peak.tokens:
            self._peak = now
        last = before if isinstance(before, Reading) and before.provider == now.provider else Reading()
        last = last if last.tokens else Reading()
        grown = now.tokens + now.cached - last.tokens + _droppable(messages, last.length)
        too_few = grown < now.least - last.least - 1
        stuck = now.tokens in (last.tokens, self._ceiling) or _is_usual_context(now.tokens)
        stuck |= now.tokens == peak.tokens and abs(now.likely - peak.likely) > _SLACK
        if too_few and now.tokens < min(_SMALLEST_CONTEXT, last.tokens) and await self._counts_history():
            # Dropping whole messages may leave very little. So may a cache, but not once the opening has changed.
            return await again(_FILLER) == now.tokens
        if not (too_few or stuck or grown < now.likely - last.likely - _SLACK) or not await self._believed(now.tokens):
            return False
        if too_few:
            # A cache changes the count of a request that is sent again. A cut does not.
            repeated = await again("") or now.tokens
            if repeated < now.tokens:
                self._counts = False
            return repeated == now.tokens
        if await again(_FILLER) != now.tokens:
            return False
        self._ceiling = now.tokens
        return True

    async def _believed(self, tokens: int) -> bool:
        if tokens < _SMALLEST_CONTEXT:
            return self._lowest < self._peak.tokens < 2 * tokens and await self._counts_history()
        return await self._counts_text()

    async def _counts_history(self) -> bool:
        if not await self._counts_text():
            return False
        async with self._testing:
            if self._counts_earlier is None:
                self._counts_earlier = 0 < await self._count(_HELLO) < await self._count(_HELLO_AGAIN)
        return self._counts_earlier

    async def _counts_text(self) -> bool:
        async with self._testing:
            if self._counts is None:
                short, long = await self._count(_HELLO), await self._count(longer(_HELLO, _FILLER))
                self._counts = short < long if short and long else None
        return self._lowest < self._peak.tokens if self._counts is None else self._counts


def count_of(completion: Any) -> int:
    """On any of the three routes. It is 0 if the server does not say."""
    usage = completion.get("usage") or {}
    return int(usage.get("prompt_tokens") or usage.get("input_tokens") or 0)


@lru_cache(_REMEMBERED_TEXTS)
def _words(text: str) -> int:
    return len(text.split())


@lru_cache(_REMEMBERED_TEXTS)
def _letters(text: str) -> int:
    return sum(map(str.isalnum, text))


def longer(messages: Sequence[Message], filler: str) -> list[Message]:
    """The oldest message grows. A server that drops old messages does not count that, and nor does a full one."""
    oldest = next((n for n, message in enumerate(messages) if message.role != "system"), 0)
    padded = messages[oldest].model_copy(update={"content": messages[oldest].content + filler})
    return [*messages[:oldest], padded, *messages[oldest + 1 :]]


def _droppable(messages: Sequence[Message], earlier: int) -> int:
    """The most tokens that a template may have dropped from the replies among the first `earlier` messages."""
    asked = [n for n, message in enumerate(messages) if message.role == "user" and not is_result(message)]
    replies = [n for n, message in enumerate(messages[:earlier]) if message.role == "assistant"]
    if asked and asked[-1] >= earlier:
        start = max((n for n in asked if n < earlier), default=0)
        replies = [n for n in replies[:-1] if n > start] + replies[-1:]
    else:
        replies = replies[-1:]
    return sum(_MARKS_PER_REPLY + _reasoning_bytes(messages[n]) for n in replies)


def _reasoning_bytes(reply: Message) -> int:
    """Some templates take the text before a call for reasoning."""
    text = reply.content if reply.tool_calls else reply.content.rpartition("</think>")[0]
    echoes = [echo for echo in (reply.echo, *(call.model_extra for call in reply.tool_calls)) if echo]
    return len(text.encode(errors="replace")) + sum(len(json.dumps(echo)) for echo in echoes)


def _is_usual_context(tokens: int) -> bool:
    return tokens % 1000 == 0 or tokens % 512 == 0 or any(abs(tokens - 2**power) <= 2 for power in range(11, 19))
