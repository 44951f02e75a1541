"""The verifier's process. It is given a task and the changes to its databases, and never runs actor code."""

import json
import os
import sqlite3
from pathlib import Path
from typing import Any

from appworld.evaluator import evaluate_task

from .internals import tables, verdicts
from .internals.layout import APPS, freeze_clock

# The changes come from a process that ran actor code, so they may do nothing but change rows.
_CHANGING = ("INSERT", "UPDATE", "DELETE", "CREATE", "DROP")

Message = dict[str, Any]


class Role:
    native_threads = False

    def __init__(self) -> None:
        self._task_id = ""
        self._bases: list[tables.Base] = []
        self._ends: dict[str, sqlite3.Connection] = {}

    def warm(self) -> None:
        tables.warm_models()
        self._bases = [tables.Base(tables.START), tables.Base(tables.END)]
        self._bases[1].warm()
        verdicts.warm_tests()
        freeze_clock()

    def pause(self) -> None:
        pass

    def answer(self, request: Message) -> Message:
        if request["op"] == "open":
            return {"reusable": self._open(request["task_id"])}
        try:
            return self._judge(json.loads(request["state"]))
        except OSError:
            raise
        except Exception as error:
            # Only the type: the verifier's messages hold expected values.
            return {"crash": type(error).__name__}

    def _open(self, task_id: str) -> bool:
        """Returns whether this process can go on to another task afterwards."""
        if self._task_id:
            for base in self._bases:
                base.release(self._task_id)
            verdicts.forget_task()
        self._task_id = task_id
        whole = [base.adopt(task_id, undoably=True) for base in self._bases]
        verdicts.load_for_judging(task_id)
        for app in APPS:
            tables.hold_open(tables.engine_of(task_id, app))
            self._ends[app] = tables.connection(task_id, app)
            self._ends[app].execute("SAVEPOINT start")
        return all(whole)

    def _judge(self, state: Message) -> Message:
        """The driver discards this process after a crash, so only a clean verdict has to leave it as it was."""
        for app, changes in state["changes"].items():
            for statement, parameters, many in changes:
                if not statement.lstrip().upper().startswith(_CHANGING):
                    raise ValueError(statement)
                (self._ends[app].executemany if many else self._ends[app].execute)(statement, parameters)

        folder = Path("experiments", "outputs", str(os.getpid()))
        with verdicts.saved_hashes(folder, self._task_id, state["hashes"]) as experiment:
            tests = evaluate_task(self._task_id, experiment, suppress_errors=True, save_report=False)
        if isinstance(tests, tuple):  # ACE's fork of AppWorld returns the report too.
            tests = tests[0]

        verdict = {"passed": tests.success, "score": tests.pass_count / tests.num_tests}
        try:
            for end in self._ends.values():
                end.execute("ROLLBACK TO start")
        except sqlite3.Error:  # The verifier has committed, past the ORM.
            return verdict | {"spent": True}
        return verdict
