"""The tasks of a user's class."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, chdir
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from pydantic import JsonValue

from replay.errors import BadInput, TaskFault
from replay.progress import Progress
from replay.protocols import Facts, Task
from replay.records import Trajectory
from replay.settings.engines import EngineSettings
from replay.worlds.selection import select_tasks
from replay.worlds.tools.definition import Definition, TaskFields, define, plain
from replay.worlds.tools.engine import ToolEngine
from replay.worlds.tools.own_engine import open_own_engine
from replay.worlds.tools.source import package_of, source_hash
from replay.worlds.tools.world_class import pack_live

_entered: dict[str, Path] = {}
"""The folder that importing a module changed to. A module is imported once, and its `tasks()` may need that folder."""


def _define_and_return(settings: EngineSettings) -> Definition:
    """A world may change the working directory, but the command's paths still start where the user gave them."""
    start = Path.cwd()
    with chdir(_entered.get(settings.world, start)):
        definition = define(settings.world, settings.root)
        if Path.cwd() != start and ".py:" not in settings.world:
            _entered[settings.world] = Path.cwd()
    return definition


class OwnTasks:
    test_tasks: frozenset[str] = frozenset()

    def __init__(self, settings: EngineSettings) -> None:
        self._settings, self.definition = settings, _define_and_return(settings)
        self._source = source_hash(settings.world, self.definition.world)
        self._tools = [tool.schema for tool in self.definition.tools.values()]

    def task_ids(self) -> set[str]:
        return set(self.definition.tasks)

    def splits(self) -> dict[str, list[str]]:
        splits = defaultdict[str, list[str]](list)
        for task in self.definition.fields.values():
            for split in dict.fromkeys(("all", task.split or "all")):
                splits[split].append(task.id)
        return dict(splits)

    def select(self, selection: str) -> list[str]:
        return select_tasks(selection, self.definition.tasks, self.splits(), self.definition.world.__name__)

    def task(self, task_id: str) -> Task:
        if task_id not in self.definition.tasks:
            raise TaskFault(f"{self.definition.world.__name__} has no task {task_id}")
        own, given = self.definition.fields[task_id], self.definition.tasks[task_id]
        details = plain({key: value for key, value in given.items() if key not in TaskFields.model_fields})
        task = Task(task_id, own.instruction[0], details, own.scenario or task_id, own.system or "", exact=True)
        return replace(task, tools_unknown=True) if self.definition.gives_schemas else replace(task, tools=self._tools)

    def scenario(self, task_id: str) -> str:
        return self.definition.fields[task_id].scenario or task_id

    def difficulty(self, task_id: str) -> int:
        tier = self.definition.tasks[task_id].get("difficulty")
        return tier if isinstance(tier, int) else 0

    def for_worker(self, task_id: str) -> JsonValue:
        return task_id

    def facts(self) -> Facts:
        own = {"engine.world": self.definition.world.__name__, "engine.source": self._source, "engine.data": self._data}
        return self._settings.facts("engine") | own

    @cached_property
    def _data(self) -> str:
        return self.definition.data_hash

    def open(self) -> AbstractAsyncContextManager[ToolEngine]:
        name = self._settings.world
        world = {
            "name": name,
            "folder": self._settings.root,
            "path": [str(entry) for entry in sys.path],
            "packed": pack_live(name),
            "data": self._data,
        }
        file = getattr(sys.modules.get(self.definition.world.__module__), "__file__", None)
        package = package_of(name, self.definition.world)
        return open_own_engine(self, self._settings, world, package, Path(file) if file else None)

    async def export(
        self, runs: Sequence[Sequence[Trajectory]], folder: Path, name: str, progress: Progress
    ) -> list[str]:
        raise BadInput("a world of your own has no other scorer to export to. Its episodes are in trajectories.jsonl.")
