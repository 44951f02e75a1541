"""Puts a log of model calls, in which each request repeats the history, together into conversations."""

from dataclasses import dataclass

from replay.actions.thinking import strip_thinking
from replay.importers.transcript import Transcript, Turn
from replay.records import Message

DISCARDED = "its harness discarded a reply, which is no step"


@dataclass(eq=False)
class Conversation:
    transcript: Transcript
    request: list[Message]
    """That of its last turn."""
    first_call: int = 0

    def take(self, request: list[Message], turn: Turn) -> bool:
        """False if the request belongs to another conversation."""
        turns, known = self.transcript.turns, len(self.request)
        extends = request[:known] == self.request
        if extends and all(message.role != "assistant" for message in request[known:]):
            # The harness threw the last reply away and asked again, or the call was recorded twice.
            turn.saw = request if request[known:] else turns[-1].saw
            if turns.pop().said() not in (turn.said(), ("", [])):
                self.transcript.doubt(DISCARDED)
        elif extends:
            turns[-1].added = request[known:]
            if sum(bool(message.tool_calls) for message in request[known:]) > 1:
                self.transcript.doubt("a request holds calls that are in no recorded reply, and are no steps")
        elif (last := self._own_reply_in(request)) is not None:
            turns[-1].added, turn.saw = request[last:], request
        else:
            return False
        turns.append(turn)
        self.request, self.transcript.interruption = request, None
        return True

    def finish(self, *, writes_code: bool) -> Transcript:
        """A call's result is what the next request has. An agent that `writes_code` has no tools, and made no call."""
        transcript = self.transcript
        as_text = writes_code and not transcript.tools and not any(turn.calls for turn in transcript.turns)
        for turn in transcript.turns if not as_text else ():
            results = [message for message in turn.added or () if message.role == "tool"]
            by_id = {message.tool_call_id: message for message in results}
            for at, (call, result) in enumerate(zip(calls := turn.calls or [], results, strict=False)):
                calls[at] = call.model_copy(update={"result": by_id.get(call.id or None, result).content})
            turn.followup = [message for message in turn.added or () if message.role in ("user", "system")]
        return transcript.finish(as_text=as_text)

    def goes_on_in(self, request: list[Message]) -> bool:
        """Whether the request is the last one, then the very reply to it, and then more."""
        known = len(self.request)
        added = request[known : known + 1] if request[:known] == self.request else []
        replies = [(strip_thinking(m.content), [call.function.name for call in m.tool_calls]) for m in added]
        return replies == [self.transcript.turns[-1].said()]

    def _own_reply_in(self, request: list[Message]) -> int | None:
        """Where the last turn stands in a history that the harness has rewritten, or handed to another agent."""
        prompt, turn = self.transcript.prompt, self.transcript.turns[-1]
        last = max((index for index, message in enumerate(request) if message.role == "assistant"), default=0)
        if not last or not prompt:
            return None
        said = strip_thinking(request[last].content).removesuffix("```").strip()
        same_start = request != prompt and request[0].content[:100].strip() == prompt[0].content[:100].strip()
        goes_on = request[: len(prompt)] == prompt and last >= len(prompt)
        same_call = turn.calls and any(c.function.name == turn.calls[0].name for c in request[last].tool_calls)
        same_task = same_call and prompt[-1] in request
        return last if goes_on or same_task or (same_start and said and said in turn.whole_reply) else None
