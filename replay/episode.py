"""The one episode loop. Collection and both branches of a replay run through it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

from replay.actions.conversation import exchange
from replay.actions.formats import action_of, as_sent, begin_step, with_outcome
from replay.errors import PROMPT_TOO_LONG, Fault
from replay.files import digest
from replay.protocols import Action, Actor, Cue, Program, Reply, Request, Task, World
from replay.records import Ending, Episode, Message, Step, Tool, Usage
from replay.secrets import masked
from replay.settings.schema import ActorSettings


@dataclass(frozen=True)
class Start:
    """Where an episode begins: what the actor sees first, and the earlier steps, which took from its budget."""

    trajectory_id: str
    seed: int
    task: Task
    messages: Sequence[Message]
    prefix: Sequence[Step] = ()
    cue: Cue = field(default_factory=Cue)
    """For a program, which makes its own messages."""


def derive_seed(*parts: str | int) -> int:
    """A seed that depends on nothing but `parts`, in the range that every server accepts."""
    return int(digest([str(part) for part in parts]), 16) % 2**31


async def play(
    world: World,
    actor: Actor,
    settings: ActorSettings,
    start: Start,
    on_step: Callable[[Step, Reply], None] | None = None,
    on_side_calls: Callable[[Usage], None] | None = None,
) -> Episode:
    """Let the actor act until the task is completed or its budget is gone, then judge the world."""
    messages, steps = list(start.messages), list(start.prefix)
    reply: Reply | None = None
    asked = await cast(Program, world).begin(start.cue) if start.task.is_program else None
    while not (ending := _out_of_budget(steps, settings)):
        turn, left = len(steps), settings.max_tokens - sum(step.tokens for step in steps)
        seed = derive_seed(start.seed, start.trajectory_id, turn)
        request = Request(tuple(messages), seed, min(settings.turn_tokens, left), reply, _tools(start.task, steps))
        if asked:
            messages = messages if asked.messages is None else list(asked.messages)
            request = replace(request, messages=tuple(messages), tools=asked.tools, wire=asked.wire)
        reply = await actor.reply(as_sent(request, settings))
        if reply is None and turn == 0:
            raise Fault(PROMPT_TOO_LONG)
        if reply is None:
            ending = "context"
            break
        step = begin_step(request, reply, turn, settings)
        outcome = await world.execute(Action(step=step, response=reply.response) if asked else action_of(step))
        steps.append(masked(outcome.step or with_outcome(step, outcome)))
        if on_step:
            on_step(steps[-1], reply)
        if ending := outcome.ending:
            break
        messages += exchange(steps[-1], settings)
        asked = outcome.asked
    judged = await world.judge()
    if on_side_calls and judged.side_usage.requests:
        on_side_calls(judged.side_usage)
    return Episode(
        steps=list(steps[len(start.prefix) :] if judged.steps is None else judged.steps),
        verdict=judged.verdict,
        ending=ending,
        flags=list(judged.flags),
        patch=judged.patch,
        hint_lost=judged.hint_lost,
    )


def requests_of(start: Start, steps: Sequence[Step], settings: ActorSettings) -> Iterator[Request]:
    """What the actor would be asked at each of `steps`, had it begun at `start`."""
    messages, before = list(start.messages), list(start.prefix)
    for step in steps:
        messages = list(step.saw) if step.saw and start.task.is_program else messages
        offered = (one.tools for one in reversed([*before, step]) if one.tools is not None)
        tools = next(offered, _tools(start.task, before))
        yield Request(tuple(messages), start.seed, settings.turn_tokens, tools=tools)
        messages += exchange(step, settings)
        before.append(step)


def _tools(task: Task, before: Sequence[Step]) -> list[Tool]:
    return task.tools_at(sum(bool(step.followup) for step in before))


def _out_of_budget(steps: Sequence[Step], settings: ActorSettings) -> Ending | None:
    cap = settings.turn_steps
    if len(steps) >= settings.max_turns or (0 < cap <= len(steps) and all(step.calls for step in steps[-cap:])):
        return "turns"
    return "tokens" if sum(step.tokens for step in steps) >= settings.max_tokens else None
