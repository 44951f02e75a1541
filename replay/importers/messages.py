"""The chat of an agent that writes code, and where in it the real task begins."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from replay.actions.code import extract_code
from replay.endpoints.dialects import reply_text
from replay.importers.bodies import read_request
from replay.importers.harness.output_wrapper import is_unclosed, unwrap
from replay.importers.instruction import marked_issue
from replay.importers.transcript import Transcript, Turn
from replay.records import Message

_ACTUAL_TASK = re.compile(r"solve the (actual|real) task", re.IGNORECASE)
_TASK = re.compile(r"^[#* \t]*Task\**:\**[ \t]*\n?(.+(?:\n.+)*)", re.MULTILINE)
_FENCED = re.compile(r"```.*?```", re.DOTALL)
_GOES_ON = "replies follow a completed task, so its first steps may be a worked example"
_RESTATED = "a later message may set the real task, so its first steps may be a worked example"
CALLS_TOOLS = "the agent acts through tool calls, and in AppWorld a branch can only continue one that writes code"


def read_conversation(kind: str, raw: Sequence[Any], prompt_length: int = 0, instruction: str = "") -> Transcript:
    messages = (asked := read_request({"messages": raw})).messages
    begins, doubts = (prompt_length, []) if prompt_length else _task_statement(messages, instruction)
    starts = [index for index, message in enumerate(messages) if message.role == "assistant" and index >= begins]
    turns = [
        Turn(reply_text(messages[start].echo | {"content": messages[start].content}), added=messages[start:end])
        for start, end in itertools.pairwise([*starts, len(messages)])
    ]
    prompt = messages[: starts[0]] if starts else messages
    return Transcript(kind, turns, prompt, instruction=find_instruction(prompt), doubts=[*doubts, *asked.doubts])


def find_instruction(prompt: Sequence[Message]) -> str:
    """The last `Task:` after the worked examples, or else the issue in the last user message, or all of that."""
    ending = [message.content for message in itertools.takewhile(lambda m: m.role != "assistant", reversed(prompt))]
    stated = next((found[-1] for text in ending if (found := _TASK.findall(text))), None)
    return (stated or (marked_issue(ending[0]) or ending[0] if ending else "")).strip()


@dataclass
class _Stretch:
    """What has happened since a message that may have set the real task."""

    begins: int = 0
    task: str = ""
    settled: bool = False
    """Whether it is the known instruction, or follows a completed example."""
    told: str = ""
    """What the agent was told before it acted."""
    acted: bool = False
    fences: bool = False
    wrapped: bool = False
    completed: bool = False
    """Whether its last code completed the task."""
    doubts: list[str] = field(default_factory=list)

    def add_reply(self, reply: str) -> None:
        self.doubts += [_GOES_ON] * self.completed
        code = extract_code(reply, "python_or_reply")
        # Of an agent that writes blocks, a reply without one only speaks of code.
        if "```" in reply or (not self.fences and "apis." in code):
            self.acted, self.fences, self.completed = True, "```" in reply, "complete_task(" in code


def _task_statement(messages: Sequence[Message], instruction: str) -> tuple[int, list[str]]:
    """The index of the message that sets the real task, and the doubts about it.

    Replies before it are worked examples, or small talk.
    """
    now, found = _Stretch(), False
    for index, message in enumerate(messages):
        if message.role == "assistant":
            now.add_reply(message.content)
            continue
        unprompted = index > 0 and messages[index - 1].role != "assistant"
        now.completed = now.completed and (unprompted or "Execution failed" not in message.content)
        is_output = unwrap(message.content)[0] != ""
        prose = "" if now.acted and is_unclosed(message.content) else _FENCED.sub("", message.content)
        task = "".join(_TASK.findall(prose)[-1:]).strip().partition("\n")[0]
        answered = any(later.role == "assistant" for later in messages[index + 1 : index + 9])
        announced = answered and not is_output and bool(_ACTUAL_TASK.search(prose))
        is_it = not found and bool(instruction) and instruction in prose
        new_task = not found and task not in ("", now.task)
        if now.completed:
            # An episode ends when its task is completed, so what is said to the agent after that is the next task.
            said = not found and answered and not is_output and (unprompted or now.wrapped)
            begins = is_it or announced or new_task or said
        elif not now.acted:
            begins = is_it or announced or new_task
        elif now.settled or is_output:
            begins = False
        else:
            # An example may break off. To be told from a nudge, what follows it must state another task.
            begins = is_it or (new_task and task not in now.told and (unprompted or announced))
            now.doubts += [_RESTATED] * ((announced and unprompted) or (new_task and now.wrapped))
        if begins:
            found = found or is_it
            now = _Stretch(index, task, settled=found or now.completed or now.settled, told=now.told)
        now.told += "" if now.acted else f"{prose}\n"
        now.wrapped = now.wrapped or (now.acted and is_output)
    return now.begins, list(dict.fromkeys(now.doubts))
