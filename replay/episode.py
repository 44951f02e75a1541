"""The one episode loop. Collection and both branches of a replay run through it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from replay.actions.conversation import exchange
from replay.actions.formats import action_format, action_of, with_outcome
from replay.errors import PROMPT_TOO_LONG, Fault
from replay.files import digest
from replay.protocols import Actor, Reply, Request, Task, World
from replay.records import Ending, Episode, Message, Step, Tool, masked
from replay.settings.schema import ActorSettings


@dataclass(frozen=True)
class Start:
    """Where an episode begins: what the actor sees first, and the earlier steps, which took from its budget."""

    trajectory_id: str
    seed: int
    task: Task
    messages: Sequence[Message]
    prefix: Sequence[Step] = ()


def derive_seed(*parts: str | int) -> int:
    """A seed that depends on nothing but `parts`, in the range that every server accepts."""
    return int(digest([str(part) for part in parts]), 16) % 2**31


async def play(
    world: World,
    actor: Actor,
    settings: ActorSettings,
    start: Start,
    on_step: Callable[[Step, Reply], None] | None = None,
) -> Episode:
    """Let the actor act until the task is completed or its budget is gone, then judge the world."""
    actions, messages, steps = action_format(settings), list(start.messages), list(start.prefix)
    reply: Reply | None = None
    while not (ending := _out_of_budget(steps, settings)):
        turn, left = len(steps), settings.max_tokens - sum(step.tokens for step in steps)
        seed = derive_seed(start.seed, start.trajectory_id, turn)
        request = Request(tuple(messages), seed, min(settings.turn_tokens, left), reply, _tools(start.task, steps))
        reply = await actor.reply(actions.request(request))
        if reply is None and turn == 0:
            raise Fault(PROMPT_TOO_LONG)
        if reply is None:
            ending = "context"
            break
        step = actions.step(request, reply, turn)
        outcome = await world.execute(action_of(step))
        steps.append(masked(with_outcome(step, outcome)))
        if on_step:
            on_step(steps[-1], reply)
        if ending := outcome.ending:
            break
        messages += exchange(steps[-1], settings)
    judged = await world.judge()
    added = steps[len(start.prefix) :]
    return Episode(steps=added, verdict=judged.verdict, ending=ending, flags=list(judged.flags), patch=judged.patch)


def requests_of(start: Start, steps: Sequence[Step], settings: ActorSettings) -> Iterator[Request]:
    """What the actor would be asked at each of `steps`, had it begun at `start`."""
    messages, before = list(start.messages), list(start.prefix)
    for step in steps:
        yield Request(tuple(messages), start.seed, settings.turn_tokens, tools=_tools(start.task, before))
        messages += exchange(step, settings)
        before.append(step)


def _tools(task: Task, before: Sequence[Step]) -> list[Tool]:
    return task.tools_at(sum(bool(step.followup) for step in before))


def _out_of_budget(steps: Sequence[Step], settings: ActorSettings) -> Ending | None:
    cap = settings.turn_steps
    if len(steps) >= settings.max_turns or (0 < cap <= len(steps) and all(step.calls for step in steps[-cap:])):
        return "turns"
    return "tokens" if sum(step.tokens for step in steps) >= settings.max_tokens else None
