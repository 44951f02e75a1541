"""Counts what models are asked, and stops the work when a token budget is used up."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace

from replay.actions.tool_calls import show_call
from replay.errors import Spent
from replay.protocols import Actor, Reply, Request
from replay.records import Message, Usage

CHARS_PER_TOKEN = 3.5


def guess_tokens(messages: Iterable[Message]) -> int:
    texts = ([m.content, *(call.function.name + call.function.arguments for call in m.tool_calls)] for m in messages)
    return round(sum(len(text) for own in texts for text in own) / CHARS_PER_TOKEN)


def said(reply: Reply) -> str:
    """Its text and its calls, without the ids that a server makes up."""
    return reply.text + "".join(map(show_call, reply.calls))


def with_counts(reply: Reply, request: Request) -> Reply:
    """Counts that the server did not give are guessed."""
    written = reply.tokens or round(len(said(reply)) / CHARS_PER_TOKEN)
    return replace(reply, tokens=written, prompt_tokens=reply.prompt_tokens or guess_tokens(request.messages))


def describe_usage(usage: Mapping[str, Usage]) -> str:
    parts = [
        f"{role}: {used.requests:,} requests, {used.prompt_tokens:,} tokens read"
        + (f" ({used.cached_tokens:,} of them cached)" if used.cached_tokens else "")
        + f", {used.tokens:,} written"
        for role, used in usage.items()
    ]
    return "; ".join(parts) or "no requests"


class Meter:
    """The budget covers the tokens that all roles read and write."""

    def __init__(self, budget: int | None = None) -> None:
        self.budget = budget
        self.usage: dict[str, Usage] = {}
        self._unsaved: dict[str, Usage] = {}
        self._live: Counter[str] = Counter()
        self._finished: Counter[str] = Counter()
        self._queue: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._room: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)

    @property
    def total(self) -> int:
        return sum(used.total for used in self.usage.values())

    @property
    def written(self) -> int:
        return sum(used.tokens for used in self.usage.values())

    def charge(self, role: str, prompt_tokens: int, tokens: int, cached_tokens: int = 0) -> None:
        self.add(role, Usage(requests=1, prompt_tokens=prompt_tokens, tokens=tokens, cached_tokens=cached_tokens))

    def add(self, role: str, used: Usage) -> None:
        for usage in (self.usage, self._unsaved):
            usage[role] = usage.get(role, Usage()) + used

    def add_to(self, earlier: Mapping[str, Usage]) -> dict[str, Usage]:
        """`earlier`, plus what was charged since the last call."""
        new, self._unsaved = self._unsaved, {}
        return {role: earlier.get(role, Usage()) + new.get(role, Usage()) for role in {**earlier, **new}}

    def require_tokens(self) -> None:
        if self.budget is not None and self.total >= self.budget:
            raise Spent(
                f"stopped at the token budget: {self.total:,} of {self.budget:,} are used. Finished work is kept, "
                "and the same command continues it with a new budget."
            )

    @asynccontextmanager
    async def admit(self, role: str) -> AsyncIterator[None]:
        """Around an episode or a proposal. Work that the budget cuts short is paid for and lost, so no more runs
        at once than the rest of the budget is likely to finish."""
        if self.budget is not None:
            async with self._queue[role]:
                while self._live[role] and not self._affords(role, self.budget):
                    self._room[role].clear()
                    await self._room[role].wait()
                self.require_tokens()
        self._live[role] += 1
        try:
            yield
        finally:
            self._live[role] -= 1
            self._finished[role] += 1
            self._room[role].set()

    def _affords(self, role: str, budget: int) -> bool:
        used = self.usage.get(role, Usage()).total
        return bool(used and self._finished[role]) and (
            (self._live[role] + 1) * used / self._finished[role] <= budget - self.total
        )


class Metered:
    def __init__(self, actor: Actor, meter: Meter) -> None:
        self._actor, self._meter = actor, meter

    async def reply(self, request: Request) -> Reply | None:
        self._meter.require_tokens()
        reply = await self._actor.reply(request)
        if reply:
            read = reply.prompt_tokens or guess_tokens(request.messages)
            self._meter.charge("actor", read, reply.tokens, reply.cached_tokens)
        return reply
