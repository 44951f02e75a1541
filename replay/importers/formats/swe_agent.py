"""SWE-agent's .traj files. `history` is the conversation, and `trajectory` only a summary of each step."""

from typing import Any

from replay.importers.dialogue import COMPACTED, Dialogue
from replay.importers.formats.tool_chat import add_message, add_messages
from replay.importers.instruction import stated_task
from replay.importers.metadata import id_in, note_ending, use_sampling
from replay.importers.shapes import decoded, has_calls, role_of
from replay.importers.transcript import Transcript, first, read_verdict

KIND = "swe-agent"
_OWN_COMMANDS = "it writes SWE-agent's own commands, such as `edit`, which no world here has"
_ASKED_AGAIN = "its harness left some replies out of the history, and they are no steps"
_BESIDE_REPLY = ("action", "thought")
_SHORTENING = ("last_n_observations", "closed_window", "remove_regex")


def read(record: Any) -> Transcript | None:
    steps, history = first(record, list, "trajectory") or [], first(record, list, "history") or []
    summarised = steps and all(isinstance(step, dict) and {"action", "response"} <= step.keys() for step in steps)
    whole = history and "environment" in record and "info" in record
    if not whole and not (summarised and (history or "environment" in record)):
        return None
    dialogue, config = Dialogue(KIND), decoded(record.get("replay_config"))
    history = history or _history_of(steps)
    examples = max((at + 1 for at, message in enumerate(history) if first(message, bool, "is_demo")), default=0)
    add_messages(dialogue, history[:examples])
    dialogue.end_examples()
    shown, actions = len(dialogue.transcript.prompt), []
    for message in history[examples:]:
        add_message(dialogue, message)
        if role_of(message) == "assistant" and dialogue.last:
            actions.append((first(message, str, "action") or "").strip())
            if (thought := (first(message, str, "thought") or "").strip()) not in dialogue.last.reply:
                dialogue.think(dialogue.last, thought)
    # The history ends before the output of the command that ended the episode.
    if steps and [(first(steps[-1], str, "action") or "").strip()] == actions[-1:] and (last := dialogue.last):
        unanswered = any(call.result is None for call in last.calls) if last.calls else not last.followup
        dialogue.end_with(first(steps[-1], str, "observation") if unanswered else None)
    if sum(bool(first(step, str, "response")) for step in steps) > len(dialogue.transcript.turns):
        dialogue.doubt(_ASKED_AGAIN)
    processors = first(config, object, "agent.history_processors", "agent.history_processor")
    if any(name in str(processors) for name in _SHORTENING):
        dialogue.doubt(COMPACTED)
    transcript = dialogue.transcript.finish(as_text=(writes_commands := not has_calls(history[examples:])))
    transcript.obstacle = _OWN_COMMANDS if writes_commands else None
    for turn, action in zip(transcript.turns, actions if writes_commands else (), strict=False):
        turn.code = action
    transcript.instruction = first(config, str, "problem_statement.text") or stated_task(transcript.prompt[shown:])
    transcript.task_id = id_in(record, "instance_id") or first(config, str, "problem_statement.id")
    transcript.model = first(config, str, "agent.model.name") or first(record, str, "model_name", "model")
    transcript.verdict = read_verdict(record) or read_verdict(first(record, dict, "info") or {})
    use_sampling(transcript, first(config, dict, "agent.model"))
    note_ending(transcript, first(record, str, "info.exit_status"))
    if (attempts := len(first(record, list, "attempts") or ())) > 1:
        transcript.left_out.append(f"also holds {attempts - 1} other attempt(s). Only the chosen one is read.")
    return transcript


def _history_of(steps: list[Any]) -> list[Any]:
    """For a file without one. Newer steps hold their request."""
    if request := first(steps[-1], list, "query"):
        return [*request, {"role": "assistant", "content": steps[-1]["response"], "action": steps[-1]["action"]}]
    replies = ({"role": "assistant", "content": s["response"]} | {k: s.get(k) for k in _BESIDE_REPLY} for s in steps)
    outputs = ({"role": "user", "content": step.get("observation")} for step in steps)
    return [message for pair in zip(replies, outputs, strict=True) for message in pair]
