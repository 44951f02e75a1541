"""Proven repairs as conversations with no hint in them, and those as rows for TRL."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from curator.repair.proven import Sieve
from replay.actions.conversation import exchange
from replay.branching.replayer import branch_start
from replay.endpoints.dialects import as_template_turn, with_thinking_apart
from replay.episode import Start, requests_of
from replay.protocols import Task
from replay.records import Message, Step, Trajectory
from replay.settings.schema import ActorSettings
from replay.worlds.fresh_values import blurred

Kind = Literal["sft", "preferences"]
Origin = Literal["repairs", "passes", "both"]
QUOTED = "quote their hint, which the prompt lacks"
REFUSED = "have a step at which the server gave an error, and no reply"
_SHORTEST_QUOTE = 20


@dataclass(frozen=True)
class Continuation:
    """Steps that passed from a checkpoint, and for a repair some that failed from there."""

    trajectory: Trajectory
    step_id: int
    steps: Sequence[Step]
    failed: Sequence[Step] = ()

    def start(self, find_task: Callable[[str], Task], actor: ActorSettings) -> Start:
        return branch_start(self.trajectory, find_task, actor, (self.step_id, 0, None))


def continuations(sieve: Sieve, origin: Origin = "repairs") -> Iterator[Continuation]:
    """One for each HINT branch that passed. Branches of one checkpoint that said the same come once."""
    seen: set[tuple[str, int, int]] = set()
    for proven in sieve.proven() if origin != "passes" else ():
        trajectory, step_id, hint = proven.trajectory, proven.repair.step_id, proven.repair.repair_hint
        for branch in proven.passing:
            said = _said(branch.steps)
            if (key := (trajectory.id, step_id, hash(said))) in seen:
                continue
            seen.add(key)
            if len(hint) >= _SHORTEST_QUOTE and any(
                hint in step.reply and hint not in step.code for step in branch.steps
            ):
                sieve.left_out[QUOTED] += 1
                continue
            if any(step.error for step in branch.steps):
                sieve.left_out[REFUSED] += 1
                continue
            bases = sorted(proven.failing, key=lambda base: base.seed != branch.seed)
            failed = next((base.steps for base in bases if _said(base.steps) != said), [])
            yield Continuation(trajectory, step_id, branch.steps, failed)
    for trajectory in sieve.passes() if origin != "repairs" else ():
        if any(step.error for step in trajectory.steps):
            sieve.left_out[REFUSED] += 1
        else:
            yield Continuation(trajectory, 0, trajectory.steps)


def _said(steps: Sequence[Step]) -> tuple[tuple[str, str], ...]:
    return tuple((step.reply, step.code) for step in steps)


def trl_rows(
    own: Continuation, start: Start, actor: ActorSettings, kind: Kind, *, per_step: bool = False
) -> Iterator[dict[str, Any]]:
    """With `per_step`, a row's answer is one reply: for SFT each in turn, and for a pair the first that differs.

    A row also ends where a program changes its history or its tools, as at a handoff.
    """
    requests = list(requests_of(start, own.steps, actor))
    about = {"format": 1, "task_id": own.trajectory.task_id, "trajectory_id": own.trajectory.id}

    def begins(steps: Sequence[Step]) -> list[int]:
        anew = [n for n, step in enumerate(steps) if start.task.is_program and (step.saw or step.tools is not None)]
        return list(range(len(steps))) if per_step else sorted({0, *anew})

    def part(steps: Sequence[Step], first: int) -> Sequence[Step]:
        return steps[first : next((n for n in begins(steps) if n > first), None)]

    def row(first: int, **answers: Sequence[Step]) -> dict[str, Any]:
        tools = requests[first + len(part(own.steps, first)) - 1].tools
        said = {key: _answer(part(steps, first), actor) for key, steps in answers.items()}
        prompt = {"prompt": [*map(_turn, requests[first].messages)]}
        return prompt | said | ({"tools": list(tools)} if tools else {}) | about | {"step_id": own.step_id + first}

    if kind == "sft":
        yield from (row(first, completion=own.steps) for first in begins(own.steps))
        return
    sides = enumerate(zip(_said(own.steps), _said(own.failed), strict=False))
    if (parting := next((first for first, (ours, theirs) in sides if ours != theirs), None)) is not None:
        firsts = [max(n for n in begins(steps) if n <= parting) for steps in (own.steps, own.failed)]
        # Of a program that holds several conversations at once, the two replies may belong to different ones.
        if firsts[0] == firsts[1] and _is_same_request(own.steps[firsts[0]], own.failed[firsts[0]]):
            yield row(firsts[0], chosen=own.steps, rejected=own.failed)


def _is_same_request(one: Step, other: Step) -> bool:
    """Apart from fresh values, and from the ids that a server gave the calls."""
    said = [blurred([message.content for message in step.saw or ()]) for step in (one, other)]
    return said[0] == said[1]


def _answer(steps: Sequence[Step], actor: ActorSettings) -> list[dict[str, Any]]:
    """It ends with the actor's last reply. Thinking stays, for the chat template to keep or drop."""
    whole = actor.model_copy(update={"keep_thinking": True})
    messages = [message for step in steps for message in exchange(step, whole)]
    while messages and messages[-1].role != "assistant":
        messages.pop()
    return [*map(_turn, messages)]


def _turn(message: Message) -> dict[str, Any]:
    return with_thinking_apart(as_template_turn(message), message.reasoning)
