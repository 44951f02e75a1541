"""What the page's script reads: a short index of all failures, and a compressed chunk for each."""

import base64
import gzip
import re
from collections.abc import Iterator
from typing import Any

import orjson

from curator.evaluation.metrics import effect_of, is_repaired, row_utility
from curator.report.answers import counted, lost_hint
from curator.report.costs import incidents
from curator.report.failures import Failure, parting_step
from curator.report.kinds import Kind
from replay.actions.conversation import shorten
from replay.actions.tool_calls import show_call
from replay.records import Branch, Episode, Row, Step, Verdict

_SHOWN_CHARS, _BRIEF_CHARS = 4000, 300
_OPENING_FENCE, _CLOSING_FENCE = re.compile(r"`{3,20}[\w+-]{0,20}\Z"), re.compile(r"\A`{3,}")
CHECK_LABEL = "The check"
Part = tuple[str, str]
"""A piece of a step: "words", "code", "output", "error" or "user", and its text."""


def index_entry(failure: Failure, kinds: list[int], stuck: int) -> dict[str, Any]:
    """`stuck` is its place among those that no system repaired, from 1, or else 0."""
    rows = [
        {
            "system": row.system,
            "control": row.control is not None,
            "step": row.repair and row.repair.step_id,
            "hint": row.repair and row.repair.repair_hint,
            "u": (u := row_utility(row)) and round(u, 2),  # JavaScript would round a half the other way.
            "effect": effect_of(row),
            "repaired": None if row.status == "quarantined" else is_repaired(row),
            "leak": row.leak,
            "told": row.saw_reason,
        }
        for row in failure.rows
    ]
    names = {"id": failure.id, "task": failure.task_id, "actor": failure.actor, "kinds": kinds}
    trajectory = failure.trajectory()
    reason = brief(trajectory.verdict.reason or "") if trajectory and trajectory.verdict else ""
    return names | {"text": brief(failure.instruction), "reason": reason, "stuck": stuck, "rows": rows}


def kind_counts(kind: Kind) -> str:
    """Such as "12 failures, 9 repaired (75%)"."""
    parts = [counted(len(kind.failures), "failure")]
    if kind.tried:
        among = f" of the {kind.tried} tried" if kind.tried < len(kind.failures) else ""
        parts.append(f"{kind.repaired} repaired ({kind.repaired / kind.tried:.0%}{among})")
    if kind.quarantined:
        parts.append(f"{kind.quarantined} quarantined")
    return ", ".join(parts) + (f"; {len(kind.also)} more with a commoner mistake too" if kind.also else "")


def example_lines(kind: Kind) -> list[tuple[str, str]]:
    """A kind's example, as labels and texts."""
    example = kind.example
    left_out = "(left out)" if example.after else ""
    after = example.after + (f"\n(in {example.passing_task}, another task)" if example.passing_task else "")
    lines = {
        "Task": brief(example.task),
        "Before": example.before or left_out,
        "It got": brief(example.result),
        CHECK_LABEL: brief(example.reason),
        "Hint": example.hint if example.after else "",
        "After": after if example.after else "",
    }
    return [(label, text) for label, text in lines.items() if text]


def brief(text: str) -> str:
    return text if len(text) <= _BRIEF_CHARS else text[:_BRIEF_CHARS] + "…"


def chunk(failure: Failure) -> str:
    """The page unpacks it only when the failure is opened. A step that several episodes have is stored once."""
    steps: dict[tuple[Part, ...], int] = {}
    trajectory = failure.trajectory()

    def episode(played: Episode | None, verdict: Verdict | None) -> dict[str, Any]:
        shown = {"passed": verdict and verdict.passed, "verdict": verdict.describe() if verdict else "quarantined"}
        shown["reason"] = verdict and verdict.reason
        if played is None:
            return shown
        return shown | {
            "first": played.step_id if isinstance(played, Branch) else 0,
            "steps": [steps.setdefault(tuple(step_parts(step)), len(steps)) for step in played.steps],
            "notes": [*incidents(played), *([played.fault] if played.fault else [])],
        }

    def replays(row: Row) -> Iterator[dict[str, Any]]:
        for pair, (hint, base) in zip(row.pairs, failure.branches(row), strict=True):
            sides: dict[str, Any] = {"hint": episode(hint, pair.hint), "base": episode(base, pair.base)}
            sides["seed"] = str(pair.seed)  # JavaScript would round a large number.
            if trajectory and hint and base and pair.hint and pair.base:
                sides["parts"] = parting_step(trajectory.steps, hint, base)
            yield sides

    content = {
        "text": shorten(failure.instruction, _SHOWN_CHARS),
        "original": episode(trajectory, trajectory.verdict) if trajectory else None,
        "rows": [
            {
                "reason": row.reason or lost_hint(row),
                "raw": shorten(row.raw or "", _SHOWN_CHARS),
                "pairs": list(replays(row)),
            }
            for row in failure.rows
        ],
    }
    return base64.b64encode(gzip.compress(orjson.dumps(content | {"steps": list(steps)}), 6, mtime=0)).decode()


def step_parts(step: Step) -> list[Part]:
    """In the order of reading: the actor's words, its code or each call, what came back, and the user's next turn."""
    if step.calls is None:
        before, code, after = step.reply.partition(step.code) if step.code else (step.reply, "", "")
        before = _OPENING_FENCE.sub("", before.strip()) if code else before
        parts = [("words", before), ("code", step.code), ("words", _CLOSING_FENCE.sub("", after.strip()).strip())]
        parts.append(("error" if step.failed else "output", step.output))
    else:
        parts = [("words", step.reply), ("error", step.error or "")]
        for call in step.calls:
            parts += [("code", show_call(call)), ("error" if call.failed else "output", call.result or "")]
    parts += [("user", message.content) for message in step.followup]
    return [(kind, shorten(text, _SHOWN_CHARS)) for kind, text in parts if text.strip()]
