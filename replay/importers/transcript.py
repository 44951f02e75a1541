"""What a log says of one episode, whatever its format."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from replay.endpoints.dialects import content_text
from replay.records import Call, Message, Tool, Verdict
from replay.settings.loader import Table

_TASK_ID = re.compile(r"\w[\w.-]{0,99}", re.ASCII)
_OFFICIAL_ID = re.compile(r"(?<![0-9a-zA-Z])[0-9a-f]{7}_\d+(?![0-9a-zA-Z])")
_ANY_ID = re.compile(r"[A-Za-z0-9-]{1,80}_\d{1,9}")
FAILED_CALL = "its last call to the model failed"
TORN = "its log was cut off while it was written"
_TRUTHS = {"true": 1, "false": 0}
_SETTINGS = ("temperature", "top_p", "top_k", "stop")
_EXTRAS = (
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "min_p", "logit_bias"),
    *("reasoning_effort", "reasoning", "thinking", "verbosity", "chat_template_kwargs"),
)
_SERVER_EXTRAS = (
    *("max_tokens", "max_completion_tokens", "min_tokens", "ignore_eos", "stop_token_ids", "bad_words"),
    *("include_stop_str_in_output", "skip_special_tokens", "add_generation_prompt", "continue_final_message"),
    *("do_sample", "typical_p", "top_a", "repeat_penalty", "length_penalty", "generation_config"),
    *("enable_thinking", "thinking_budget", "include_reasoning", "separate_reasoning"),
)
_COPIED = {*_SETTINGS, *_EXTRAS, *_SERVER_EXTRAS}
_SECRET = re.compile(
    r"key|secret|auth|passw|credential|header|cookie|bearer|jwt|(?:^|[_-])token$|[a-z]Token$", re.IGNORECASE
)


@dataclass
class Turn:
    """What is None was not in the log."""

    reply: str
    code: str | None = None
    output: str | None = None
    added: list[Message] | None = None
    saw: list[Message] | None = None
    tokens: int = 0
    prompt_tokens: int = 0
    calls: list[Call] | None = None
    """Of an agent that calls tools, each with its result. Empty for a reply with no call."""
    followup: list[Message] = field(default_factory=list)
    """What the user said next, to an agent that calls tools."""
    echo: Table = field(default_factory=dict)
    thoughts: list[str] = field(default_factory=list)
    """Reasoning that the log keeps apart from the reply."""
    failed: bool | None = None
    """Whether its code failed, if its output does not say so in this product's words."""

    @property
    def whole_reply(self) -> str:
        thinking = "\n\n".join(self.thoughts)
        return f"<think>{thinking}</think>\n\n{self.reply}" if thinking else self.reply


@dataclass
class Transcript:
    kind: str
    turns: list[Turn]
    prompt: list[Message] = field(default_factory=list)
    tools: list[Tool] = field(default_factory=list)
    world: str | None = None
    """The world that the format implies."""
    scenario: str | None = None
    source: str = ""
    task_id: str | None = None
    guessed_task_id: str | None = None
    """From a name that only has the shape of one, as rollout_0 has."""
    instruction: str = ""
    model: str | None = None
    assumed_model: str | None = None
    """For a log that names none."""
    sampling: Table = field(default_factory=dict)
    dropped_fields: list[str] = field(default_factory=list)
    turn_tokens: int | None = None
    code_rule: str | None = None
    verdict: Verdict | None = None
    split: str | None = None
    engine_version: str | None = None
    data_version: str | None = None
    doubts: list[str] = field(default_factory=list)
    """Why a replay would only be approximate."""
    obstacle: str | None = None
    """Why it cannot be replayed."""
    interruption: str | None = None
    """The fault at which the log ends."""
    left_out: list[str] = field(default_factory=list)
    """What else its file held."""
    faulted: bool = False
    """Whether the harness says that a fault stopped it. A failing verdict is then not the agent's."""
    attempt: int = 0
    """Which of a harness's tries at the task it was. Two tries that went alike are still two episodes."""
    names: list[str] = field(default_factory=list)
    """Of the record, its file and its folder. One may be the id of a task."""
    said: list[list[str]] | None = None
    """The text that its id is a digest of, if that is not its steps' own."""

    def words(self) -> list[list[str]]:
        return [[message.content for message in self.prompt], [turn.reply for turn in self.turns]]

    def interrupt(self, why: str) -> None:
        self.interruption, self.faulted = why, True

    def find_task_in(self, *names: str) -> None:
        """For a log that does not state its task. An official id in any of the names goes before a guess."""
        self.names += filter(None, names)
        self.task_id = self.task_id or next(filter(None, map(official_id_in, names)), None)
        self.guessed_task_id = self.guessed_task_id or next(filter(None, map(task_id_in, names)), None)


@dataclass(frozen=True)
class Skipped:
    """A file, or a part of one, that was left out. The message names it."""

    path: Path
    message: str


def fenced(code: str) -> str:
    return f"```python\n{code}\n```"


def first(record: object, kind: Any, *keys: str) -> Any:
    """The first value of that type under one of the dotted keys."""
    for key in keys:
        value: Any = record
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        if isinstance(value, kind) and value is not None and value != "":
            return content_text(value) if isinstance(value, str) else value
    return None


def number(record: object, *keys: str) -> float | None:
    """Tables that were exported give numbers, and true and false, as text."""
    for key in keys:
        value = first(record, int | float | str, key)
        with suppress(TypeError, ValueError, OverflowError):
            if math.isfinite(found := float(_TRUTHS.get(str(value).strip().lower(), value))):
                return found
    return None


def count(record: object, *keys: str) -> int:
    """0 if there is none."""
    found = number(record, *keys)
    return int(found) if found and 0 < found < 2**31 else 0


def valid_task_id(text: str | None) -> str | None:
    """It becomes part of a path."""
    return text if text and _TASK_ID.fullmatch(text) else None


def official_id_in(name: str) -> str | None:
    found = _OFFICIAL_ID.search(name)
    return found[0] if found else None


def task_id_in(name: str) -> str | None:
    """In the name of a file or folder, such as 82e2fac_1.jsonl or run3-82e2fac_1.md."""
    found = _OFFICIAL_ID.search(name) or _ANY_ID.fullmatch(name.partition(".")[0])
    return found[0] if found else None


def read_verdict(record: Mapping[str, Any]) -> Verdict | None:
    """Only the counts are read: a verifier's messages hold expected values."""
    result = first(record, dict, "verdict", "eval_result", "evaluation", "eval", "result", "reward_info") or {}
    for place in (result, record):
        success = number(place, "success", "passed", "is_success", "resolved")
        score, passes, tests = (
            number(place, "after_score", "score", "reward"),
            first(place, list, "passes"),
            count(place, "num_tests"),
        )
        score = len(passes) / tests if passes is not None and tests else score
        known = [value for value in (success, score) if value is not None and 0 <= value <= 1]
        if known:
            return Verdict(passed=known[0] == 1, score=known[-1])
    return None


def read_sampling(request: Mapping[str, Any]) -> Table:
    """As actor settings. Fields are taken by name, so that no key, header or address comes along."""
    body = first(request, dict, "extra_body") or {}
    extra = {key: _without_secrets(value) for key, value in body.items() if key in _COPIED}
    extra |= {key: _without_secrets(request[key]) for key in _EXTRAS if request.get(key)}
    given = {key: extra.pop(key, request.get(key)) for key in _SETTINGS}
    sampling = {key: value for key, value in given.items() if value not in (None, [], "")}
    if isinstance(sampling.get("stop"), str):
        sampling["stop"] = [sampling["stop"]]
    if sampling.get("top_k") == -1:
        del sampling["top_k"]
    # As a setting, it also reaches a model in this process. Left in the body, it would override that setting.
    if isinstance(thinking := first(extra, bool, "chat_template_kwargs.enable_thinking"), bool):
        sampling["thinking"] = thinking
        del extra["chat_template_kwargs"]["enable_thinking"]
        if not extra["chat_template_kwargs"]:
            del extra["chat_template_kwargs"]
    return sampling | ({"extra_body": extra} if extra else {})


def dropped_fields(request: Mapping[str, Any]) -> list[str]:
    """Of its `extra_body`. A seed is not lost: each branch has its own."""
    body = first(request, dict, "extra_body") or {}
    return [content_text(key)[:60] for key in body if key not in _COPIED and key != "seed"]


def read_turn_tokens(request: Mapping[str, Any]) -> int | None:
    return count(request, "max_completion_tokens", "max_tokens", "max_new_tokens", "max_output_tokens") or None


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_secrets(inner) for key, inner in value.items() if not _SECRET.search(key)}
    return [_without_secrets(inner) for inner in value] if isinstance(value, list) else value
