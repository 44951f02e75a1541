"""mini-swe-agent's .traj.json. Version 1 writes a command into each reply, and version 2 calls a `bash` tool."""

from typing import Any

from replay.actions.shell import BASH_TOOL, SUBMIT_MARKS, command_in, exit_status_in, template_problem
from replay.importers.conversations import DISCARDED
from replay.importers.dialogue import Dialogue
from replay.importers.formats.tool_chat import add_messages, add_reply
from replay.importers.instruction import between
from replay.importers.metadata import describe, id_in, note_ending, use_sampling
from replay.importers.shapes import content_of, has_calls, role_of
from replay.importers.transcript import Transcript, count, first, read_verdict
from replay.limits import MAX_OUTPUT_CHARS, MAX_STEPS
from replay.settings.schema import OUTPUT

KIND = "mini-swe-agent"
_TEMPLATES = ("model.observation_template", "agent.action_observation_template")


def read(record: Any) -> Transcript | None:
    messages = record if isinstance(record, list) else first(record, list, "messages")
    named = (first(record, str, "trajectory_format") or "").startswith(KIND) or first(record, str, "info.mini_version")
    if messages is None:
        return None
    # In early files and in data sets, only the prompt or the last message tells the harness.
    told = any(mark in str(content_of(message)) for message in messages[:2] for mark in SUBMIT_MARKS)
    told = told or "exit" in map(role_of, messages[-1:])
    if not named and not (told and (messages is record or "info" in record or not has_calls(messages))):
        return None
    dialogue, config = Dialogue(KIND), first(record, dict, "info.config")
    status = first(record, str, "info.exit_status")
    for message in messages:
        if role_of(message) == "exit":
            status = first(message, str, "extra.exit_status") or status
            dialogue.end_with(first(message, str, "extra.submission"), SUBMIT_MARKS)
        else:
            _add(dialogue, message)
    calls = has_calls(messages) or any(turn.calls for turn in dialogue.transcript.turns)
    transcript = describe(dialogue.transcript.finish(as_text=not calls), record if isinstance(record, dict) else {})
    transcript.task_id = transcript.task_id or id_in(record, "instance_id", "info.instance_id")
    transcript.model = first(config, str, "model.model_name") or transcript.model
    transcript.verdict = transcript.verdict or read_verdict(first(record, dict, "info") or {})
    transcript.instruction = _task(transcript, first(config, str, "agent.instance_template")) or transcript.instruction
    use_sampling(transcript, first(config, dict, "model.model_kwargs"))
    if limit := count(config, "agent.step_limit"):
        transcript.sampling["max_turns"] = min(limit, MAX_STEPS)
    note_ending(transcript, status)
    return continue_in_shell(transcript, first(config, str, *_TEMPLATES))


def _add(dialogue: Dialogue, message: Any) -> None:
    response = first(message, dict, "extra.response")
    if output := first(message, list, "output") if not role_of(message).endswith("_output") else None:
        # With the Responses API, the whole response stands among the messages.
        dialogue.running, response = None, message
    add_messages(dialogue, output or [message], joins=bool(output))
    if first(message, str, "extra.interrupt_type") == "FormatError":
        dialogue.doubt(DISCARDED)
    elif response and dialogue.last:
        for choice in (first(response, list, "choices") or [])[:1]:
            dialogue.think_aside(dialogue.last, first(choice, dict, "message"))
        add_reply(dialogue, dialogue.last, {key: response.get(key) for key in ("usage", "model")}, None)


def _task(transcript: Transcript, template: str | None) -> str:
    before, found, after = (template or "").partition("{{task}}")
    opener, closer = before.rpartition("}")[2], after.partition("{")[0].rstrip()
    asked = next((message.content for message in transcript.prompt if message.role == "user"), "")
    return between(asked, opener, closer).strip() if found and opener and closer else ""


def continue_in_shell(transcript: Transcript, template: str | None = None) -> Transcript:
    """Give the agent the settings with which the SWE world answers it as its harness did."""
    calls_tools = any(turn.calls is not None for turn in transcript.turns)
    for turn in transcript.turns:
        if turn.calls is None:
            turn.code, status = command_in(turn.reply, transcript.prompt), exit_status_in(turn.output)
            turn.failed = not turn.code or bool(status)
        else:
            turn.calls = [c.model_copy(update={"failed": bool(exit_status_in(c.result))}) for c in turn.calls]
    if template and (problem := template_problem(template)):
        transcript.doubts.append(f"the template of its outputs {problem}, so new outputs get a plain one")
        template = None
    transcript.tools = transcript.tools or [BASH_TOOL] * calls_tools
    transcript.sampling |= {"action_format": "shell_tool" if calls_tools else "shell"}
    transcript.sampling |= {"output_template": OUTPUT, "strip_output": False, "output_chars": MAX_OUTPUT_CHARS}
    transcript.sampling |= {"cut_reply": False} | ({"shell_template": template} if template else {})
    return transcript


def recognise(transcript: Transcript) -> Transcript:
    """Other frameworks, such as NeMo Gym, run mini-swe-agent and write its episodes in a format of their own."""
    names = {call.name for turn in transcript.turns for call in turn.calls or ()}
    own = any(mark in message.content for message in transcript.prompt for mark in SUBMIT_MARKS)
    return continue_in_shell(transcript) if transcript.kind != KIND and own and names == {"bash"} else transcript
