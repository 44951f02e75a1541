"""The tools of tasks whose world tells them only once it is open."""

from dataclasses import replace

from replay.files import digest
from replay.protocols import Task
from replay.records import Tool


class ToldTools:
    """A task keeps those that it was first told, so that all its episodes in a command get the same prompt."""

    def __init__(self) -> None:
        self._of_task: dict[str, list[Tool]] = {}
        self._distinct: dict[str, list[Tool]] = {}

    def note(self, task_id: str, tools: list[Tool]) -> None:
        if tools and task_id not in self._of_task:
            self._of_task[task_id] = self._distinct.setdefault(digest(tools), tools)

    def added_to(self, task: Task) -> Task:
        tools = self._of_task.get(task.id)
        return replace(task, tools=tools, tools_unknown=False) if tools else task
