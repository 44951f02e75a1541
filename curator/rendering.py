"""A curator's input and output as text. Training and inference both go through here."""

import json
import re
from collections.abc import Iterator, Sequence

from replay.conversation import shorten, strip_thinking
from replay.limits import MAX_HINT_CHARS
from replay.prompts import Prompt
from replay.records import Message, Proposal, Repair, Step

_FENCED = re.compile(r"```[^\n`{]*\n?(.*?)\s*```", re.DOTALL)
_CODE_SPAN = re.compile(r"(`+).+?\1", re.DOTALL)
_SENTENCE_BREAK = re.compile(r"[.!?]\s+(?=(\w))")


def render_input(
    prompt: Prompt, task: str, steps: Sequence[Step], output_chars: int, step_id: int | None = None
) -> list[Message]:
    """What a curator reads: the task and the steps, and nothing from the verifier. A decoder also gets its step."""
    shown = [
        {
            "id": index,
            "reply": strip_thinking(step.reply),
            "code": step.code,
            "output": shorten(step.output, output_chars),
        }
        for index, step in enumerate(steps)
    ]
    return [Message(role="user", content=prompt.render(task=task, steps=shown, step_id=step_id))]


def shorter_inputs(prompt: Prompt, task: str, steps: Sequence[Step], output_chars: int) -> Iterator[list[Message]]:
    """The input, then versions with ever shorter outputs, for a model that it does not fit. Every step is kept."""
    while output_chars:
        yield render_input(prompt, task, steps, output_chars)
        output_chars //= 4


def render_output(step_id: int | None = None, repair_hint: str | None = None) -> str:
    """The canonical JSON of a joint curator (both fields), a selector (the step) or a decoder (the hint)."""
    fields = {"step_id": step_id, "repair_hint": repair_hint}
    return json.dumps({key: value for key, value in fields.items() if value is not None}, ensure_ascii=False)


def count_sentences(hint: str) -> int:
    """A sentence ends at `.`, `!` or `?` followed by white space and a capital, outside backticks."""
    return 1 + sum(following.isupper() for following in _SENTENCE_BREAK.findall(_CODE_SPAN.sub("`", hint)))


def parse_proposal(raw: str, num_steps: int) -> Proposal:
    """Read a joint curator's text. Only thinking and one fence are stripped; nothing is patched up."""
    text = strip_thinking(raw)
    if fenced := _FENCED.fullmatch(text):
        text = fenced[1]
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        return Proposal(raw=raw, repair=None, reason="not JSON")
    if reason := _why_invalid(fields, num_steps):
        return Proposal(raw=raw, repair=None, reason=reason)
    return Proposal(raw=raw, repair=Repair(**fields))


def _why_invalid(fields: object, num_steps: int) -> str | None:
    if not isinstance(fields, dict) or set(fields) != {"step_id", "repair_hint"}:
        return "not an object with exactly step_id and repair_hint"
    step_id, hint = fields["step_id"], fields["repair_hint"]
    if type(step_id) is not int:
        return "step_id is not an integer"
    if not 0 <= step_id < num_steps:
        return f"step_id is not between 0 and {num_steps - 1}"
    if not isinstance(hint, str) or not hint.strip():
        return "repair_hint is empty or not a string"
    if len(hint) > MAX_HINT_CHARS:
        return f"repair_hint is longer than {MAX_HINT_CHARS} characters"
    if any("\ud800" <= character <= "\udfff" for character in hint):
        return "repair_hint is not valid Unicode"
    if count_sentences(hint) > 2:
        return "repair_hint has more than two sentences"
    return None
