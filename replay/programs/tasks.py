"""The tasks of a program."""

import json
import os
import shutil
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from replay.errors import BadInput
from replay.files import digest
from replay.programs.source import Source
from replay.programs.task_file import read_tasks
from replay.protocols import Facts, Task
from replay.settings.engines import ProgramSettings
from replay.worlds.tools.listed_tasks import ListedTasks

if TYPE_CHECKING:
    from replay.programs.engine import ProgramEngine


class ProgramTasks(ListedTasks):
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
        super().__init__(settings.tasks_file, *read_tasks(Path(settings.tasks_file)))
        self.settings, self.source = settings, Source(settings)

    def task(self, task_id: str) -> Task:
        return Task(task_id, self._find(task_id).instruction[0], scenario=self.scenario(task_id), is_program=True)

    def facts(self) -> Facts:
        """Moving a task to another split changes no outcome."""
        tasks = {name: {k: v for k, v in task.items() if k != "split"} for name, task in self.given.items()}
        own: Facts = {
            "engine.command": [*self.settings.words],
            "engine.data": digest(json.dumps(tasks, sort_keys=True)),
        }
        return self.settings.facts("engine") | own | self.source.facts()

    def open(self) -> "AbstractAsyncContextManager[ProgramEngine]":
        from replay.programs.engine import open_program_engine

        return open_program_engine(self)
