"""Traces by OpenTelemetry's GenAI conventions, OpenInference's or Langfuse's. Each conversation is an episode."""

import itertools
from collections.abc import Iterator
from typing import Any

from replay.errors import BadInput
from replay.files import digest
from replay.importers.bodies import read_request, read_turns
from replay.importers.conversations import Conversation
from replay.importers.dialogue import EARLIER_CALLS, NO_CALL
from replay.importers.metadata import describe
from replay.importers.shapes import as_text
from replay.importers.spans import Span, spans_in
from replay.importers.transcript import FAILED_CALL, Transcript

_OPEN_CONVERSATIONS = 100
_NO_REQUEST = "its trace does not have the whole of each request"
_BESIDE = "it ran beside the main conversation of its trace, as a sub-agent or a planner does"


def read(records: list[Any]) -> Iterator[Transcript]:
    """An exporter writes spans in batches, so a trace may be spread over the records."""
    traces: dict[str, dict[str, Span]] = {}
    for span in sorted((span for record in records for span in spans_in(record)), key=lambda span: span.start):
        traces.setdefault(span.trace, {})[span.id] = span
    known: list[Conversation] = []
    unread = sum(_read_trace(trace, known) for trace in traces.values())
    unread += sum(next(spans_in(record), None) is None for record in records)
    if not known:
        raise BadInput("is a trace in which no model call has its messages. Turn on the capture of their content.")
    if unread:
        known[0].transcript.left_out.append(f"also holds {unread} trace(s) or record(s) with no reply of a model's")
    return (own.finish(writes_code=any("```" in turn.reply for turn in own.transcript.turns)) for own in known)


def _read_trace(trace: dict[str, Span], known: list[Conversation]) -> bool:
    """Whether it called a model, and yet holds no conversation."""
    # Some harnesses record no model call, but all that their agent said.
    spoken = {span for span in trace.values() if span.replies}
    calls = {span for span in spoken if span.kind == "model"} or spoken
    # Where a framework and its client both record a call, the inner span has what the model was sent.
    outer = {above for span in calls for above in _above(span, trace)}
    root = min(trace.values(), key=lambda span: span.parent in trace)
    reach: dict[Conversation, list[int]] = {}
    lost, failed = [], None
    for position, span in enumerate(trace.values()):
        here = [*itertools.islice(reversed(reach), _OPEN_CONVERSATIONS)]
        if span in calls and span not in outer:
            reach.setdefault(_add_call(span, here, known, root), []).append(position)
            failed = None
        elif span.kind == "tool" and not any(_add_result(span, own.transcript) for own in here):
            lost.append(f"its trace has a run of {span.tool[:40]} that answers no call")
        elif span.kind == "model" and span not in outer and not calls.intersection(_above(span, trace)):
            failed = span if span.failed else None
            lost += [] if failed else ["its trace has a model call without its reply"]
    if main := max(reach, key=lambda own: reach[own][-1] - reach[own][0], default=None):
        main.transcript.doubt(*lost)
        if failed:
            main.transcript.interrupt(FAILED_CALL)
            asked = read_request(failed.request(), joined=True)
            if goes_on := main.goes_on_in(asked.messages):
                main.transcript.turns[-1].added = asked.messages[len(main.request) :]
            main.transcript.doubt(*(asked.doubts if goes_on else ["the request of its failed call is not read"]))
        for other in reach.keys() - {main}:
            other.transcript.obstacle, other.transcript.verdict = _BESIDE, None
    return not reach and any(span.kind == "model" for span in trace.values())


def _above(span: Span, trace: dict[str, Span]) -> Iterator[Span]:
    """Up to the nearest tool, since a model that a tool calls is another agent's."""
    seen = {span}
    while (parent := trace.get(span.parent)) and parent not in seen and parent.kind != "tool":
        seen.add(span := parent)
        yield parent


def _add_call(span: Span, here: list[Conversation], known: list[Conversation], root: Span) -> Conversation:
    """`here` are the conversations of its trace. One of an earlier trace goes on when the user speaks again."""
    body, answer = span.request(), read_turns(span.replies, span.usage, joined=span.kind == "model")
    asked, (turn, *more) = read_request(body, joined=True), answer.turns
    sent, doubts = asked.messages, asked.doubts
    earlier = (other for other in known[: -_OPEN_CONVERSATIONS - 1 : -1] if other.goes_on_in(sent))
    if here and all(message.role != "assistant" for message in sent) and (not sent or NO_CALL in doubts):
        own, doubts = here[0], [_NO_REQUEST]
        own.transcript.turns.append(turn)
    elif taker := next((other for other in (*here, *earlier) if other.take(sent, turn)), None):
        own = taker
    else:
        transcript = Transcript("trace", [turn], sent, asked.tools)
        describe(transcript, root.attributes | root.holder, body["sampling"])
        known.append(own := Conversation(transcript, sent))
        doubts += [EARLIER_CALLS] if any(message.tool_calls for message in sent) else []
    own.transcript.turns += more
    doubts += [] if span.kind == "model" else [_NO_REQUEST]
    own.transcript.doubt(*doubts, *answer.doubts)
    if asked.tools and asked.tools != own.transcript.tools:
        own.transcript.doubt("its tools changed on the way, and a branch is offered the first")
    own.transcript.entry = digest([own.transcript.entry, span.given])
    return own


def _add_result(span: Span, transcript: Transcript) -> bool:
    """Whether the tool's span belongs to this conversation."""
    call_id, result, last = span.get("gen_ai.tool.call.id", "tool.id"), span.result, transcript.turns[-1].calls or []
    places = [(t.calls, at) for t in transcript.turns if t.calls for at, c in enumerate(t.calls) if c.id == call_id]
    places = places or [(last, at) for at, call in enumerate(last) if call.name == span.tool]
    # Calls to one tool may run in any order, so their arguments decide.
    places.sort(key=lambda place: -span.likeness(place[0][place[1]].arguments))
    for calls, at in [(calls, at) for calls, at in places if calls[at].result is None and result is not None][:1]:
        calls[at] = calls[at].model_copy(update={"result": as_text(result), "failed": span.failed})
    return bool(places)
