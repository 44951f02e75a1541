"""Runs recorded steps again, and tells whether they came out as recorded. Every kind of world is rebuilt by this."""

import ast
import json
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from replay.actions.formats import action_of, with_outcome
from replay.errors import TaskFault
from replay.protocols import Action, Outcome, Result
from replay.records import Call, Ending, Step

BROKEN_OFF = ("deadline", "memory", "crash")
"""The endings after which a world is of no more use, and its episode has failed."""
_TELLS_OF_ERROR = re.compile("error|exception|fail", re.IGNORECASE)


class Diverged(TaskFault):
    def __init__(self, step_id: int, how: str, ending: Ending | None = None) -> None:
        super().__init__(f"step {step_id} no longer reproduces: it {how}")
        self.step_id, self.how, self.ending = step_id, how, ending

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Diverged, (self.step_id, self.how, self.ending)


async def replay_steps(
    execute: Callable[[Action], Awaitable[Outcome]], steps: Sequence[Step], *, exact: bool = False, first: int = 0
) -> list[int]:
    """Returns the steps whose output differed harmlessly. Raises `Diverged` at one that differs in more.
    The world has already run the steps before `first`."""
    drift = []
    for step_id, step in enumerate(steps[first:], first):
        outcome = await execute(action_of(step))
        if outcome.ending in BROKEN_OFF and not (step.failed and outcome.output == step.output):
            raise Diverged(step_id, f"now ends the episode ({outcome.ending})", outcome.ending)
        if how := divergence(step, outcome, exact=exact):
            raise Diverged(step_id, how)
        if not same_output(step, outcome):
            drift.append(step_id)
    return drift


def as_step(action: Action, outcome: Outcome) -> Step:
    """What a world keeps of a step that it ran, so that its replacement can run it again."""
    calls = list(action.calls) if action.calls or action.answer or outcome.followup else None
    return with_outcome(Step(reply=action.answer, code=action.code, output="", calls=calls), outcome)


def divergence(step: Step, outcome: Outcome, *, exact: bool) -> str | None:
    """How the step differs from its record in a way that makes it another episode, if it does."""
    if step.calls is None:
        if outcome.failed == step.failed:
            return None
        return "now fails where it succeeded" if outcome.failed else "now succeeds where it failed"
    if step.followup and not step.calls and not outcome.followup:
        return "now ends the episode, where the user went on"
    for call, result in zip(step.calls, outcome.results, strict=False) if exact else ():
        if not _same_result(call, result) and not _same_error(call, result):
            return f"now gets another result from {call.name}"
    return None


def same_output(step: Step, outcome: Outcome) -> bool:
    if step.calls is None:
        return step.output.rstrip() == outcome.output.rstrip()
    return all(map(_same_result, step.calls, outcome.results))


def _same_result(call: Call, result: Result) -> bool:
    """Another harness may have written the same value in another way. A log may also lack a result."""
    return call.result is None or call.result == result.text or _value(call.result) == _value(result.text)


def _same_error(call: Call, result: Result) -> bool:
    """Each harness has its own words around an exception's message. One of a single word, such as a KeyError's,
    may just as well stand in the result of a call that succeeded."""
    recorded, message = call.result or "", result.text.rpartition(": ")[2]
    telling = len(message.split()) > 1 or bool(_TELLS_OF_ERROR.search(recorded))
    return result.failed and (call.failed or (telling and message in recorded))


def _value(text: str) -> object:
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text.strip())
    return text.strip()
