"""How steps become chat messages."""

from collections.abc import Sequence
from typing import Any

from replay.actions.code import cut_after_code
from replay.actions.text_calls import written_without_thinking
from replay.actions.thinking import strip_thinking
from replay.actions.tool_calls import as_tool_call
from replay.protocols import Task
from replay.records import REASONING_FIELDS, HintPlace, Message, Step, Trajectory
from replay.secrets import mask
from replay.settings.prompts import Prompt
from replay.settings.schema import OUTPUT, ActorSettings

_SAID_NOTHING = "(no reply)"
GUIDANCE = "Guidance: "
_RESULT_TAGS = ("<tool_response>", "</tool_response>")


def shorten(text: str, chars: int) -> str:
    text = text.rstrip()
    return text if len(text) <= chars else text[:chars] + "\n[cut]"


def opening(prompt: Prompt, task: Task) -> list[Message]:
    asked = Message(role="user", content=mask(prompt.render(**{**task.details, "instruction": task.instruction})))
    return [Message(role="system", content=mask(task.system)), asked] if task.system else [asked]


def exchange(step: Step, actor: ActorSettings) -> list[Message]:
    """The messages that a step adds to the conversation."""
    if step.added is not None:
        return list(step.added)
    said = step.reply if actor.keep_thinking else strip_thinking(step.reply)
    if step.calls is not None:
        return [*_calls_and_results(step, said, actor), *step.followup]
    said = cut_after_code(said) if actor.cut_reply else said
    shown = step.output.rstrip() if actor.strip_output else step.output
    return [
        # Some servers reject an empty message.
        Message(role="assistant", content=(said if said.strip() else _SAID_NOTHING) + actor.reply_suffix),
        Message(role="user", content=actor.output_template.replace(OUTPUT, _cut(shown, actor))),
    ]


def _calls_and_results(step: Step, said: str, actor: ActorSettings) -> list[Message]:
    """Each call gets exactly one result, since servers refuse a conversation in which one is missing."""
    calls = step.calls or []
    written = step.written
    if written and not actor.keep_thinking:
        written = written_without_thinking(written, len(calls))
    content = said if calls or said.strip() else _SAID_NOTHING
    return [
        Message(
            role="assistant", content=content, tool_calls=[*map(as_tool_call, calls)], written=written, echo=step.echo
        ),
        *(Message(role="tool", tool_call_id=call.id, content=_cut(call.result or "", actor)) for call in calls),
    ]


def _cut(output: str, actor: ActorSettings) -> str:
    return output if len(output) <= actor.output_chars else output[: actor.output_chars] + actor.cut_mark


def history(first: Sequence[Message], steps: Sequence[Step], actor: ActorSettings) -> list[Message]:
    """The messages that the step after `steps` sees."""
    messages = list(first)
    for step in steps:
        messages = list(step.saw) if step.saw else messages
        messages += exchange(step, actor)
    return messages


def seen_at(trajectory: Trajectory, step_id: int, actor: ActorSettings) -> list[Message]:
    """The request of one of a trajectory's steps."""
    rewritten = trajectory.steps[step_id].saw if step_id < len(trajectory.steps) else None
    return rewritten or history(trajectory.messages, trajectory.steps[:step_id], actor)


def with_hint(messages: Sequence[Message], hint: str, place: HintPlace = "user") -> list[Message]:
    """The hint joins the last user message, so that roles still alternate. After tool results, `place` decides."""
    *earlier, last = messages
    hint = mask(hint)
    within = place == "result" and is_result(last)
    if last.role != "user" and not within:
        return [*messages, Message(role="user", content=GUIDANCE + hint)]
    end = last.content.rindex(_RESULT_TAGS[1]) if within and last.role == "user" else len(last.content)
    content = f"{last.content[:end]}\n\n{GUIDANCE}{hint}{last.content[end:]}"
    return [*earlier, last.model_copy(update={"content": content})]


def with_advice(messages: Sequence[Message], advice: str) -> list[Message]:
    """The advice ends the system prompt. A conversation that has none gets one."""
    first, *rest = messages
    if first.role != "system":
        return [Message(role="system", content=advice), *messages]
    return [first.model_copy(update={"content": f"{first.content}\n\n{advice}"}), *rest]


def is_result(message: Message) -> bool:
    """Qwen's templates also take a user message for one, if it is all between their tags."""
    text = message.content.strip()
    tagged = text.startswith(_RESULT_TAGS[0]) and text.endswith(_RESULT_TAGS[1])
    return message.role == "tool" or (message.role == "user" and tagged)


def ends_in_hint_after_result(messages: Sequence[Message]) -> bool:
    roles = [message.role for message in messages[-2:]]
    return roles == ["tool", "user"] and messages[-1].content.startswith(GUIDANCE)


def as_openai(message: Message) -> dict[str, Any]:
    """As a chat endpoint takes it."""
    fields = message.model_dump(include={"role", "content", "tool_calls", "tool_call_id"})
    if "content" in message.echo:  # Mistral's thinking is among its parts.
        fields["content"] = message.echo["content"]
    elif message.tool_calls and not message.content:
        fields["content"] = None
    return message.echo | fields


def with_reasoning_for_any_server(message: Message) -> Message:
    """For a reply from a log, whose server may have had another name for it. Most ignore a name that is not theirs."""
    if not message.reasoning:
        return message
    return message.model_copy(update={"echo": message.echo | dict.fromkeys(REASONING_FIELDS, message.reasoning)})
