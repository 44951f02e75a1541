"""lm_calls.jsonl: a line per request to the model, each of which repeats the history."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, get_args

from replay.actions.code import extract_code
from replay.actions.thinking import strip_thinking
from replay.endpoints.dialects import complaint, is_overflow
from replay.errors import BadInput
from replay.importers.accounting import unplaced
from replay.importers.bodies import system_apart
from replay.importers.conversations import Conversation
from replay.importers.messages import CALLS_TOOLS, find_instruction, read_message, read_reply, unread_in
from replay.importers.metadata import describe
from replay.importers.shapes import has_calls
from replay.importers.transcript import FAILED_CALL, Transcript, Turn, count, first
from replay.records import Message
from replay.settings.schema import CodeRule

_OPEN_CONVERSATIONS = 8


def matches(call: Any) -> bool:
    return first(call, list, "input.messages") is not None


def read(calls: Iterable[Any], executed: Sequence[Turn] = ()) -> Transcript:
    """A failed call is left out, and a repeated one replaces the earlier. So are calls beside the episode, such as
    a planner's, and other attempts at it. `executed` is what AppWorld ran, if that is on record."""
    conversations: list[Conversation] = []
    for number, call in enumerate(calls, start=1):
        choices, sent = first(call, list, "output.choices"), first(call, list, "input.messages")
        message = first(choices[0], dict, "message") if choices else None
        recent = conversations[: -_OPEN_CONVERSATIONS - 1 : -1]
        if not sent:
            continue
        if message is None or call["output"].get("error"):
            # A full context ends an episode, and is no fault.
            full = is_overflow(400, complaint(json.dumps(first(call, object, "output.error"))))
            for conversation in recent:
                conversation.transcript.interruption = None if full else FAILED_CALL
            continue
        request = [read_message(message) for message in (*system_apart(call["input"], sent), *sent)]
        written, read = (count(call, f"output.usage.{key}_tokens") for key in ("completion", "prompt"))
        turn = Turn(read_reply(message), tokens=written, prompt_tokens=read)
        own = next((c for c in recent if c.take(request, turn)), None)
        if own is None:
            conversations.append(own := Conversation(_begin(call["input"], request, turn), request, number))
        new = len(sent) if len(own.transcript.turns) == 1 or turn.saw else len(own.transcript.turns[-2].added or ())
        kept = [*request[-new:], Message(role="assistant", content=turn.reply)]
        own.transcript.doubt(*unplaced([*sent[-new:], message], kept, unread_in(sent[-new:])))
        if has_calls([message]):
            own.transcript.obstacle = CALLS_TOOLS
    if not conversations:
        raise BadInput("holds no call that was answered")
    episode = _episode([conversation.transcript for conversation in conversations], executed)
    episode.left_out = [
        f"holds another conversation, of {len(c.transcript.turns)} turns from call {c.first_call}, and is read as one "
        "episode. If that is one too, give it a file of its own."
        for c in conversations
        if c.transcript is not episode and len(c.transcript.turns) > 1
    ]
    return episode


def _begin(request: dict[str, Any], prompt: list[Message], turn: Turn) -> Transcript:
    transcript = describe(Transcript("lm_calls", [turn], prompt, instruction=find_instruction(prompt)), {}, request)
    # A request without a temperature got the protocol's default.
    transcript.sampling = {"temperature": 1.0} | transcript.sampling
    return transcript


def _episode(transcripts: Sequence[Transcript], executed: Sequence[Turn]) -> Transcript:
    """The one whose code ran. Or else the last attempt at each prompt, and of those the longest."""
    if len(transcripts) == 1:
        return transcripts[0]
    ran = {code for turn in executed if (code := bare(turn.code or ""))}
    if ran and _agreement(best := max(reversed(transcripts), key=lambda t: _agreement(t, ran)), ran):
        return best
    attempts = {tuple(m.content for m in t.prompt): t for t in sorted(transcripts, key=_likelihood)}
    last = {id(transcript) for transcript in attempts.values()}
    return max((t for t in reversed(transcripts) if id(t) in last), key=lambda t: (_likelihood(t), len(t.turns)))


def bare(code: str) -> str:
    return "".join(code.split())


def readings(reply: str) -> set[str]:
    """Its code under each rule."""
    return {bare(extract_code(reply, rule)) for rule in get_args(CodeRule)}


def _agreement(transcript: Transcript, ran: set[str]) -> float:
    """What it shares with the code that ran, as a part of all that either holds."""
    shared = [readings(turn.reply) & ran for turn in transcript.turns]
    return len(set[str]().union(*shared)) / (len(ran) + shared.count(set()))


def _likelihood(transcript: Transcript) -> tuple[bool, bool]:
    """Of being the episode."""
    replies = (strip_thinking(turn.reply) for turn in transcript.turns)
    return len(transcript.turns) > 1, any("apis." in reply or extract_code(reply, "first_python") for reply in replies)
