"""The tasks of a user's class."""

import sys
from contextlib import AbstractAsyncContextManager, chdir
from dataclasses import replace
from pathlib import Path

from pydantic import JsonValue

from replay.protocols import Facts, Task
from replay.settings.engines import EngineSettings
from replay.worlds.tools.definition import Definition, TaskFields, define, plain
from replay.worlds.tools.engine import ToolEngine
from replay.worlds.tools.listed_tasks import ListedTasks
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


class OwnTasks(ListedTasks):
    def __init__(self, settings: EngineSettings) -> None:
        self._settings, self.definition = settings, _define_and_return(settings)
        super().__init__(self.definition.world.__name__, self.definition.tasks, self.definition.fields)
        self._source = source_hash(settings.world, self.definition.world)
        self._tools = [tool.schema for tool in self.definition.tools.values()]

    def task(self, task_id: str) -> Task:
        own, given = self._find(task_id), self.given[task_id]
        details = plain({key: value for key, value in given.items() if key not in TaskFields.model_fields})
        task = Task(task_id, own.instruction[0], details, own.scenario or task_id, own.system or "", exact=True)
        return replace(task, tools_unknown=True) if self.definition.gives_schemas else replace(task, tools=self._tools)

    def for_worker(self, task_id: str) -> JsonValue:
        return task_id

    def facts(self) -> Facts:
        own = {"engine.world": self._title, "engine.source": self._source, "engine.data": self.definition.data_hash}
        return self._settings.facts("engine") | own

    def open(self) -> AbstractAsyncContextManager[ToolEngine]:
        name = self._settings.world
        world = {
            "name": name,
            "folder": self._settings.root,
            "path": [str(entry) for entry in sys.path],
            "packed": pack_live(name),
            "data": self.definition.data_hash,
        }
        file = getattr(sys.modules.get(self.definition.world.__module__), "__file__", None)
        package = package_of(name, self.definition.world)
        return open_own_engine(self, self._settings, world, package, Path(file) if file else None)
