"""The process in which actor code runs: one world, with no ground truth."""

import traceback
from contextlib import suppress
from json import dumps
from typing import Any, BinaryIO

from . import confinement
from .immortal import make_immortal
from .internals import tables
from .internals.deferring import deferred
from .internals.layout import APPS, freeze_clock
from .internals.world import QuietWorld, Validators, warm_apis, warm_completion, warm_shell
from .memory import MemoryCap, open_sizes
from .watch import Watch

Message = dict[str, Any]


class Role:
    native_threads = False

    _world: Any
    _cap: MemoryCap
    _watch: Watch
    _validators: Validators
    _base: tables.Base

    def __init__(self) -> None:
        self._opened: dict[str, int] = {}
        self._serving = self._done = False
        self._output_chars = 0

    def warm(self) -> None:
        tables.warm_models()
        self._watch, self._validators = Watch(), Validators()
        warm_apis()
        warm_shell()
        self._base = tables.Base(tables.END)
        self._base.warm()
        warm_completion(self._base)
        with suppress(OSError):
            confinement.prepare(confinement.landlock_version())
        freeze_clock()
        make_immortal()

    def pause(self) -> None:
        if self._serving:
            self._world.requester.client.__exit__(None, None, None)
            self._serving = False
        deferred.catch_up()

    def answer(self, request: Message) -> Message:
        if request["op"] == "open":
            with open_sizes() as sizes:
                if request["landlock"]:
                    confinement.confine(**request["landlock"])
                return self._open(request["task_id"], request["data"], request["settings"], sizes)
        return self._execute(request["code"]) if request["op"] == "execute" else self._state()

    def _open(self, task_id: str, data: str, settings: Message, sizes: BinaryIO | None) -> Message:
        self._world = QuietWorld(
            task_id,
            self._base,
            load_ground_truth=False,
            random_seed=settings["random_seed"],
            timeout_seconds=settings["step_timeout"],
            **settings["arguments"],
        )
        self._serving, self._output_chars = True, settings["output_chars"]
        self._opened = self._change_counts()
        self._cap = MemoryCap(settings["memory_mb"], sizes)
        self._world.shell.ast_transformers.append(self._cap)
        self._watch.install(task_id, data, self._world.requester.client)
        return {}

    def _execute(self, code: str) -> Message:
        world = self._world
        if not self._serving:
            world.requester.client.__enter__()
            self._serving = True
        before = self._change_counts()

        self._watch.read(code)
        world.shell.last_execution_result = None
        self._watch.stepping = True
        try:
            output = world.execute(code)
            error = getattr(world.shell.last_execution_result, "error_in_exec", None)
        except BaseException as escaped:
            # KeyboardInterrupt and its like pass through AppWorld, and leave its safety guard on.
            world.safety_guard.disable()
            output = "Execution failed. Traceback:\n" + traceback.format_exception_only(escaped)[-1]
            error = escaped
        finally:
            self._watch.stepping = False

        if self._cap.exceeded(error):
            return {"output": "", "ending": "memory", "flags": sorted(self._watch.flags)}
        written = {app for app, count in self._change_counts().items() if count != before[app]}
        for app in written:
            self._validators.mark(app, tables.changes(world.task_id, app)[before[app] :])
        # Only a write to the supervisor app can change the answer.
        if "supervisor" in written:
            self._done = world.task_completed()
        if len(output) > self._output_chars:
            output = f"{output[: self._output_chars]}\n[cut: {len(output)} characters in all]"
        return {
            "output": output.encode(errors="backslashreplace").decode(),
            "ending": "completed" if self._done else None,
            "failed": output.startswith("Execution failed."),
            "wrote": bool(written - {"supervisor"}),
            "flags": sorted(self._watch.flags),
        }

    def _change_counts(self) -> dict[str, int]:
        return {app: len(tables.changes(self._world.task_id, app)) for app in APPS}

    def _state(self) -> Message:
        task_id = self._world.task_id
        changes = {app: tables.changes(task_id, app)[count:] for app, count in self._opened.items()}
        hashes = {app: dict(counts) for app, counts in tables.model_hashes(task_id).items() if counts}
        # The standard json keeps an infinite amount, which AppWorld's own files turn into null.
        return {"state": dumps({"changes": {app: new for app, new in changes.items() if new}, "hashes": hashes})}
