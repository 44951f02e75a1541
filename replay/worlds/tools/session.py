"""An instance of a user's class, in its worker process."""

import asyncio
import copy
import inspect
import io
import json
import os
import socket
import sys
import threading
from collections.abc import Sequence
from typing import Any

import cloudpickle
from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from replay.actions.tool_calls import as_tool_call
from replay.records import Call, Tool
from replay.worlds.processes.serving import Message
from replay.worlds.tools.definition import Definition, define
from replay.worlds.tools.given_schemas import read_schemas
from replay.worlds.tools.shared_state import find_shared_state
from replay.worlds.tools.watch.holdings import descriptors, holdings, is_state_file
from replay.worlds.tools.watch.searches import hide_searches
from replay.worlds.tools.watch.system_calls import report_to
from replay.worlds.tools.worker import Arguments, Made, Refused, Session, require_object
from replay.worlds.tools.world_class import unpack_live
from replay.worlds.verdicts import verdict_fields


def prepare(world: Message) -> "_Opener":
    sys.path[:] = world["path"]
    opener = _Opener(world)
    if not world["late"]:
        opener.load()
    return opener


class _Opener:
    _definition: Definition

    def __init__(self, world: Message) -> None:
        self._world, self._found = world, Message()
        self._blind = ""
        with socket.socket(fileno=world["watcher"]) as watcher:
            try:
                report_to(watcher)
            except OSError as error:
                self._blind = str(error)
            else:
                hide_searches()
        TypeAdapter(int)  # Pydantic looks for its plugins once, and not in each worker that imports the world.

    def load(self) -> Message:
        """Import the world, once. Returns what that left open."""
        if not self._found:
            world, ours = self._world, descriptors()
            unpack_live(world["name"], world["packed"])
            self._definition = define(world["name"], world["folder"])
            if self._definition.data_hash != world["data"]:
                title = self._definition.world.__name__
                raise ValueError(f"{title}.tasks() gives other tasks each time. Seed what is random in it.")
            _ = self._definition.check_parameters  # Once, and not in every fork.
            self._found = holdings(ours) | {"blind": self._blind}
        return self._found

    def __call__(self, task_id: str) -> Session:
        return OwnSession(self._definition, task_id)


class OwnSession(Session):
    def __init__(self, definition: Definition, task_id: str) -> None:
        self._definition, self._task_id = definition, task_id
        fields = definition.fields[task_id]
        self._later = fields.instruction[1:]
        self._last_text = ""
        self._loop: asyncio.AbstractEventLoop | None = None
        self.instance = definition.world(copy.deepcopy(definition.tasks[task_id]))
        self._given = read_schemas(self._finished(self.instance.tools())) if definition.gives_schemas else {}
        if definition.gives_schemas and not self._given:
            raise ValueError("tools() gives no tool")
        if twice := self._given.keys() & definition.tools.keys():
            raise ValueError(f"{min(twice)} is both a method with @curator.tool and a schema from tools()")
        self._steps: list[tuple[str, Sequence[Made]]] = []

    def tools(self) -> list[Tool]:
        methods = [tool.schema for tool in self._definition.tools.values()]
        return [*methods, *self._given.values()] if self._given else []

    def call(self, name: str, arguments: Arguments) -> str:
        given, tools = require_object(name, arguments), self._definition.tools
        if name in tools:
            result = self._finished(getattr(self.instance, name)(**tools[name].read(given)))
        elif name in self._given:
            result = self._finished(self.instance.call(name, copy.deepcopy(given)))
        else:
            raise Refused(f"there is no tool {name!r}. The tools are: {', '.join([*tools, *self._given])}")
        if isinstance(result, str):
            return result
        return json.dumps(to_jsonable_python(result, fallback=str), ensure_ascii=False)

    def after_step(self, answer: str, made: Sequence[Made]) -> Message:
        self._last_text = answer or self._last_text
        if "messages" in self._definition.check_parameters:
            self._steps.append((answer, copy.deepcopy(made)))  # A tool may keep an argument, and change it later.
        if made or not self._later:
            return {"ending": None if made else "completed"}
        return {"ending": None, "followup": [{"role": "user", "content": self._later.pop(0)}]}

    def check(self) -> Message:
        parameters = self._definition.check_parameters
        if "messages" not in parameters:
            given = self.instance.check(self._last_text)
        else:
            reply = dict.fromkeys([name for name in parameters if name != "messages"][:1], self._last_text)
            given = self.instance.check(**reply, messages=self._conversation())
        return verdict_fields(self._finished(given))

    def _conversation(self) -> list[Message]:
        """It holds no hint, so that a judge treats HINT and BASE alike."""
        fields = self._definition.fields[self._task_id]
        users: list[Message] = [{"role": "user", "content": text} for text in fields.instruction]
        messages: list[Message] = [{"role": "system", "content": fields.system}] if fields.system else []
        messages.append(users.pop(0))
        for answer, made in self._steps:
            messages += _as_messages(answer, made, len(messages))
            if users and not made:
                messages.append(users.pop(0))
        return messages

    def can_fork(self) -> bool:
        """A fork would share open files with its parent, and lack its threads."""
        if self._loop or threading.active_count() > 1 or any(map(is_state_file, descriptors())):
            return False
        _StateWalker(io.BytesIO()).dump(self.instance)  # It raises at a connection, a lock or a path.
        return True

    def examine(self, calls: list[tuple[str, Arguments]]) -> list[str]:
        return find_shared_state(self._definition.world, lambda: OwnSession(self._definition, self._task_id), calls)

    def _finished(self, result: Any) -> Any:
        if not inspect.isawaitable(result):
            return result
        self._loop = self._loop or asyncio.new_event_loop()
        running = asyncio.ensure_future(result, loop=self._loop)
        try:
            return self._loop.run_until_complete(running)
        finally:
            running.cancel()  # A call that ran out of time must not go on during the next.


def _as_messages(answer: str, made: Sequence[Made], place: int) -> list[Message]:
    """One step in OpenAI's shape. `place` is that of its first message in the conversation."""
    calls = [
        Call(id=f"call_{place + number}", name=name, arguments=arguments, result=result)
        for number, (name, arguments, result) in enumerate(made)
    ]
    asked = {"tool_calls": [as_tool_call(call).model_dump() for call in calls]} if calls else {}
    results = ({"role": "tool", "tool_call_id": call.id, "content": call.result} for call in calls)
    return [{"role": "assistant", "content": answer, **asked}, *results]


class _StateWalker(cloudpickle.Pickler):  # type: ignore[misc]
    def persistent_id(self, value: object) -> str | None:
        opened = isinstance(value, io.IOBase) and not isinstance(value, io.StringIO | io.BytesIO)
        if opened or isinstance(value, os.PathLike):
            raise TypeError("part of its state is in a file")
        return "code" if inspect.isclass(value) or inspect.isfunction(value) else None
