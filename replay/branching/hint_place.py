"""Where a hint goes after tool results, so that the model reads nothing else differently in HINT and in BASE."""

import re
from collections.abc import Callable, Sequence
from os.path import commonprefix

from jinja2 import TemplateError

from replay.actions.conversation import is_result, seen_at, with_hint
from replay.actions.formats import as_sent
from replay.actions.thinking import split_thinking
from replay.protocols import Request
from replay.records import HintPlace, Message, Trajectory
from replay.settings.schema import ActorSettings

_MARKS_EVERY_TURN = re.compile(r"qwen-?3[._][5-9](?!\d*b)", re.IGNORECASE)
"""Even with thinking off, these templates give a thinking block to each reply since the last user message."""


def place_for(trajectory: Trajectory, step_id: int, settings: ActorSettings, actor: object = None) -> HintPlace | None:
    """None if no result comes just before the step, so that there is no choice.

    An `actor` that has its chat template at hand shows with `render` what a user message would do.
    """
    seen = seen_at(trajectory, step_id, settings)
    if not is_result(seen[-1]):
        return None
    if settings.hint_place == "result":
        return "result"
    if render := getattr(actor, "render", None):
        return "user" if _only_adds(render, trajectory, seen, settings) else "result"
    return "result" if _may_hold_reasoning(trajectory, seen, settings) else "user"


def _only_adds(
    render: Callable[[Request], str], trajectory: Trajectory, seen: Sequence[Message], settings: ActorSettings
) -> bool:
    """Whether the prompt with a user message is the prompt without it, with text put in at one place."""
    requests = (Request(messages, 0, 1, tools=trajectory.tools) for messages in (seen, with_hint(seen, "?")))
    try:
        base, hinted = (render(as_sent(request, settings)) for request in requests)
    except TemplateError:
        return False
    return hinted.endswith(base[len(commonprefix([base, hinted])) :])


def _may_hold_reasoning(trajectory: Trajectory, seen: Sequence[Message], settings: ActorSettings) -> bool:
    """A server's template cannot be seen, so any sign of a model that thinks counts."""
    if settings.thinking is not None or "chat_template_kwargs" in settings.extra_body:
        return True
    if any(step.program and step.program.actor.has_reasoning for step in trajectory.steps):
        return True
    said = [message for message in seen if message.role == "assistant"]
    texts = [*(message.content for message in said), *(step.reply for step in trajectory.steps)]
    # Gemini's reasoning is a signature beside each call.
    signed = any(any(message.echo.values()) or any(call.model_extra for call in message.tool_calls) for message in said)
    return signed or any(split_thinking(text)[0] for text in texts) or bool(_MARKS_EVERY_TURN.search(settings.name))
