"""What the soak plays in each world, with a chat model that depends on nothing but its request."""

import json
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.rig import Raw, completion, sloppy_solver
from benchmarks.soak import till
from curator.starter.program import solution
from curator.starter.tasks import StarterTask, starter_tasks


@dataclass(frozen=True)
class Part:
    """Without a hint, `model` fails four episodes in five."""

    name: str
    share: float
    task_ids: Sequence[str]
    flags: Sequence[str]
    model: Callable[[dict[str, Any]], str | Raw]
    broken_reply: Raw


def parts() -> list[Part]:
    tasks = [task for task in starter_tasks(0) if task.id.startswith(("alarms-01", "alarms-02", "alarms-03"))]
    alarms = [task.id for task in tasks]
    tills = [str(task["id"]) for task in till.Till.tasks()]
    return [
        Part("appworld", 0.1, alarms, ["--appworld-root", "starter"], sloppy_solver(tasks, _code), completion("")),
        # An agent that calls tools may end its turn without a word, so an empty reply is no fault here.
        Part("tool_world", 0.9, tills, ["--world", f"{till.__file__}:Till"], _cashier, completion("Do", "aborted")),
    ]


def _code(task: StarterTask) -> list[str]:
    """Short, but its output and verdict show a lost variable, a lost random state or a repeated write."""
    login, *_, finish = solution(task)
    write = 'made = apis.phone.create_alarm(access_token=token, time="01:00")["alarm_id"]\nprint(made, random.random())'
    undo = f"apis.phone.delete_alarm(access_token=token, alarm_id=made)\nanswer = {task.answer(task.scenario.right)!r}"
    return [login, write, undo, finish]


def _cashier(request: dict[str, Any]) -> str | Raw:
    """It takes 1, then the price, and answers. As a curator it picks one of the last two steps."""
    messages, rng = request["messages"], random.Random(request["seed"])
    if not request.get("tools"):
        return json.dumps({"step_id": rng.choice((1, 2, 2)), "repair_hint": "Say that it is done."})
    turn = sum(message["role"] == "assistant" for message in messages)
    said = [message["content"] for message in messages if message["role"] == "user"]
    if turn < 2:
        amount = int(said[0].split()[1].rstrip(".")) if turn else 1
        function = {"name": "take", "arguments": json.dumps({"amount": amount})}
        return completion(None, "tool_calls", tool_calls=[{"id": f"c{turn}", "type": "function", "function": function}])
    return "Done." if rng.random() < (0.9 if "Guidance:" in said[-1] else 0.2) else "No idea."
