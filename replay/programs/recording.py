"""A program's calls as its steps keep them, and the comparison of a new call with its record."""

import base64
import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from replay.programs.routes.route import Body
from replay.protocols import Response, Wire
from replay.records import ModelCall, ProgramCalls, Step
from replay.secrets import mask_within
from replay.worlds.fresh_values import Difference, FreshValues


@dataclass(eq=False)
class Exchange:
    """One call in full."""

    route: str
    request: Body
    step_id: int
    """The step that it is, or for a side call the step that was not yet answered when it came."""
    response: Response | None = None
    """None if the program ended first."""
    overlaps: bool = False
    """Whether another call to the actor waited beside it."""

    @classmethod
    def of(cls, wire: Wire, step_id: int, previous: "Exchange | None" = None) -> "Exchange":
        """What it repeats of the `previous` call is shared with that, so memory follows the conversation's length."""
        if isinstance(wire.body, dict):
            body = _whole(_packed(wire.body, previous.request), previous.request) if previous else wire.body
        else:
            boundary = re.search(r"boundary=\"?([^\";]+)", wire.headers.get("content-type", ""))
            content = wire.body.replace(boundary[1].encode(), b"") if boundary else wire.body
            # In decimal digits, since a hash with letters would pass for a fresh id.
            body = {"content": str(int(hashlib.sha256(content).hexdigest(), 16)), "query": wire.query}
        return cls(wire.route, body, step_id)


def store(steps: Sequence[Step], actor: Sequence[Exchange], side: Sequence[Exchange]) -> list[Step]:
    """The steps of a whole episode, each with its calls."""
    beside: list[list[ModelCall]] = [[] for _ in range(len(steps) + 1)]
    for exchange, call in zip(side, _stored(side), strict=True):
        beside[min(exchange.step_id, len(steps))].append(call)
    stored = []
    for step_id, (step, call) in enumerate(zip(steps, _stored(actor), strict=False)):
        after = beside[-1] if step_id == len(steps) - 1 else []
        stored.append(
            step.model_copy(update={"program": ProgramCalls(actor=call, before=beside[step_id], after=after)})
        )
    return stored


def load(steps: Sequence[Step]) -> tuple[list[Exchange], list[Exchange]]:
    """The calls to the actor, and the side calls, of a trajectory's steps."""
    calls = [step.program for step in steps if step.program]
    side = [(call, step_id) for step_id, own in enumerate(calls) for call in own.before]
    side += [(call, len(calls)) for own in calls for call in own.after]
    return list(_loaded((own.actor, step_id) for step_id, own in enumerate(calls))), list(_loaded(side))


def _stored(exchanges: Iterable[Exchange]) -> Iterator[ModelCall]:
    previous: Body = {}
    for exchange in exchanges:
        request, same = _packed(exchange.request, previous)
        body, status = (exchange.response.body, exchange.response.status) if exchange.response else (None, 200)
        response = base64.b64encode(body).decode() if isinstance(body, bytes) else body
        yield ModelCall(
            route=exchange.route,
            request=request,
            same=same,
            response=response,
            status=status,
            overlaps=exchange.overlaps,
        )
        previous = exchange.request


def _loaded(calls: Iterable[tuple[ModelCall, int]]) -> Iterator[Exchange]:
    request: Body = {}
    for call, step_id in calls:
        request = _whole((call.request, call.same), request)
        body = base64.b64decode(call.response) if isinstance(call.response, str) else call.response
        yield Exchange(
            call.route, request, step_id, None if body is None else Response(body, call.status), call.overlaps
        )


def _packed(body: Body, previous: Body) -> tuple[Body, list[str]]:
    """With null for each field, and each entry of a list, that is as in `previous`. Also the fields that have one."""
    packed, same = dict(body), []
    for key, value in body.items():
        before = previous.get(key)
        if isinstance(value, list) and isinstance(before, list) and value != before and None not in value:
            packed[key] = [None if n < len(before) and entry == before[n] else entry for n, entry in enumerate(value)]
            same.append(key)
        elif isinstance(value, list | dict | str) and value == before:
            packed[key] = None
            same.append(key)
    return packed, same


def _whole(packed: tuple[Body, Sequence[str]], previous: Body) -> Body:
    body = dict(packed[0])
    for key in packed[1]:
        entries, before = body[key], previous[key]
        body[key] = before if entries is None else [before[n] if e is None else e for n, e in enumerate(entries)]
    return body


class Matcher:
    """Compares calls with their records, and learns the ids, times and temporary paths that are new."""

    def __init__(self) -> None:
        self.fresh = FreshValues()
        self._last: tuple[Body, Body] = {}, {}

    def copy(self) -> "Matcher":
        """For a trial, from which this one learns nothing."""
        other = Matcher()
        other.fresh = self.fresh.copy()
        return other

    def difference(self, recorded: Exchange, now: Exchange) -> Difference | None:
        """What repeats the last pair that matched is not compared again."""
        if recorded.route != now.route:
            return Difference(f"/{recorded.route}", f"/{now.route}")
        old, new = _unseen(recorded.request, now.request, *self._last)
        if not (difference := self.fresh.match(old, mask_within(new))):
            self._last = recorded.request, now.request
        return difference

    def find(self, recorded: Sequence[Exchange], now: Exchange) -> Exchange | None:
        """The first that is the very same, or else the first that differs only in fresh values."""
        same = [one for one in recorded if one.route == now.route and one.request == now.request]
        return next((one for one in same[:1] or recorded if not self.difference(one, now)), None)


def _unseen(old: Body, new: Body, last_old: Body, last_new: Body) -> tuple[Body, Body]:
    left: tuple[Body, Body] = dict(old), dict(new)
    for key in old.keys() & new.keys() & last_old.keys() & last_new.keys():
        values: list[Any] = [old[key], new[key], last_old[key], last_new[key]]
        if values[:2] == values[2:]:
            del left[0][key], left[1][key]
        elif all(isinstance(value, list) for value in values):
            seen = {n for n, (a, b, c, d) in enumerate(zip(*values, strict=False)) if (a, b) == (c, d)}
            for side, entries in zip(left, values, strict=False):
                side[key] = [entry for n, entry in enumerate(entries) if n not in seen]
    return left
