"""The engine of every tool world. Each episode has a process of its own, so no state in memory can leak."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Protocol

from pydantic import JsonValue

from replay.errors import TaskFault
from replay.protocols import Task, closed_after
from replay.records import FAILED, Verdict
from replay.settings.engines import EngineSettings
from replay.worlds.processes.engine import ProcessEngine
from replay.worlds.processes.fork_server import ForkServer
from replay.worlds.processes.process import Message
from replay.worlds.processes.world import ProcessWorld
from replay.worlds.scratch import scratch_folder

# The package's folder comes last on the path, so that it hides nothing of another interpreter's.
_START = f"import sys; sys.path.append({str(Path(__file__).resolve().parents[3])!r})\n"
_START += "from replay.worlds.tools.worker import main; main()"


class ToolTasks(Protocol):
    def task(self, task_id: str) -> Task: ...

    def for_worker(self, task_id: str) -> JsonValue:
        """What a worker needs in order to open the task."""


class ToolEngine(ProcessEngine):
    def __init__(self, tasks: ToolTasks, workers: ForkServer, settings: EngineSettings) -> None:
        super().__init__(workers, settings)
        self._tasks = tasks

    def task(self, task_id: str) -> Task:
        return self._tasks.task(task_id)

    def opening(self, task_id: str) -> Message:
        limits = self.settings.model_dump(include={"step_timeout", "memory_mb", "output_chars"})
        return {"op": "open", "task": self._tasks.for_worker(task_id), "limits": limits}

    async def can_fork(self, world: ProcessWorld) -> bool:
        return self.settings.fork and bool((await world.ask({"op": "can_fork"})).get("value"))

    async def judge(self, world: ProcessWorld) -> Verdict:
        """A benchmark's check is trusted: if it raises, but runs on the untouched task, the actor has failed."""
        answer = await world.ask({"op": "check"})
        if "value" in answer:
            return Verdict.model_validate(answer["value"])
        async with closed_after(await self.open(world.task.id)) as untouched:
            answer = await untouched.ask({"op": "check"})
        if "value" not in answer:
            cause = answer.get("raised", "it ends its process")
            raise TaskFault(f"the check of task {world.task.id} fails even before any step: {cause}")
        return FAILED


@contextmanager
def tool_workers(
    python: Sequence[str], module: str, world: JsonValue, *, fork: bool, kept: Sequence[int] = ()
) -> Iterator[ForkServer]:
    """Workers run under the command `python`. There, `module.prepare(world)` gives a function that opens a task."""
    with scratch_folder() as scratch:
        (setup := scratch / "world.json").write_text(json.dumps({"module": module, "world": world}))
        # With a fixed hash seed, a set is in the same order in every run.
        environment = {**os.environ, "PYTHONHASHSEED": "0"}
        command = [*python, "-P", "-c", _START, str(setup)]
        with closing(ForkServer(command, Path.cwd(), environment, fork=fork, kept=kept)) as workers:
            yield workers
