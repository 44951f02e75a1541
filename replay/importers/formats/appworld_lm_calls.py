"""lm_calls.jsonl: a line per request to the model, each of which repeats the history."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, get_args

from replay.actions.code import extract_code
from replay.actions.thinking import strip_thinking
from replay.endpoints.dialects import complaint, is_overflow
from replay.errors import BadInput
from replay.importers.bodies import messages_of, read_request, read_turns, replies_in
from replay.importers.conversations import Conversation
from replay.importers.messages import CALLS_TOOLS, find_instruction
from replay.importers.metadata import describe
from replay.importers.transcript import FAILED_CALL, Transcript, Turn, first
from replay.records import Message
from replay.settings.schema import CodeRule

_OPEN_CONVERSATIONS = 8


def matches(call: Any) -> bool:
    return first(call, list, "input.messages") is not None


def read(calls: Iterable[Any], executed: Sequence[Turn] = ()) -> Transcript:
    """A failed call is left out, and a repeated one replaces the earlier. So are calls beside the episode, such as
    a planner's, and other attempts at it. `executed` is what AppWorld ran, if that is on record."""
    conversations: list[Conversation] = []
    before: list[Any] = []
    request: list[Message] = []
    for number, call in enumerate(calls, start=1):
        sent = messages_of(call["input"]) if matches(call) else []
        recent = conversations[: -_OPEN_CONVERSATIONS - 1 : -1]
        if not sent:
            continue
        if not first(call, list, "output.choices") or call["output"].get("error"):
            # A full context ends an episode, and is no fault.
            full = is_overflow(400, complaint(json.dumps(first(call, object, "output.error"))))
            for conversation in recent:
                conversation.transcript.interruption = None if full else FAILED_CALL
            continue
        # What the last request held too is read once.
        known = len(before) if sent[: len(before)] == before else 0
        asked = read_request({"messages": sent[known:]})
        request, before = [*(request if known else ()), *asked.messages], sent
        turn = (answer := read_turns(replies_in(call["output"]), call["output"].get("usage"))).turns[0]
        if not (own := next((c for c in recent if c.take(request, turn)), None)):
            begun = describe(Transcript("lm_calls", [turn], request), {}, call["input"])
            conversations.append(own := Conversation(begun, request, number))
        own.transcript.doubt(*asked.doubts, *answer.doubts)
    if not conversations:
        raise BadInput("holds no call that was answered")
    episode = _episode([conversation.finish(writes_code=True) for conversation in conversations], executed)
    episode.instruction = find_instruction(episode.prompt)
    episode.obstacle = CALLS_TOOLS if any(turn.calls for turn in episode.turns) else None
    # A request without a temperature got the protocol's default.
    episode.sampling = {"temperature": 1.0} | episode.sampling
    episode.left_out = [
        f"holds another conversation, of {len(c.transcript.turns)} turns from call {c.first_call}, and is read as one "
        "episode. If that is one too, give it a file of its own."
        for c in conversations
        if c.transcript is not episode and len(c.transcript.turns) > 1
    ]
    return episode


def _episode(transcripts: Sequence[Transcript], executed: Sequence[Turn]) -> Transcript:
    """The one whose code ran. Or else the last attempt at each prompt, and of those the longest."""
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
