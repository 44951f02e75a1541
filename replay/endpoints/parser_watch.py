"""Tells when a server's tool parser, and not its model, is the likely cause of many failures."""

from replay.actions.malformed import holds_call
from replay.protocols import Actor, Reply, Request

_SHARE = 0.1
_ADVICE = (
    "Its tool parser is the likely cause, so these failures may say little about the model. Choose the parser for "
    "this model (vLLM: --tool-call-parser and --reasoning-parser), or give --set actor.action_format=text."
)


class ParserWatch:
    """An actor that takes note of the replies which pass through it."""

    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self._parsed = self._refused = self._callless = self._unparsed = 0

    async def reply(self, request: Request) -> Reply | None:
        reply = await self._actor.reply(request)
        # No parser can be blamed for a reply that was cut off.
        if reply and request.tools and not reply.cut_off:
            if any(call.name for call in reply.calls):
                self._parsed += 1
            elif reply.calls:
                self._refused += 1
            else:
                self._callless += 1
                self._unparsed += holds_call(reply.text, request.tools)
        return reply

    @property
    def finding(self) -> str | None:
        """What the server did, if it is suspect.

        A reply with no call ends the turn, so those are the measure: one lost call can spoil a long episode.
        """
        if self._unparsed and self._unparsed >= max(_SHARE * self._callless, min(2, self._callless)):
            replies = self._parsed + self._refused + self._callless
            return f"left a tool call unparsed, as text, in {self._unparsed:,} of {replies:,} replies. {_ADVICE}"
        if self._refused > 1 and not self._parsed:
            return f"parsed none of the model's {self._refused:,} tool calls. {_ADVICE}"
        return None
