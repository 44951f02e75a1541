"""Runs recorded steps again, and tells whether they came out as recorded. Every kind of world is rebuilt by this."""

import ast
import json
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from replay.actions.formats import action_of, with_outcome
from replay.errors import TaskFault
from replay.protocols import Action, Outcome, Result
from replay.records import Call, Ending, Step
from replay.worlds.fresh_values import FreshValues

Execute = Callable[[Action], Awaitable[Outcome]]

BROKEN_OFF = ("deadline", "memory", "crash")
"""The endings after which a world is of no more use, and its episode has failed."""
_NOW = {True: "now fails where it succeeded", False: "now succeeds where it failed"}
_TELLS_OF_ERROR = re.compile("error|exception|fail", re.IGNORECASE)
_ERROR = re.compile(r"""\[?\{['"]error['"]: ['"]|Error during execution""")
"""How BFCL's tools report an error, which they seldom raise."""
_CUT_VALUE = re.compile(r"[\w:.+/-]{0,64}\n\[cut: \d+ characters in all]\Z")


class Diverged(TaskFault):
    def __init__(self, step_id: int, how: str, ending: Ending | None = None) -> None:
        super().__init__(f"step {step_id} no longer reproduces: it {how}")
        self.step_id, self.how, self.ending = step_id, how, ending

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Diverged, (self.step_id, self.how, self.ending)


async def replay_steps(
    execute: Execute, steps: Sequence[Step], *, fresh: FreshValues | None = None, first: int = 0, shell: bool = False
) -> list[int]:
    """Returns the steps whose output differed harmlessly. Raises `Diverged` at one that differs in more.

    With `fresh`, calls must give the same results, but for the fresh values that it learns.
    The world has already run the steps before `first`.
    """
    drift = []
    for step_id, step in enumerate(steps[first:], first):
        outcome, renewed = await run_again(execute, step, fresh)
        if outcome.ending in BROKEN_OFF and not (step.failed and outcome.output == step.output):
            raise Diverged(step_id, f"now ends the episode ({outcome.ending})", outcome.ending)
        if how := divergence(step, outcome, exact=fresh is not None, shell=shell):
            raise Diverged(step_id, how)
        if renewed or not same_output(step, outcome):
            drift.append(step_id)
    return drift


async def run_again(execute: Execute, step: Step, fresh: FreshValues | None) -> tuple[Outcome, bool]:
    """The outcome in the record's own ids and times, and whether any of those came out new."""
    if fresh is None or step.calls is None:
        return await execute(action_of(step)), False
    for call in step.calls:  # What the actor wrote before any result held it is not fresh.
        fresh.match(call.arguments, fresh.renew(call.arguments))
    outcome = await execute(_renewed(action_of(step), fresh))
    results, renewed = list(outcome.results), False
    for number, (call, result) in enumerate(zip(step.calls, outcome.results, strict=False)):
        if call.result is not None and _matches(call.result, result.text, fresh) and not _same_result(call, result):
            results[number], renewed = replace(result, text=call.result), True
        elif not _same_result(call, result):
            results[number] = replace(result, text=fresh.restore(result.text))
    return replace(outcome, results=results), renewed


async def run_on(execute: Execute, action: Action, fresh: FreshValues) -> Outcome:
    """A new step. The actor has read the record's ids and times, and the world knows only its own."""
    if not fresh:
        return await execute(action)
    outcome = await execute(_renewed(action, fresh))
    return replace(outcome, results=[replace(one, text=fresh.restore(one.text)) for one in outcome.results])


def _renewed(action: Action, fresh: FreshValues) -> Action:
    calls = [call.model_copy(update={"arguments": fresh.renew(call.arguments)}) for call in action.calls]
    return replace(action, calls=calls, answer=fresh.renew(action.answer))


def _matches(recorded: str, now: str, fresh: FreshValues) -> bool:
    """A long result may have been cut in the middle of a fresh value."""
    whole = [_CUT_VALUE.sub("", text) if text.endswith(" in all]") else text for text in (recorded, now)]
    return not (fresh.match(*whole) and fresh.match(_value(recorded), _value(now)))


def as_step(action: Action, outcome: Outcome) -> Step:
    """What a world keeps of a step that it ran, so that its replacement can run it again."""
    calls = list(action.calls) if action.calls or action.answer or outcome.followup else None
    return with_outcome(Step(reply=action.answer, code=action.code, output="", calls=calls), outcome)


def divergence(step: Step, outcome: Outcome, *, exact: bool, shell: bool = False) -> str | None:
    """How the step differs from its record in a way that makes it another episode, if it does.

    In a `shell`, each call is held to its status, as a block of code is.
    """
    if step.calls is None:
        return None if outcome.failed == step.failed else _NOW[outcome.failed]
    if step.followup and not step.calls and not outcome.followup:
        return "now ends the episode, where the user went on"
    for call, result in zip(step.calls, outcome.results, strict=False):
        if shell and call.result is not None and call.failed != result.failed:
            return _NOW[result.failed]
        if exact and not _same_result(call, result) and not _same_error(call, result):
            return f"now gets another result from {call.name}"
        if not exact and call.result is not None and bool(_ERROR.match(call.result)) != bool(_ERROR.match(result.text)):
            return f"{'now gets an' if _ERROR.match(result.text) else 'no longer gets its'} error from {call.name}"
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
