"""What a record says beside its episode: the task, the model and its sampling, and the verdict."""

import re
from typing import Any

from replay.importers.shapes import snake_case
from replay.importers.transcript import Transcript, dropped_fields, first, read_sampling, read_turn_tokens, read_verdict
from replay.worlds.splits import sounds_like_a_split

_TASK_IDS = ("task_id", "taskId", "task.task_id", "task.id", "metadata.task_id", "extra_info.task_id", "info.task_id")
_LOOSE_IDS = ("id", "instance_id", "task", "task_name", "uid")
_REQUESTS = ("sampling_params", "sampling", "generation_kwargs", "generation_config", "model_config", "request")
_MODELS = ("model", "model_name", "modelId", "actor", "metadata.model")
_CONSTRAINTS = ("tool_choice", "response_format")
_FREE = (None, "auto", {"type": "auto"}, {"type": "text"})
_ERROR = re.compile(r"error|exception|interrupt|cancel|exit_api|early_exit", re.IGNORECASE)
_OWN_END = re.compile(r"(?i)context.?(window|length)|(?<!in)format|maximum|max.?iter|stuck|AgentTimeout|cost|budget")
_OUTAGE = re.compile(r"(?i)rate.?limit|connection|overloaded|unavailable|authentication|(maximum|error) retries")
"""The message of such an error may speak of a maximum or a budget too."""


def instruction_in(record: Any) -> str:
    return first(record, str, "task.instruction", "instruction", "task_instruction") or ""


def describe(transcript: Transcript, record: dict[str, Any], request: dict[str, Any] | None = None) -> Transcript:
    apart = request or first(record, dict, *_REQUESTS, "generationConfig", "inferenceConfig") or {}
    request = record | {snake_case(key): value for key, value in apart.items()}
    transcript.task_id = first(record, str, *_TASK_IDS) or id_in(record, *_TASK_IDS)
    transcript.find_task_in(*(id_in(record, key) or "" for key in _LOOSE_IDS))
    if any(turn.calls is not None for turn in transcript.turns):
        transcript.task_id = transcript.task_id or id_in(record, "instance_id", "metadata.instance_id", "question_ID")
    transcript.instruction = instruction_in(record) or transcript.instruction
    transcript.model = first(request, str, *_MODELS) or transcript.model
    # Beside an episode, such names as `reasoning` are not fields of a request.
    own = {key: value for key, value in request.items() if key not in ("reasoning", "thinking") or not record}
    transcript.sampling, transcript.turn_tokens = read_sampling(own), read_turn_tokens(request)
    transcript.dropped_fields = dropped_fields(own)
    transcript.doubt(*(f"a branch is not sent its {key}" for key in _CONSTRAINTS if request.get(key) not in _FREE))
    transcript.verdict = read_verdict(record)
    dataset = first(record, str, "dataset", "dataset_name") or ""
    transcript.split = first(record, str, "split") or (dataset if sounds_like_a_split(dataset) else None)
    return transcript


def id_in(record: Any, *keys: str) -> str | None:
    """Some benchmarks number their tasks, from 0."""
    found = first(record, str | int, *keys)
    return None if found is None or isinstance(found, bool) else str(found)


def note_ending(transcript: Transcript, status: str | None) -> None:
    """From a harness's word for how it stopped. Running out of turns, money or context is the agent's own doing."""
    if status and _ERROR.search(status[:300]) and (_OUTAGE.search(status[:300]) or not _OWN_END.search(status[:300])):
        # The rest of an error's message may hold a key.
        name = re.search(r"\w*(?:Error|Exception|Interrupt)\b|exit_\w+", status[:300])
        transcript.interrupt("its harness stopped on an error" + (f" ({name[0][:60]})" if name else ""))


def use_sampling(transcript: Transcript, config: Any) -> None:
    """From a harness's settings for its model, which hold much else."""
    values = {key: first(config, int | float, key) for key in ("temperature", "top_p")}
    transcript.sampling |= {key: value for key, value in values.items() if value or (key, value) == ("temperature", 0)}
    transcript.turn_tokens = read_turn_tokens(config or {}) or transcript.turn_tokens
