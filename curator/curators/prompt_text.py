"""A curator's input and output as text. Training and inference both go through here."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

from replay.actions.conversation import shorten
from replay.actions.thinking import strip_thinking
from replay.actions.tool_calls import show_call
from replay.files import read_text
from replay.limits import MAX_HINT_CHARS
from replay.records import Message, Proposal, Repair, Step, Trajectory
from replay.settings.prompts import Prompt
from replay.worlds.fresh_values import blurred

Role = Literal["joint", "selector", "decoder"]
Fits = Callable[[Sequence[Message]], bool]

_RULES_CHARS = 8000
_MOST_RULES = 6
_USER_PART = re.compile(r"^--- user ---$", re.MULTILINE)
_FENCED = re.compile(r"```[^\n`{]*\n?(.*?)\s*```", re.DOTALL)
_CODE_SPAN = re.compile(r"(`+).+?\1", re.DOTALL)
_SENTENCE_BREAK = re.compile(r"[.!?]\s+(?=(\w))")


class PromptFormat:
    """How one role is asked, and how it answers. Steps count from 0 outside, and from `first_step` in the text."""

    def __init__(
        self,
        role: Role,
        prompt: str,
        output_chars: int,
        first_step: int = 0,
        fits: Fits | None = None,
        sees_reason: bool = False,
    ):
        self.role, self.prompt, self._sees_reason = role, Prompt(prompt), sees_reason
        self._output_chars, self._first_step, self._fits = output_chars, first_step, fits
        self._has_system_part = bool(_USER_PART.search(read_text(self.prompt.path)))

    def reason(self, trajectory: Trajectory) -> str | None:
        """The check's, if the user lets this curator see it."""
        return trajectory.verdict.reason if self._sees_reason and trajectory.verdict else None

    def task(self, trajectory: Trajectory) -> str:
        reason = self.reason(trajectory)
        return task_text(trajectory) + (f"\n\nWhy the check failed the episode: {reason}" if reason else "")

    def inputs(self, task: str, steps: Sequence[Step], step_id: int | None = None) -> Iterator[list[Message]]:
        """The versions of the input that fit, with ever shorter outputs. Every step is kept in each."""
        chars = self._output_chars
        while chars:
            messages = self._render(task, steps, chars, step_id)
            if self._fits is None or self._fits(messages):
                yield messages
            chars //= 4

    def output(self, step_id: int, hint: str = "") -> str:
        shown = None if self.role == "decoder" else step_id + self._first_step
        return render_output(shown, None if self.role == "selector" else hint)

    def parse(self, raw: str, num_steps: int, step_id: int | None = None) -> Proposal:
        return parse_proposal(raw, num_steps, self._first_step, step_id)

    def _render(self, task: str, steps: Sequence[Step], chars: int, step_id: int | None) -> list[Message]:
        """The task and the steps. A decoder also gets its step."""
        shown = [
            {
                "id": number,
                "reply": strip_thinking(step.reply),
                "code": step.code,
                "output": shorten(step.output, chars),
                "calls": [{"text": show_call(c), "result": shorten(c.result or "", chars)} for c in step.calls or ()],
                "user": "\n".join(message.content for message in step.followup),
            }
            for number, step in enumerate(steps, start=self._first_step)
        ]
        chosen = step_id + self._first_step if self.role == "decoder" and step_id is not None else None
        text = self.prompt.render(task=task, steps=shown, step_id=chosen)
        *system, user = _USER_PART.split(text, maxsplit=1) if self._has_system_part else [text]
        return [
            *(Message(role="system", content=part.strip()) for part in system),
            Message(role="user", content=user.strip()),
        ]


def task_text(trajectory: Trajectory) -> str:
    """The task as a curator reads it. An agent that calls tools was also told its tools, and perhaps some rules."""
    if not trajectory.calls_tools:
        return trajectory.instruction
    rules = "\n".join(message.content for message in trajectory.messages if message.role == "system")
    tools = ", ".join(map(_signature, trajectory.tools))
    parts = {"": trajectory.instruction, "The agent's rules: ": shorten(rules, _RULES_CHARS), "Its tools: ": tools}
    handoffs = _handoffs(trajectory) if trajectory.is_programs else ()
    return "\n\n".join([*(lead + text for lead, text in parts.items() if text), *handoffs])


def _handoffs(trajectory: Trajectory) -> Iterator[str]:
    """The rules and the tools that a program brings in later. A new time in the same rules is nothing new."""
    known = {blurred(message.content) for message in trajectory.messages if message.role == "system"}
    tools = set(map(_signature, trajectory.tools))
    for step in trajectory.steps:
        for message in step.saw or ():
            if message.role == "system" and len(known) < _MOST_RULES and blurred(message.content) not in known:
                known.add(blurred(message.content))
                yield f"Its rules later on: {shorten(message.content, _RULES_CHARS)}"
        if added := [signature for signature in map(_signature, step.tools or ()) if signature not in tools]:
            tools.update(added)
            yield f"Its tools later on: {', '.join(added)}"


def _signature(tool: Any) -> str:
    function = tool.get("function", tool)
    return f"{function.get('name')}({', '.join((function.get('parameters') or {}).get('properties') or ())})"


def render_output(step_id: int | None = None, repair_hint: str | None = None) -> str:
    """The canonical JSON of a joint curator (both fields), a selector (the step) or a decoder (the hint)."""
    fields = {"step_id": step_id, "repair_hint": repair_hint}
    return json.dumps({key: value for key, value in fields.items() if value is not None}, ensure_ascii=False)


def count_sentences(hint: str) -> int:
    """A sentence ends at `.`, `!` or `?` followed by white space and a capital, outside backticks."""
    masked = _CODE_SPAN.sub(lambda span: "`" * len(span[0]), hint)
    return 1 + sum(found[1].isupper() for found in _SENTENCE_BREAK.finditer(masked))


def parse_proposal(raw: str, num_steps: int, first_step: int = 0, step_id: int | None = None) -> Proposal:
    """A joint curator's text, or a decoder's for `step_id`. Only thinking and one fence are stripped."""
    text = strip_thinking(raw)
    if fenced := _FENCED.fullmatch(text):
        text = fenced[1]
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        return Proposal(raw=raw, repair=None, reason="not JSON")
    if step_id is None and isinstance(fields, dict) and fields.get("step_id", 0) is None and not any(fields.values()):
        return Proposal(raw=raw, repair=None, reason="the curator declined", abstained=True)
    if step_id is not None:
        if not isinstance(fields, dict) or set(fields) != {"repair_hint"}:
            return Proposal(raw=raw, repair=None, reason="not an object with exactly repair_hint")
        fields["step_id"] = step_id + first_step
    if reason := _why_invalid(fields, range(first_step, first_step + num_steps)):
        return Proposal(raw=raw, repair=None, reason=reason)
    return Proposal(raw=raw, repair=Repair(step_id=fields["step_id"] - first_step, repair_hint=fields["repair_hint"]))


def _why_invalid(fields: object, legal: range) -> str | None:
    if not isinstance(fields, dict) or set(fields) != {"step_id", "repair_hint"}:
        return "not an object with exactly step_id and repair_hint"
    step_id, hint = fields["step_id"], fields["repair_hint"]
    if type(step_id) is not int:
        return "step_id is not an integer"
    if step_id not in legal:
        return f"step_id is not between {legal.start} and {legal.stop - 1}"
    if not isinstance(hint, str) or not hint.strip():
        return "repair_hint is empty or not a string"
    if len(hint) > MAX_HINT_CHARS:
        return f"repair_hint is longer than {MAX_HINT_CHARS} characters"
    if any("\ud800" <= character <= "\udfff" for character in hint):
        return "repair_hint is not valid Unicode"
    if count_sentences(hint) > 2:
        return "repair_hint has more than two sentences"
    return None
