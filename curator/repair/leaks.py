"""Whether a hint gives the answer away."""

import re
from collections.abc import Sequence
from contextlib import suppress

from replay.errors import Fault
from replay.protocols import Engine
from replay.records import Trajectory

_NUMBER = re.compile(r"(?<![\w.])(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?!\w)")


def leaks_in(engine: Engine, hint: str, trajectory: Trajectory) -> bool:
    """A broken task has no answer to give away."""
    with suppress(Fault):
        return leaks_answer(hint, trajectory, engine.task(trajectory.task_id).answers)
    return False


def leaks_answer(hint: str, trajectory: Trajectory, answers: Sequence[str]) -> bool:
    """Whether the hint mentions one of the expected `answers` that appears nowhere in the trajectory.

    If the answer is 42, "Answer with 42." is a leak, unless the task or one of the steps already shows 42.
    """
    said = ([step.reply, step.code, step.output, *(m.content for m in step.followup)] for step in trajectory.steps)
    seen = "\n".join([trajectory.instruction, *(text for texts in said for text in texts)])
    return any(_mentions(hint, answer) and not _mentions(seen, answer) for answer in answers)


def _mentions(text: str, answer: str) -> bool:
    answer = answer.strip()
    if _NUMBER.fullmatch(answer.removeprefix("-")):
        return _value(answer.removeprefix("-")) in map(_value, _NUMBER.findall(text))
    # "No" is too common a word to count unless it is given as an answer.
    lead = r"answer\W+(?:\w+\W+){0,3}?" if answer.lower() in ("yes", "no") else ""
    return bool(answer) and re.search(rf"(?<!\w){lead}{re.escape(answer)}(?!\w)", text, re.IGNORECASE) is not None


def _value(number: str) -> float:
    return round(float(number.replace(",", "")), 2)
