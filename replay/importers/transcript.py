"""What a log says of one episode, whatever its format."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from replay.actions.thinking import strip_thinking
from replay.actions.tool_calls import as_tool_call
from replay.endpoints.dialects import content_text
from replay.importers.instruction import stated_task
from replay.records import Call, Message, Tool, Verdict
from replay.settings.loader import Table

_LEAVES_FOLDER = re.compile(r"^[/\\]|(^|[/\\])\.\.?($|[/\\])")
_OFFICIAL_ID = re.compile(r"(?<![0-9a-zA-Z])[0-9a-f]{7}_\d+(?![0-9a-zA-Z])")
_ANY_ID = re.compile(r"[A-Za-z0-9-]{1,80}_\d{1,9}")
MOST_DOUBTS = 20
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
    echo: Table | None = None
    """Its reasoning, in the fields that the log has it in."""
    written: str | None = None
    thoughts: list[str] = field(default_factory=list)
    """Reasoning that the log keeps apart from the reply."""
    failed: bool | None = None
    """Whether its code failed, if its output does not say so in this product's words."""

    @property
    def whole_reply(self) -> str:
        thinking = "\n\n".join(self.thoughts)
        return f"<think>{thinking}</think>\n\n{self.reply}" if thinking else self.reply

    @property
    def sent_back(self) -> Table:
        if self.echo is None and self.thoughts:
            return {"reasoning_content": "\n\n".join(self.thoughts)}
        return self.echo or {}

    def said(self) -> tuple[str, list[str]]:
        return strip_thinking(self.reply), [call.name for call in self.calls or ()]

    def messages(self) -> list[Message]:
        """Of an agent that calls tools: the reply, and all that it was told next."""
        calls = self.calls or []
        fields = {"tool_calls": [*map(as_tool_call, calls)], "echo": self.sent_back, "written": self.written}
        results = (Message(role="tool", tool_call_id=call.id, content=call.result or "") for call in calls)
        return [Message(role="assistant", content=self.reply, **fields), *results, *self.followup]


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
    names: list[str] = field(default_factory=list)
    """Of the record, its file and its folder. One may be the id of a task."""
    logged: list[Any] = field(default_factory=list)
    """The entries of the conversation as the log has them. They, and the `record` around them, are accounted for."""
    record: Any = None
    entry: str = ""
    """A digest of all that the log holds of this episode."""

    def doubt(self, *reasons: str) -> None:
        self.doubts = [*dict.fromkeys([*self.doubts, *reasons])][:MOST_DOUBTS]

    def finish(self, *, as_text: bool = False) -> "Transcript":
        """`as_text` is for an agent that writes commands into its replies, and reads their outputs as the user's."""
        if any(call.result is None for turn in self.turns[:-1] for call in turn.calls or ()):
            self.doubt("the log lacks the result of a call that the agent went on from")
        self.instruction = next(filter(None, map(stated_task, (self.prompt, *(t.followup for t in self.turns)))), "")
        for turn in self.turns if as_text else ():
            if turn.followup:
                turn.added = turn.added or turn.messages()
                turn.output = "\n\n".join(message.content for message in turn.followup)
            turn.calls, turn.followup = None, []
        return self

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
    for key in keys if record else ():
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
    """Any text will do, such as HumanEval/0, unless it leads out of a folder: AppWorld makes a path of it."""
    return text if text and len(text) <= 1000 and text.isprintable() and not _LEAVES_FOLDER.search(text) else None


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
        success = number(place, "success", "passed", "is_success", "resolved", "is_correct", "is_corrected")
        passes, tests = first(place, list, "passes"), count(place, "num_tests")
        score = len(passes) / tests if passes is not None and tests else number(place, "after_score", "score", "reward")
        known = [value for value in (success, score) if value is not None and 0 <= value <= 1]
        if known:
            return Verdict(passed=known[0] == 1, score=known[-1])
    return None


def read_sampling(request: Mapping[str, Any]) -> Table:
    """As actor settings. Fields are taken by name, so that no key, header or address comes along."""
    body = first(request, dict, "extra_body") or {}
    extra = {key: value for key, value in body.items() if key in _COPIED}
    extra |= {key: request[key] for key in _EXTRAS if request.get(key)}
    given = {key: extra.pop(key, request.get(key)) for key in _SETTINGS}
    sampling = {key: value for key, value in given.items() if value not in (None, [], "")}
    if isinstance(sampling.get("stop"), str):
        sampling["stop"] = [sampling["stop"]]
    if sampling.get("top_k") == -1:
        del sampling["top_k"]
    # As a setting, it also reaches a model in this process. Left in the body, it would override that setting.
    if isinstance(thinking := first(extra, bool, "chat_template_kwargs.enable_thinking"), bool):
        sampling["thinking"] = thinking
        rest = {key: value for key, value in extra.pop("chat_template_kwargs").items() if key != "enable_thinking"}
        extra |= {"chat_template_kwargs": rest} if rest else {}
    return sampling | ({"extra_body": extra} if extra else {})


def dropped_fields(request: Mapping[str, Any]) -> list[str]:
    """Of its `extra_body`. A seed is not lost: each branch has its own."""
    return [content_text(key)[:60] for key in first(request, dict, "extra_body") or () if key not in {*_COPIED, "seed"}]


def read_turn_tokens(request: Mapping[str, Any]) -> int | None:
    return count(request, "max_completion_tokens", "max_tokens", "max_new_tokens", "max_output_tokens") or None
