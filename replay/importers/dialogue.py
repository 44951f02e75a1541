"""Builds a transcript from what was said, in order. Each format of an agent that calls tools is read into this."""

import re
from collections import deque
from collections.abc import Iterable
from typing import Any

from replay.actions.tool_calls import read_arguments
from replay.endpoints.dialects import content_text
from replay.errors import BadInput
from replay.importers.accounting import unread
from replay.importers.shapes import as_list, as_text, decoded, kind_of, parts_of, read_call
from replay.importers.transcript import Transcript, Turn, count, first
from replay.limits import MAX_RECORD_BYTES, MAX_STEPS
from replay.records import Call, Message
from replay.settings.loader import Table

_BESIDE_TEXT = (
    *("cache_control", "cache_prompt", "cache_breakpoint", "annotations", "citations", "logprobs", "refusal"),
    *("internal", "source", "meta", "_meta", "id", "index", "enable_truncation"),
)
_REASONING = ("reasoning_content", "reasoning", "reasoning_details", "thinking_blocks")
_THOUGHT_KEYS = ("content", "thinking", "reasoning", "text", "subject", "description")
_ENCRYPTED = ("redacted", "encrypted_content", "data", "redactedContent")
_SCHEMAS = ("parameters", "input_schema", "inputSchema.json", "inputSchema", "parameters_json_schema")
NO_CALL = "a result answers no call, and is kept as a message of the user's"
TAKEN_BACK = "the user took back some turns, which are kept among its steps"
COMPACTED = "its harness shortened the history, and a branch is sent all of it"
EARLIER_CALLS = "its prompt holds calls, which a replay does not run"


class Dialogue:
    """Whatever it cannot read becomes a doubt of the transcript, which lowers its fidelity."""

    def __init__(self, kind: str) -> None:
        self.transcript = Transcript(kind, [])
        self.doubt = self.transcript.doubt
        self._open: dict[tuple[str | None, str | None], deque[tuple[Turn, int]]] = {}
        """The calls by id and name, where None is any. An id or a name that a later reply repeats is that reply's."""
        self._chars = 0
        self.running: Turn | None = None
        """The last reply, until the agent is told something."""

    @property
    def last(self) -> Turn | None:
        return self.transcript.turns[-1] if self.transcript.turns else None

    def text(self, content: Any) -> str:
        """Of text, a part or a list of parts. A part that is not text leaves its name in its place."""
        texts = []
        for part in parts_of(content):
            if not isinstance(part, dict):
                text = "" if part is None else as_text(part)
            elif said := [part[key] for key in ("text", "refusal") if isinstance(part.get(key), str)]:
                text = content_text(said)
            else:
                self.doubt(unread(kind_of(part)))
                text = first(part, str, "json_text") or f"[{kind_of(part)[:40]}: not imported]"
            self._chars += len(text)
            if self._chars > MAX_RECORD_BYTES // 2:
                raise BadInput(f"is an episode of over {MAX_RECORD_BYTES >> 21} MiB")
            texts.append(text)
        return "\n".join(filter(None, texts))

    def hear(self, content: Any, *, system: bool = False, keep: bool = False) -> None:
        """What the agent was told, even nothing if `keep`. Results may be among its parts, as in Anthropic's API."""
        if (text := self.text([part for part in parts_of(content) if not self._took_result(part)])) or keep:
            self.running = None
            message = Message(role="system" if system else "user", content=text)
            (self.last.followup if self.last else self.transcript.prompt).append(message)

    def begin_reply(self) -> Turn:
        if len(self.transcript.turns) >= 10 * MAX_STEPS:
            raise BadInput(f"has over {10 * MAX_STEPS} steps, and the limit is {MAX_STEPS}")
        self.transcript.turns.append(turn := Turn("", calls=[]))
        self.transcript.interruption, self.transcript.faulted = None, False
        self.running = turn
        return turn

    def say(self, turn: Turn, content: Any) -> None:
        """Add to a reply. Thoughts, calls, and the results of tools that the provider ran may be among the parts."""
        for part in parts_of(content):
            if kind_of(part) == "thinking":
                self.think(turn, part)
                if part.keys() == {"type", "thinking", "signature"} and isinstance(read_arguments(part), dict):
                    turn.echo = {"thinking_blocks": [*(first(turn.echo, list, "thinking_blocks") or ()), part]}
            elif kind_of(part) == "tool_use":
                self.call(turn, call := read_call(part))
                if "result" in part:
                    self.result(call.id, part.get("error") or part["result"], failed=bool(part.get("error")))
            elif not self._took_result(part) and (text := self.text(part)):
                turn.reply += "\n" * bool(turn.reply) + text

    def think(self, turn: Turn, thought: Any) -> None:
        """From text, or from a part or an item that holds text or a summary of it."""
        keys = ("summary",) if first(thought, bool, "redacted") else ("summary", *_THOUGHT_KEYS)
        if isinstance(thought, dict) and any(map(thought.get, _ENCRYPTED)):
            self.doubt(unread("encrypted reasoning"))
        for text in map(self.text, map(thought.get, keys) if isinstance(thought, dict) else [thought]):
            if text.strip() and text not in turn.thoughts[-8:]:
                turn.thoughts.append(text)

    def think_aside(self, turn: Turn, message: Any) -> None:
        """Providers put reasoning beside the content under several names, and often under two at once."""
        thought = first(message, str, *_REASONING, "thinking", "additional_kwargs.reasoning_content")
        for part in first(message, list, "thinking_blocks", "reasoning_details", "thoughts") or ():
            if not thought or not first(part, str, "thinking", "text", "summary"):
                self.think(turn, part)
        self.think(turn, thought or first(message, dict, "reasoning", "responses_reasoning_item"))
        turn.echo = reasoning_in(message) or turn.echo

    def call(self, turn: Turn, call: Call) -> None:
        assert turn.calls is not None
        for key in ((call.id, call.name), (call.id, None), (None, call.name), (None, None)):
            waiting = self._open.get(key)
            if not waiting or waiting[0][0] is not turn:
                waiting = self._open[key] = deque()
            waiting.append((turn, len(turn.calls)))
        turn.calls.append(call)

    def awaits(self, call_id: str | None = None, name: str | None = None) -> tuple[Turn, int] | None:
        """The first call with that id and no result. Among several, or with no id, the name of the tool decides."""
        waiting = self._open.get((call_id, name), self._open.get((call_id, None)))
        while waiting and (waiting[0][0].calls or [])[waiting[0][1]].result is not None:
            waiting.popleft()
        return waiting[0] if waiting else None

    def result(self, call_id: Any, content: Any, *, failed: bool = False, name: str | None = None) -> None:
        key, given = None if call_id in (None, "") else as_text(call_id), as_list(content)
        # Bedrock marks a result that is not text.
        parts = [{"text": as_text(p["json"])} if isinstance(p, dict) and [*p] == ["json"] else p for p in given]
        text = self.text(parts if content is None or (parts and all(map(_is_part, parts))) else as_text(content))
        awaited = self.awaits(key, name) or self.awaits("", name)
        # Some instruments give a call one id, and its result another.
        if not awaited and (key, None) not in self._open and self.last and len(self.last.calls or ()) == 1:
            awaited = self.awaits()
        if not awaited:
            self.doubt(NO_CALL)
            self.hear(text)
            return
        (turn, position), self.running = awaited, None
        assert turn.calls
        turn.calls[position] = turn.calls[position].model_copy(update={"result": text, "failed": failed})
        if turn is not self.last or turn.followup:
            self.doubt("a result came after a later message, and a branch is sent it before")

    def end_with(self, output: str | None, marks: Iterable[str] = ("",)) -> None:
        """What the last command printed, which a harness keeps apart. Of the calls that wait, it has one of `marks`."""
        waiting = (call for call in (self.last and self.last.calls) or () if call.result is None)
        call = next((own for own in waiting if any(mark in str(own.arguments) for mark in marks)), None)
        if call and output:
            self.result(call.id, output)
        else:
            self.hear(output)

    def _took_result(self, part: Any) -> bool:
        if kind_of(part) == "tool_result":
            self.result(part["id"], part["content"], failed=part["is_error"], name=part["name"])
        return kind_of(part) == "tool_result"

    def count_tokens(self, turn: Turn, usage: Any) -> None:
        cached = sum(count(usage, f"cache_{use}_input_tokens") for use in ("read", "creation"))
        turn.tokens = count(usage, "completion_tokens", "output_tokens", "output") or turn.tokens
        turn.prompt_tokens = count(usage, "prompt_tokens") or count(usage, "input_tokens", "input") + cached

    def offer(self, tools: Iterable[Any] | None) -> None:
        """Schemas in any API's shape. Gemini's entries each hold a list of them."""
        groups = (first(tool, list, "functionDeclarations", "function_declarations") or [tool] for tool in tools or ())
        for tool in (decoded(first(tool, object, "tool.json_schema") or tool) for group in groups for tool in group):
            own = first(tool, dict, "function", "toolSpec") or tool
            name, schema = first(own, str, "name"), decoded(first(own, dict | str, *_SCHEMAS, "parametersJsonSchema"))
            described = {"name": name, "description": first(own, str, "description"), "parameters": schema}
            described["strict"] = first(own, bool, "strict")
            given = as_text({key: value for key, value in described.items() if value is not None})
            # Gemini writes the names of types in capitals.
            function = read_arguments(re.sub(r'"type": "[A-Z]+"', lambda found: found[0].lower(), given))
            if name and isinstance(function, dict) and (schema or kind_of(tool) in ("", "function")):
                self.transcript.tools.append({"type": "function", "function": function})
            else:
                self.doubt(f"its tool {(name or first(tool, str, 'type', 'kind') or '?')[:40]} has no schema")

    def end_examples(self) -> None:
        """All that was said so far belongs to the prompt."""
        for turn in self.transcript.turns:
            self.transcript.prompt += turn.messages()
        self.transcript.turns, self._open, self.running = [], {}, None


def reasoning_in(message: Any) -> Table:
    """The fields that a provider may want back, as they are."""
    fields = {key: value for key in _REASONING if (value := first(message, str | list, key))}
    return fields if fields and isinstance(read_arguments(fields), dict) else {}


def _is_part(value: Any) -> bool:
    """A tool's own data may have a `type` too, and is then kept as JSON."""
    kind = kind_of(value).removeprefix("input_").removeprefix("output_")
    if kind == "text":
        return isinstance(value.get("text"), str) and value.keys() <= {"type", "text", *_BESIDE_TEXT}
    if not kind:
        return isinstance(value, dict) and len(value) == 1 and bool(first(value, str | dict, "text", "image.source"))
    media = ("image", "image_url", "audio", "video", "document", "file", "computer_screenshot")
    return kind in media and bool(value.keys() & {*media, "source", "data", "file_id", "file_data", "image_urls"})
