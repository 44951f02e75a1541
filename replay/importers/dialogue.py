"""Builds a transcript from what was said, in order. Each format of an agent that calls tools is read into this."""

import json
from collections import deque
from collections.abc import Iterable
from typing import Any

from replay.actions.tool_calls import as_tool_call, read_arguments
from replay.endpoints.dialects import content_text
from replay.errors import BadInput
from replay.importers.instruction import stated_task
from replay.importers.transcript import Transcript, Turn, count, first
from replay.limits import MAX_RECORD_BYTES, MAX_STEPS
from replay.records import Call, Message

_TEXTS = ("text", "refusal")
_THOUGHTS = ("thinking", "reasoning", "redacted_thinking")
_BESIDE_TEXT = (
    *("cache_control", "cache_prompt", "cache_breakpoint", "annotations", "citations", "logprobs", "refusal"),
    *("internal", "source", "meta", "_meta", "id", "index", "enable_truncation"),
)
_MOST_DOUBTS = 20
_NO_RESULT = "the log lacks the result of a call that the agent went on from"
_NO_CALL = "a result answers no call, and is kept as a message of the user's"
TAKEN_BACK = "the user took back some turns, which are kept among its steps"
COMPACTED = "its harness shortened the history, and a branch is sent all of it"


def kind_of(part: Any) -> str:
    return first(part, str, "type") or ""


def as_text(value: Any) -> str:
    """Text as it is, and any other value as JSON."""
    return content_text(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def unread(what: str) -> str:
    return f"its {what[:40].replace(';', ',')} content cannot be read"


def part_text(part: Any) -> str | None:
    """None for a part that is not text, such as an image."""
    if not isinstance(part, dict):
        return "" if part is None else as_text(part)
    texts = [part[key] for key in _TEXTS if isinstance(part.get(key), str)]
    return content_text(texts) if texts else None if kind_of(part) else as_text(part)


def read_call(call: Any) -> Call:
    """OpenAI nests the name and arguments under `function`. Inspect has only the name there."""
    own = first(call, dict, "function") or call
    signature = first(call, dict, "extra_content")
    return Call(
        id=as_text(first(call, str | int, "call_id", "tool_call_id", "id") or ""),
        name=first(own, str, "name", "function_name", "function") or "",
        arguments=read_arguments(first(own, object, "arguments", "input", "args", "action")),
        echo={"extra_content": signature} if signature and isinstance(read_arguments(signature), dict) else {},
    )


class Dialogue:
    """Whatever it cannot read becomes a doubt of the transcript, which lowers its fidelity."""

    def __init__(self, kind: str) -> None:
        self.transcript = Transcript(kind, [])
        self._open: dict[str, deque[tuple[Turn, int]]] = {}
        """By id, the calls that have no result yet. An id that a later reply repeats is that reply's."""
        self._chars = 0

    @property
    def last(self) -> Turn | None:
        return self.transcript.turns[-1] if self.transcript.turns else None

    def doubt(self, why: str) -> None:
        if why not in self.transcript.doubts and len(self.transcript.doubts) < _MOST_DOUBTS:
            self.transcript.doubts.append(why)

    def text(self, content: Any) -> str:
        """Of text, a part or a list of parts. A part that is not text leaves its name in its place."""
        parts = content if isinstance(content, list) else [content]
        texts = []
        for part in parts:
            if (text := part_text(part)) is None:
                self.doubt(unread(kind_of(part)))
                text = f"[{kind_of(part)[:40]}: not imported]"
            self._chars += len(text)
            if self._chars > MAX_RECORD_BYTES // 2:
                raise BadInput(f"is an episode of over {MAX_RECORD_BYTES >> 21} MiB")
            texts.append(text)
        return "\n".join(filter(None, texts))

    def hear(self, content: Any, *, system: bool = False) -> None:
        """What the agent was told. Results may be among its parts, as in Anthropic's messages."""
        parts = content if isinstance(content, list) else [content]
        if text := self.text([part for part in parts if not self._took_result(part)]):
            message = Message(role="system" if system else "user", content=text)
            (self.last.followup if self.last else self.transcript.prompt).append(message)

    def begin_reply(self) -> Turn:
        if len(self.transcript.turns) >= 10 * MAX_STEPS:
            raise BadInput(f"has over {10 * MAX_STEPS} steps, and the limit is {MAX_STEPS}")
        self.transcript.turns.append(turn := Turn("", calls=[]))
        self.transcript.interruption, self.transcript.faulted = None, False
        return turn

    def say(self, turn: Turn, content: Any) -> None:
        """Add to a reply. Thoughts, calls, and the results of tools that the provider ran may be among the parts."""
        for part in content if isinstance(content, list) else [content]:
            if kind_of(part) in _THOUGHTS:
                self.think(turn, part)
            elif kind_of(part).endswith("tool_use") or kind_of(part) == "tool_call":
                self.call(turn, call := read_call(part))
                if "result" in part:
                    self.result(call.id, part.get("error") or part["result"], failed=bool(part.get("error")))
            elif not self._took_result(part) and (text := self.text(part)):
                turn.reply += "\n" * bool(turn.reply) + text

    def think(self, turn: Turn, thought: Any) -> None:
        """From text, or from a part or an item that holds text or a summary of it."""
        if isinstance(thought, dict):
            hidden = thought.get("redacted") or thought.get("encrypted_content") or thought.get("data")
            keys = ("summary",) if thought.get("redacted") else ("summary", "content", "thinking", "reasoning", "text")
            texts = [self.text(thought.get(key)) for key in keys]
            if hidden:
                self.doubt(unread("encrypted reasoning"))
        else:
            texts = [self.text(thought)]
        for text in texts:
            if text.strip() and text not in turn.thoughts[-8:]:
                turn.thoughts.append(text)

    def think_aside(self, turn: Turn, message: Any) -> None:
        """Providers put reasoning beside the content under several names, and often under two at once."""
        thought = first(message, str, "reasoning_content", "reasoning", "thinking")
        for part in first(message, list, "thinking_blocks", "reasoning_details") or ():
            if not thought or not first(part, str, "thinking", "text", "summary"):
                self.think(turn, part)
        self.think(turn, thought or first(message, dict, "reasoning", "responses_reasoning_item"))

    def call(self, turn: Turn, call: Call) -> None:
        assert turn.calls is not None
        waiting = self._open.get(call.id)
        if not waiting or waiting[0][0] is not turn:
            waiting = self._open[call.id] = deque()
        waiting.append((turn, len(turn.calls)))
        turn.calls.append(call)

    def awaits(self, call_id: str) -> bool:
        return bool(self._open.get(call_id))

    def result(self, call_id: Any, content: Any, *, failed: bool = False) -> None:
        """With no id, it answers the last reply's first call that has no result."""
        key = "" if call_id is None else as_text(call_id)
        if not self.awaits(key) and (not key or self.awaits("")):
            calls = self.last.calls or () if self.last else ()
            key = "" if key else next((call.id for call in calls if call.result is None), "")
        is_parts = isinstance(content, list) and content and all(map(_is_part, content))
        text = self.text(content if is_parts or content is None or _is_part(content) else as_text(content))
        if not self.awaits(key):
            self.doubt(_NO_CALL)
            self.hear(text)
            return
        turn, position = self._open[key].popleft()
        assert turn.calls
        turn.calls[position] = turn.calls[position].model_copy(update={"result": text, "failed": failed})

    def _took_result(self, part: Any) -> bool:
        if kind_of(part).endswith("tool_result"):
            self.result(part.get("tool_use_id"), part.get("content"), failed=part.get("is_error") is True)
        return kind_of(part).endswith("tool_result")

    def count_tokens(self, turn: Turn, usage: Any) -> None:
        cached = sum(count(usage, f"cache_{use}_input_tokens") for use in ("read", "creation"))
        turn.tokens = count(usage, "completion_tokens", "output_tokens") or turn.tokens
        turn.prompt_tokens = count(usage, "prompt_tokens") or count(usage, "input_tokens") + cached

    def offer(self, tools: Iterable[Any] | None) -> None:
        """Schemas in the shape of OpenAI's two APIs, Anthropic's or Inspect's."""
        for tool in tools or ():
            own = first(tool, dict, "function") or tool
            name, schema = first(own, str, "name"), first(own, dict, "parameters", "input_schema", "inputSchema")
            described = {"name": name, "description": first(own, str, "description"), "parameters": schema}
            described["strict"] = first(own, bool, "strict")
            function = read_arguments({key: value for key, value in described.items() if value is not None})
            if name and isinstance(function, dict) and (schema or kind_of(tool) in ("", "function")):
                self.transcript.tools.append({"type": "function", "function": function})
            else:
                self.doubt(f"its tool {(name or first(tool, str, 'type', 'kind') or '?')[:40]} has no schema")

    def end_examples(self) -> None:
        """All that was said so far belongs to the prompt."""
        for turn in self.transcript.turns:
            calls = turn.calls or []
            self.transcript.prompt += [
                Message(role="assistant", content=turn.whole_reply, tool_calls=[*map(as_tool_call, calls)]),
                *(Message(role="tool", tool_call_id=call.id, content=call.result or "") for call in calls),
                *turn.followup,
            ]
        self.transcript.turns, self._open = [], {}

    def finish(self) -> Transcript:
        transcript = self.transcript
        if any(call.result is None for turn in transcript.turns[:-1] for call in turn.calls or ()):
            self.doubt(_NO_RESULT)
        later = (turn.followup for turn in transcript.turns)
        transcript.instruction = next(filter(None, map(stated_task, (transcript.prompt, *later))), "")
        return transcript

    def finish_as_text(self) -> Transcript:
        """For an agent that writes its commands into its replies, and reads their outputs as the user's messages."""
        transcript = self.finish()
        for turn in transcript.turns:
            if turn.followup:
                turn.added = [Message(role="assistant", content=turn.reply), *turn.followup]
                turn.output = "\n\n".join(message.content for message in turn.followup)
            turn.calls, turn.followup = None, []
        return transcript


def _is_part(value: Any) -> bool:
    """A tool's own data may have a `type` too, and is then kept as JSON."""
    kind = kind_of(value).removeprefix("input_").removeprefix("output_")
    if kind == "text":
        return isinstance(value.get("text"), str) and value.keys() <= {"type", "text", *_BESIDE_TEXT}
    media = ("image", "image_url", "audio", "video", "document", "file", "computer_screenshot")
    return kind in media and bool(value.keys() & {*media, "source", "data", "file_id", "file_data", "image_urls"})
