"""Tasks that the user lists as dicts: those of a class, and those in a program's file."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from replay.errors import BadInput, TaskFault
from replay.progress import Progress
from replay.records import Trajectory
from replay.worlds.selection import select_tasks
from replay.worlds.tools.definition import TaskFields


class ListedTasks:
    test_tasks: frozenset[str] = frozenset()

    def __init__(self, title: str, given: Mapping[str, Mapping[str, Any]], fields: Mapping[str, TaskFields]) -> None:
        """`title` names them in messages. `given` has each task as the user wrote it, and `fields` its checked keys."""
        self._title, self.given, self._fields = title, given, fields

    def task_ids(self) -> set[str]:
        return set(self.given)

    def splits(self) -> dict[str, list[str]]:
        splits = defaultdict[str, list[str]](list)
        for task in self._fields.values():
            for split in dict.fromkeys(("all", task.split or "all")):
                splits[split].append(task.id)
        return dict(splits)

    def select(self, selection: str) -> list[str]:
        return select_tasks(selection, self.given, self.splits(), self._title)

    def scenario(self, task_id: str) -> str:
        return self._fields[task_id].scenario or task_id

    def difficulty(self, task_id: str) -> int:
        tier = self.given[task_id].get("difficulty")
        return tier if isinstance(tier, int) else 0

    async def export(
        self, runs: Sequence[Sequence[Trajectory]], folder: Path, name: str, progress: Progress
    ) -> list[str]:
        raise BadInput("your own tasks have no other scorer to export to. Their episodes are in trajectories.jsonl.")

    def _find(self, task_id: str) -> TaskFields:
        if task_id not in self._fields:
            raise TaskFault(f"{self._title} has no task {task_id}")
        return self._fields[task_id]
