"""Makes steps of a program's requests. A call's result, and what the user said, show only in a later request."""

from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

from replay.actions.thinking import strip_thinking
from replay.actions.tool_calls import read_arguments, tool_step
from replay.importers.bodies import read_request
from replay.programs.routes.route import Body
from replay.records import Message, Step, Tool


class Transcript:
    def __init__(self, prefix: Sequence[Step], requests: Sequence[Body]) -> None:
        """`requests` are those of the prefix."""
        self.steps, self._first, self._requests = list(prefix), len(prefix), requests
        self._tools = read_request(requests[-1]).tools if requests else None
        self._last: list[Message] = []
        self._marks: dict[int, tuple[int, list[Message]]] = {}
        self._replies = [*map(_gist, prefix)]
        self._continued: set[int] = set()
        self._fields: dict[str, Any] = {}

    def hear(self, messages: list[Message], tools: list[Tool]) -> int | None:
        """Take in the next step's request. Returns the step whose conversation it continues, if any."""
        spoken = [message for message in messages if message.role != "system"]
        last_reply = max((n for n, message in enumerate(spoken) if message.role == "assistant"), default=-1)
        parent = self._parent(spoken, last_reply)
        answered = len(self.steps) - 1 if parent is None else parent
        if answered >= self._first and answered not in self._continued:
            self._answer(answered, spoken[last_reply + 1 :], is_parent=parent is not None)
        self._continued |= set() if parent is None else {parent}
        rewritten = not (parent == len(self.steps) - 1 >= self._first and self._only_adds(messages))
        self._fields = {"saw": messages if rewritten else None, "tools": None if tools == self._tools else tools}
        self._marks[len(self.steps)] = _mark(spoken)
        self._last, self._tools = messages, tools
        return parent

    @property
    def is_rewritten(self) -> bool:
        """Whether the request is anything but the one before, with that step's reply and results."""
        return self._fields["saw"] is not None

    def add(self, step: Step) -> None:
        self.steps.append(step.model_copy(update=self._fields))
        self._replies.append(_gist(step))

    def _parent(self, spoken: Sequence[Message], last_reply: int) -> int | None:
        if last_reply < 0:
            return None
        latest_first = sorted(range(len(self.steps)), key=lambda n: (n in self._continued, -n))
        ids = [call.id for call in spoken[last_reply].tool_calls]
        said = _gist(spoken[last_reply])
        quoted = [n for n in latest_first if self._replies[n] == said]
        exactly = [n for n in quoted if [call.id for call in self.steps[n].calls or ()] == ids]
        # Some servers give every reply the same ids. And some frameworks word a reply anew, but keep what came before.
        longest_first = sorted(self._marks, key=lambda n: (-self._marks[n][0], -n))
        extended = (n for n in quoted or longest_first if self._extends(spoken[:last_reply], n))
        return exactly[0] if len(exactly) == 1 else next(extended, next(iter(exactly or quoted), None))

    def _extends(self, spoken: Sequence[Message], step_id: int) -> bool:
        if step_id not in self._marks:
            messages = read_request(self._requests[step_id]).messages
            self._marks[step_id] = _mark([message for message in messages if message.role != "system"])
        return self._marks[step_id] == _mark(spoken[: self._marks[step_id][0]])

    def _answer(self, step_id: int, after_reply: Sequence[Message], *, is_parent: bool) -> None:
        step = self.steps[step_id]
        results = [message for message in after_reply if message.role == "tool"] if is_parent else []
        by_id = {result.tool_call_id: result for result in results}
        calls = list(step.calls or ())
        for place, call in enumerate(calls):
            if result := by_id.get(call.id) or (results[place] if len(results) == len(calls) else None):
                calls[place] = call.model_copy(update={"result": result.content})
        said = [message for message in after_reply if message.role == "user"]
        if not is_parent:  # A curator reads only what is new. Some programs put all their history into one message.
            said = [_less(message, self._last[-1:]) for message in said if message not in self._last]
        answered = tool_step(step.reply, calls, followup=said)
        self.steps[step_id] = step.model_copy(update={key: getattr(answered, key) for key in answered.model_fields_set})

    def _only_adds(self, messages: Sequence[Message]) -> bool:
        step, length = self.steps[-1], len(self._last)
        if len(messages) <= length or messages[:length] != self._last or _gist(messages[length]) != self._replies[-1]:
            return False
        results = [Message(role="tool", tool_call_id=call.id, content=call.result or "") for call in step.calls or ()]
        same_text = strip_thinking(messages[length].content) == strip_thinking(step.reply)
        return same_text and list(messages[length + 1 :]) == [*results, *step.followup]


def _gist(reply: Step | Message) -> object:
    """What stays the same when a program gives a reply back: its calls, or else its text."""
    if isinstance(reply, Step):
        return [(call.name, call.arguments) for call in reply.calls or ()] or strip_thinking(reply.reply)
    calls = [(call.function.name, read_arguments(call.function.arguments)) for call in reply.tool_calls]
    return (calls or strip_thinking(reply.content)) if reply.role == "assistant" else None


def _mark(spoken: Sequence[Message]) -> tuple[int, list[Message]]:
    """What tells one request from another: how many messages follow its system prompt, the first and the last."""
    return len(spoken), [*spoken[:1], *spoken[-1:]]


def _less(message: Message, before: Sequence[Message]) -> Message:
    """Without the whole lines that it begins with, and that the message `before` began with too."""
    shared = commonprefix([message.content, "".join(one.content for one in before) + "\n"]).rfind("\n") + 1
    return message.model_copy(update={"content": message.content[shared:]})
