"""Sends the episodes of one checkpoint so that a server's prefix cache can serve all but the first."""

import asyncio

from replay.protocols import Actor, Reply, Request


class OneFirst:
    """An actor whose first request goes alone. A prompt is cached only once it has been read, so requests that
    arrive together would each be read, and paid for, in full."""

    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self._asked = False
        self._answered = asyncio.Event()

    async def reply(self, request: Request) -> Reply | None:
        if self._asked:
            await self._answered.wait()
        self._asked = True
        try:
            return await self._actor.reply(request)
        finally:
            self._answered.set()  # Also after an error, or each in turn would wait out its retries.
