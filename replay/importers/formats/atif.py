"""Harbor's Agent Trajectory Interchange Format. A step holds its own results, and the verdict is the trial's."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from replay.errors import BadInput
from replay.files import digest
from replay.importers.dialogue import COMPACTED, Dialogue
from replay.importers.formats.tool_chat import add_message
from replay.importers.metadata import describe, note_ending
from replay.importers.shapes import read_call, unwrapped
from replay.importers.transcript import Transcript, first, read_verdict
from replay.store.json_documents import read_items

TRIAL_RESULT = "result.json"
_PLACES = ("agent/", "steps/*/agent/", "artifacts/**/", "steps/*/artifacts/**/")


def logs_of_trial(folder: Path) -> list[Path]:
    """The rest of a trial is its verifier's files, and the same episodes in the agent's own format."""
    found = (sorted(folder.glob(f"{place}trajectory*.json")) for place in _PLACES)
    return [file for file in next(filter(None, found), []) if not re.search(r"\.(summarization|cont-)", file.name)]


def read(record: Any, path: Path) -> Transcript | None:
    steps = first(record, list, "steps")
    named = (first(record, str, "schema_version") or "").startswith("ATIF")
    alike = steps and all(first(step, str, "source") and "message" in step for step in steps)
    if steps is None or not (named or alike):
        return None
    if ".cont-" in path.name:
        raise BadInput("continues the trajectory.json beside it, and is read as a part of that")
    dialogue = Dialogue("atif")
    dialogue.offer(first(record, list, "agent.tool_definitions"))
    part, read_already = record, set()
    while name := Path(first(part, str, "continued_trajectory_ref") or "").name:
        part = None if name in read_already else _document(path.parent / name)
        read_already.add(name)
        steps = steps + [own for own in first(part, list, "steps") or () if not first(own, bool, "is_copied_context")]
        dialogue.doubt(COMPACTED if part else f"it goes on in {name[:60]}, which cannot be read")
    for step in steps:
        _add_step(dialogue, step)
    transcript = describe(dialogue.transcript.finish(), (first(record, dict, "extra") or {}) | record)
    transcript.model = first(record, str, "agent.model_name") or transcript.model
    if others := first(record, list, "subagent_trajectories"):
        transcript.left_out.append(f"also holds {len(others)} sub-agent(s). The agent saw only their reports.")
    _add_trial(transcript, path.absolute())
    return transcript


def _add_step(dialogue: Dialogue, step: Any) -> None:
    source, calls = first(step, str, "source"), [*map(read_call, first(step, list, "tool_calls") or ())]
    # Its results are read below, and accounted for with it.
    add_message(dialogue, unwrapped(step) | {"role": source, "usage": first(step, dict, "metrics")})
    if first(step, object, "extra.context_management"):
        dialogue.doubt(COMPACTED)
    results = first(step, list, "observation.results") or []
    for result in results:
        call_id, content = first(result, str, "source_call_id"), first(result, object, "content")
        if first(result, list, "subagent_trajectory_ref") and content is None:
            dialogue.doubt("the report of a sub-agent is in another file")
        elif call_id or (calls and source == "agent"):
            # A terminal's one screen follows all of a reply's commands.
            dialogue.result(call_id or (calls[-1].id if len(results) == 1 else None), content)
        else:
            dialogue.hear(content)


def _document(path: Path) -> Any:
    with suppress(BadInput, OSError):
        return next((item.value for item in read_items(path) if not item.damage), None)
    return None


def _add_trial(transcript: Transcript, log: Path) -> None:
    """Harbor writes TRIAL/result.json with the task's name and the rewards, and those of each step if it has steps."""
    folder = next((up for up in log.parents if (up / TRIAL_RESULT).is_file() and log in logs_of_trial(up)), None)
    if folder is None:
        return
    if not isinstance(trial := _document(folder / TRIAL_RESULT), dict):
        transcript.left_out.append(f"has no task or verdict from {folder / TRIAL_RESULT}, which cannot be read")
        return
    steps = first(trial, list, "step_results") or [trial]
    result = next((s for s in steps if folder / "steps" / str(first(s, str, "step_name")) in log.parents), trial)
    if result is not trial and result is not steps[0]:
        transcript.obstacle = "it is a later step of its trial, and began where the earlier ones ended"
    rewards = first(result, dict, "verifier_result.rewards") or {}
    transcript.verdict = read_verdict({"reward": next(iter(rewards.values()))} if len(rewards) == 1 else rewards)
    transcript.task_id = (first(trial, str, "task_name") or "").rpartition("/")[2] or transcript.task_id
    transcript.model = transcript.model or first(trial, str, "agent_info.model_info.name")
    transcript.entry = digest(trial.get("trial_name"))
    error = first(result, dict, "exception_info") or first(trial, dict, "exception_info")
    if (valid := first(error, bool, "policy.has_valid_reward")) is None:
        note_ending(transcript, first(error, str, "exception_type"))
    elif not valid:
        transcript.interrupt(f"its harness stopped on an error ({str(error.get('exception_type'))[:60]})")
        transcript.verdict = None
