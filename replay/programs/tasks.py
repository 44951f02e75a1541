"""The tasks of a program."""

import json
import os
import shutil
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from replay.errors import BadInput, TaskFault
from replay.files import digest
from replay.programs.source import Source
from replay.programs.task_file import read_tasks
from replay.progress import Progress
from replay.protocols import Facts, Task
from replay.records import Trajectory
from replay.settings.engines import ProgramSettings
from replay.worlds.selection import select_tasks

if TYPE_CHECKING:
    from replay.programs.engine import ProgramEngine


class ProgramTasks:
    test_tasks: frozenset[str] = frozenset()

    def __init__(self, settings: ProgramSettings) -> None:
        if not settings.words or not settings.tasks_file:
            raise BadInput("a program needs both --agent COMMAND and --tasks-file FILE")
        if not Path(settings.root).is_dir():
            raise BadInput(
                f"the program's folder {settings.root} is gone. Give --agent again where the program is now."
            )
        name = settings.words[0]
        if not shutil.which(str(Path(settings.root, name)) if os.sep in name else name):
            raise BadInput(
                f"--agent: {name!r} is no program that can be run from {settings.root}. The command runs with no "
                'shell, as in --agent "python agent.py".'
            )
        self.settings, self._tasks = settings, read_tasks(Path(settings.tasks_file))
        self.source = Source(settings)

    def task_ids(self) -> set[str]:
        return set(self._tasks)

    def splits(self) -> dict[str, list[str]]:
        splits = defaultdict[str, list[str]](list)
        for fields, _ in self._tasks.values():
            for split in dict.fromkeys(("all", fields.split or "all")):
                splits[split].append(fields.id)
        return dict(splits)

    def select(self, selection: str) -> list[str]:
        return select_tasks(selection, self._tasks, self.splits(), self.settings.tasks_file)

    def task(self, task_id: str) -> Task:
        if task_id not in self._tasks:
            raise TaskFault(f"{self.settings.tasks_file} has no task {task_id}")
        return Task(task_id, self._tasks[task_id][0].instruction[0], scenario=self.scenario(task_id), is_program=True)

    def given(self, task_id: str) -> dict[str, Any]:
        """As the program gets it."""
        return self._tasks[task_id][1]

    def scenario(self, task_id: str) -> str:
        return self._tasks[task_id][0].scenario or task_id

    def difficulty(self, task_id: str) -> int:
        tier = self.given(task_id).get("difficulty")
        return tier if isinstance(tier, int) else 0

    def facts(self) -> Facts:
        """Moving a task to another split changes no outcome."""
        tasks = {name: {k: v for k, v in task.items() if k != "split"} for name, (_, task) in self._tasks.items()}
        own: Facts = {
            "engine.command": [*self.settings.words],
            "engine.data": digest(json.dumps(tasks, sort_keys=True)),
        }
        return self.settings.facts("engine") | own | self.source.facts()

    def open(self) -> "AbstractAsyncContextManager[ProgramEngine]":
        from replay.programs.engine import open_program_engine

        return open_program_engine(self)

    async def export(
        self, runs: Sequence[Sequence[Trajectory]], folder: Path, name: str, progress: Progress
    ) -> list[str]:
        raise BadInput("a program has no other scorer to export to. Its episodes are in trajectories.jsonl.")
