"""One BFCL task, in a worker under BFCL's own interpreter.

The package keeps its instances in module globals for ever. Each episode has a process of its own, which clears them.
"""

import importlib
import inspect
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from bfcl_eval.constants.default_prompts import DEFAULT_USER_PROMPT_FOR_ADDITIONAL_FUNCTION_FC, MAXIMUM_STEP_LIMIT
from bfcl_eval.constants.executable_backend_config import CLASS_FILE_PATH_MAPPING
from bfcl_eval.eval_checker.multi_turn_eval.multi_turn_checker import multi_turn_checker
from bfcl_eval.eval_checker.multi_turn_eval.multi_turn_utils import execute_multi_turn_func_call

from replay.worlds.bfcl.call_text import as_python, harmless
from replay.worlds.bfcl.task_ids import category_of
from replay.worlds.processes.serving import Message
from replay.worlds.tools.worker import Arguments, Made, Refused, Session, require_object


def prepare(_: object) -> Callable[[Message], Session]:
    for api, module in CLASS_FILE_PATH_MAPPING.items():
        if not api.startswith(("WebSearch", "Memory")):  # Those are for other categories.
            importlib.import_module(module)
    return BfclSession


class BfclSession(Session):
    def __init__(self, entry: Message) -> None:
        self._entry, long = entry, "long_context" in entry["id"]
        apis = execute_multi_turn_func_call(
            [], entry["initial_config"], entry["involved_classes"], "live", entry["id"], long
        )[1]
        members = (member for api in apis.values() for member in inspect.getmembers(api, inspect.ismethod))
        self._methods = {name: method for name, method in members if not name.startswith("_")}
        self._turns: list[list[str]] = []
        """The calls of each turn in which the actor has taken a step."""
        self._step: list[str] = []
        self._steps_in_turn = self._checks = 0

    def call(self, name: str, arguments: Arguments) -> str:
        """As in BFCL, a tool that is being held back can be called all the same."""
        given = require_object(name, arguments)
        self._step.append(as_python(*harmless(name, given, self._methods)))
        if name not in self._methods:
            raise Refused(f"name {name!r} is not defined")
        result = self._methods[name](**given)
        if isinstance(result, dict):
            with suppress(TypeError, ValueError):
                return json.dumps(result)
        return str(result)

    def describe(self, error: BaseException) -> str:
        return f"Error during execution: {error}"

    def after_step(self, answer: str, made: Sequence[Made]) -> Message:
        self._turns += [[]] if not self._steps_in_turn else []
        self._turns[-1] += self._step
        self._step, self._steps_in_turn = [], self._steps_in_turn + 1 if made else 0
        if made:
            return {"ending": "turns" if self._steps_in_turn > MAXIMUM_STEP_LIMIT else None}
        if len(self._turns) == len(self._entry["question"]):
            return {"ending": "completed"}
        more_tools = [{"role": "user", "content": DEFAULT_USER_PROMPT_FOR_ADDITIONAL_FUNCTION_FC}]
        return {"ending": None, "followup": self._entry["question"][len(self._turns)] or more_tools}

    def check(self) -> Message:
        """The score is the share of the turns before the first that is wrong or was not reached."""
        truth, right = self._entry["ground_truth"], 0

        def expected() -> Iterator[list[str]]:
            nonlocal right
            for turn in truth[: len(self._turns)]:
                yield turn
                right += 1  # The checker asks for the next turn only if this one was right.

        self._checks += 1
        played: list[Any] = [[calls] if calls else [] for calls in self._turns]
        multi_turn_checker(played, expected(), self._entry, category_of(self._entry["id"]), f"check{self._checks}")
        return {"passed": right == len(truth), "score": right / len(truth)}
