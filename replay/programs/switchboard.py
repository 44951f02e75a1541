"""Sorts a program's calls. Those to the actor wait for the episode loop, and side calls are answered here."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from replay.errors import BadInput
from replay.importers.bodies import read_response
from replay.limits import MAX_SIDE_CALLS
from replay.programs.gateway import Incoming, refusal
from replay.programs.launch import Launch, Site
from replay.programs.recording import Exchange, Matcher
from replay.programs.routes import ROUTES
from replay.programs.routes.route import Body
from replay.programs.upstream import Upstream
from replay.protocols import Response, Unjudged
from replay.records import Usage
from replay.secrets import mask_within
from replay.worlds.fresh_values import Difference
from replay.worlds.prefix import Diverged


@dataclass(eq=False)
class Waiting:
    """A call to the actor."""

    call: Incoming
    exchange: Exchange


class Switchboard:
    def __init__(self, site: Site, upstream: Upstream | None, recorded: Sequence[Exchange]) -> None:
        """`recorded` are the side calls that are answered from the record, each once."""
        self._upstream, self._chosen = upstream, site.settings.model
        self._recorded, self._is_live = list(recorded), False
        self._under_way: set[asyncio.Task[None]] = set()
        self.launch, self.matcher = Launch(site, self._sort), Matcher()
        self.waiting: list[Waiting] = []
        self.actor_calls: list[Exchange] = []
        """Those that were answered, in that order."""
        self.side_calls: list[Exchange] = []
        self.side_usage = Usage()
        self.models: list[str] = []
        self._may_cancel: set[Incoming] = set()

    def go_live(self) -> None:
        """A side call that came after the checkpoint's reply depended on the failure, so it is asked anew."""
        self._recorded = [call for call in self._recorded if call.step_id <= len(self.actor_calls)]
        self._is_live = True

    def answer(self, waiting: Waiting, response: Response) -> None:
        self.waiting.remove(waiting)
        waiting.exchange.response, waiting.exchange.overlaps = response, waiting.exchange.overlaps or bool(self.waiting)
        self.actor_calls.append(waiting.exchange)
        waiting.call.give(response)

    @property
    def gave_up(self) -> bool:
        """Whether the program stopped waiting for the actor. A guardrail's answer would be a reason to."""
        return any(call.abandoned and call not in self._may_cancel for call in self.launch.line.open_calls)

    async def close(self) -> None:
        for task in self._under_way:
            task.cancel()
        await asyncio.gather(*self._under_way, return_exceptions=True)
        await self.launch.close()

    def _sort(self, call: Incoming) -> None:
        route = ROUTES.get(call.wire.route)
        if route:
            call.wire = replace(call.wire, body=route.whole(call.wire.body, self._answered(call.wire.route)))
            if key := next(filter(call.wire.body.get, route.stateful_keys), None):
                raise BadInput(f"the program's `{key}` keeps state on the model's server, which no replay can rewind")
        if route and not call.by_side_url and self._is_actor(str(call.wire.body.get("model") or "")):
            # As with every actor, the model never reads a secret of this environment.
            history = {route.history_key: mask_within(call.wire.body.get(route.history_key))}
            call.wire = replace(call.wire, body=call.wire.body | (history if route.items(call.wire.body) else {}))
            before = self.waiting[-1].exchange if self.waiting else next(reversed(self.actor_calls), None)
            self.waiting.append(Waiting(call, Exchange.of(call.wire, len(self.actor_calls), before)))
        else:
            self._side_call(call)

    def _answered(self, route: str) -> Iterator[tuple[Body, Body]]:
        for call in reversed([*self.side_calls, *self.actor_calls]):
            if call.route == route and call.response and call.response.status == 200:
                yield call.request, call.response.body

    def _is_actor(self, model: str) -> bool:
        if model not in self.models:
            self.models.append(model)
        if len(self.models) > 1 and not self._chosen:
            raise BadInput(
                f"the program calls both {self.models[0][:80]!r} and {model[:80]!r}. Say which is the actor, with "
                "--agent-model. The calls to any other are replayed, and get no hint."
            )
        return model == (self._chosen or model)

    def _side_call(self, call: Incoming) -> None:
        if len(self.side_calls) >= MAX_SIDE_CALLS:
            raise Unjudged(f"the program made more than the limit of {MAX_SIDE_CALLS:,} side calls")
        exchange = Exchange.of(call.wire, len(self.actor_calls), next(reversed(self.side_calls), None))
        self.side_calls.append(exchange)
        if recorded := self.matcher.find(self._recorded, exchange):
            self._recorded.remove(recorded)
            if recorded.response:
                self._give(call, exchange, self.renewed(recorded.response))
        elif not self._is_live:
            alike = [one for one in self._recorded if one.request.get("model") == exchange.request.get("model")]
            difference = self.matcher.difference(alike[0], exchange) if alike else None
            raise differs(
                exchange.step_id, f"follows a side call to /{exchange.route} that is not on record", difference
            )
        elif self._upstream:
            self._under_way.add(task := asyncio.create_task(self._pass_on(self._upstream, call, exchange)))
            task.add_done_callback(self._under_way.discard)
        elif not isinstance(call.wire.body, dict) or call.wire.route.endswith("_tokens"):
            self._give(call, exchange, refusal(404, "the actor runs in the gateway's process, which has no such route"))
        else:
            raise BadInput(
                f"the program makes a side call to {str(exchange.request.get('model'))[:80]!r}, and the actor has no "
                "server to pass it on to. Name one with --set agent.side_url=URL"
            )

    async def _pass_on(self, upstream: Upstream, call: Incoming, exchange: Exchange) -> None:
        self.launch.side_calls += 1
        try:
            response = await upstream.side_call(call.wire)
            reply = read_response(response.body if isinstance(response.body, dict) else {})
            self.side_usage += Usage(requests=1, prompt_tokens=reply.prompt_tokens, tokens=reply.tokens)
            self._give(call, exchange, response)
        except Exception as error:  # It belongs to the episode, not to this task.
            self.launch.fail(error)
        finally:
            self.launch.side_calls -= 1
            self.launch.wake()

    def _give(self, call: Incoming, exchange: Exchange, response: Response) -> None:
        self._may_cancel.update(one for one in self.launch.line.open_calls if one is not call and not one.hung_up)
        exchange.response = response
        call.give(response)

    def renewed(self, response: Response) -> Response:
        """With the ids, times and paths that the program has now."""
        return replace(response, body=self.matcher.fresh.renew(response.body))


def differs(step_id: int, how: str, difference: Difference | None = None) -> Diverged:
    shown = f". Recorded: {difference.recorded!r}. Now: {difference.now!r}" if difference else ""
    return Diverged(step_id, how + shown)
