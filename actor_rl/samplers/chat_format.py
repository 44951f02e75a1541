"""A conversation as the text that a model reads."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from replay.actions.text_calls import CLOSING_TAG, OPENING_TAG, with_calls_read
from replay.actions.tool_calls import as_tool_call
from replay.endpoints.dialects import as_template_turn, with_thinking_apart
from replay.errors import BadInput
from replay.protocols import Reply
from replay.records import Call, Message, Tool

_STAND_IN = "\ue000{}\ue001"
_EMPTY_THINKING = r"<think>\s*</think>\s*"
# A template that finds no thinking in a stand-in may put an empty block before it.
_STAND_INS = re.compile(f"(?:{_EMPTY_THINKING})?" + _STAND_IN.format(r"(\d+)"))
_PIECE = re.compile(r"<[^<>\s]+>|\w+|.", re.DOTALL)
_THINK = ("<think>", "</think>")
_THINKING_FIELD = re.compile(r"reasoning_content|message\.thinking")
_HARMONY_ANSWER = "<|channel|>final<|message|>"
_OTHER_MARKS = (
    ("<|channel|>analysis<|message|>", f"<|end|><|start|>assistant{_HARMONY_ANSWER}"),
    ("<|channel>thought", "<channel|>"),
    ("[THINK]", "[/THINK]"),
)
"""How gpt-oss, Gemma 4 and Mistral open and close their thinking."""
Turn = dict[str, Any]
_ASKED: Turn = {"role": "user", "content": "?"}
_PROBE_CALL = Call(id="abcdefghi", name="probe", arguments={"number": 7})
_PROBE_TOOL: Tool = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "A probe.",
        "parameters": {"type": "object", "properties": {"number": {"type": "integer", "description": "Any."}}},
    },
}


class ChatFormat:
    """With `verbatim`, earlier replies stay as they were sampled. Qwen's template would drop their thinking."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, thinking: bool | None, *, verbatim: bool = False) -> None:
        self._tokenizer, self._verbatim = tokenizer, verbatim
        self._options = {} if thinking is None else {"enable_thinking": thinking}
        if verbatim and thinking is not False and self._marks != _THINK:
            raise BadInput(
                f"this model opens its thinking with {self._marks[0]}, and only <think> blocks can be kept in the "
                "history. Set actor.keep_thinking=false."
            )

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> str:
        """Up to where the next reply begins."""
        as_written = bool(tools) and self._calls_are_text
        chat = [_for_template(message, as_written=as_written) for message in messages]
        if not self._verbatim:
            return self._apply(chat, tools)
        # The template is given stand-ins, so that it finds nothing to rewrite.
        text = self._apply([turn | {"content": _STAND_IN.format(index)} for index, turn in enumerate(chat)], tools)
        contents = [self._as_sampled(t["content"]) if t["role"] == "assistant" else t["content"] for t in chat]
        return _STAND_INS.sub(lambda match: contents[int(match[1])], text)

    def write(self, reply: Message, tools: Sequence[Tool] = ()) -> str:
        """What the model would have to sample to give this reply, with whatever the template puts after it."""
        turn = _for_template(reply, as_written=bool(tools) and self._calls_are_text)
        if _THINKING_FIELD.search(str(self._tokenizer.chat_template)):
            turn = with_thinking_apart(turn)
        whole = self._apply([_ASKED, turn], tools, asks=False)
        # By whole tags and words, or <tool_call> and <think> would share their first two characters.
        pieces, asking = (_PIECE.findall(text) for text in (whole, self._apply([_ASKED], tools)))
        return "".join(pieces[len(commonprefix([pieces, asking])) :])

    def read(self, prompt: str, sampled: str) -> str:
        """The reply that `sampled` is after `prompt`. Its thinking has <think> tags, whatever the model writes."""
        opening, closing = self._marks
        opened = re.search(re.escape(opening) + r"\s*\Z", prompt[-100:])
        text = opened[0] + sampled if opened else sampled
        if self._marks == _THINK or not text.lstrip().startswith(opening):
            return text.removeprefix(_HARMONY_ANSWER)
        thinking, closed, answer = text.lstrip().removeprefix(opening).partition(closing)
        return f"<think>{thinking}" + (f"</think>\n\n{answer}" if closed else "")

    @property
    def drops_empty_thinking(self) -> bool:
        """Whether a new reply follows an empty <think> block that the template leaves out of old ones."""
        return bool(re.fullmatch(_EMPTY_THINKING, self._lead_in)) and not re.search(rf"{_EMPTY_THINKING}\Z", self._old)

    def _as_sampled(self, reply: str) -> str:
        opened = re.search(r"<think>\s*\Z", self._lead_in)
        return self._lead_in + (reply.removeprefix(opened[0]) if opened else reply)

    @cached_property
    def _marks(self) -> tuple[str, str]:
        template = str(self._tokenizer.chat_template)
        return next((marks for marks in _OTHER_MARKS if marks[0] in template), _THINK)

    @cached_property
    def _old(self) -> str:
        """A conversation up to an earlier reply."""
        mark = _STAND_IN.format(0)
        return self._apply([_ASKED, {"role": "assistant", "content": mark}, _ASKED]).partition(mark)[0]

    @cached_property
    def _lead_in(self) -> str:
        """What the template puts before a new reply, such as an open or an empty <think> block."""
        old, new = re.sub(rf"{_EMPTY_THINKING}\Z", "", self._old), self._apply([_ASKED])
        return new.removeprefix(old) if new.startswith(old) else ""

    @cached_property
    def _calls_are_text(self) -> bool:
        """Whether a reply with calls can stay in the history as it was sampled. Refuses calls that cannot be read."""
        call = as_tool_call(_PROBE_CALL)
        result = {"role": "tool", "tool_call_id": call.id, "content": "!"}
        asking = _for_template(Message(role="assistant", content="", tool_calls=[call]), as_written=False)
        try:
            text = self._apply([_ASKED, asking, result], [_PROBE_TOOL])
        except (TemplateError, TypeError):
            text = ""
        written = OPENING_TAG + text.rpartition(OPENING_TAG)[2].partition(CLOSING_TAG)[0] + CLOSING_TAG
        if with_calls_read(Reply(written, 0), [_PROBE_TOOL]).calls != [_PROBE_CALL.model_copy(update={"id": ""})]:
            raise BadInput(
                "this model's chat template has no tool calls in a form that can be read here. "
                "Give --set actor.action_format=text, or serve the model and give --actor-url."
            )
        with suppress(TemplateError):
            return self._apply([_ASKED, {"role": "assistant", "content": written}, result], [_PROBE_TOOL]) == text
        return False

    def _apply(self, chat: Sequence[Turn], tools: Sequence[Tool] = (), *, asks: bool = True) -> str:
        text: str = self._tokenizer.apply_chat_template(
            list(chat), tools=list(tools) or None, tokenize=False, add_generation_prompt=asks, **self._options
        )
        return text


def _for_template(message: Message, *, as_written: bool) -> Turn:
    if as_written and message.written:
        return {"role": message.role, "content": message.written}
    return as_template_turn(message)
