"""What a world tells of a log that the log does not: which task it played, and whether its agent had tools."""

from collections import defaultdict
from functools import cached_property

from replay.actions.tool_calls import tool_step
from replay.branching.replayer import lacks_system_prompt
from replay.importers.transcript import Transcript
from replay.protocols import Task, TaskSet
from replay.records import Trajectory

_NO_SYSTEM = "the log has no system prompt, so branches get that of its task"


class KnownTasks:
    def __init__(self, tasks: TaskSet) -> None:
        self._tasks, self.ids = tasks, tasks.task_ids()

    @cached_property
    def _by_instruction(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for task_id in self.ids:
            found[" ".join(self._tasks.task(task_id).instruction.split())].append(task_id)
        return dict(found)

    def find(self, transcript: Transcript) -> str | None:
        """The only task with the log's instruction, or else the one that the log or its path is named after."""
        alike = self._by_instruction.get(" ".join(transcript.instruction.split()), [])
        names = (own for name in transcript.names for own in (name, name.rpartition(".")[0], name.partition(".")[0]))
        return alike[0] if len(alike) == 1 else next((name for name in names if name in self.ids), None)


def fit_to(task: Task, trajectory: Trajectory) -> Trajectory:
    """A chat with no call looks like that of an agent that writes code. In a world with tools, it only talked."""
    if trajectory.origin and lacks_system_prompt(trajectory, task) and trajectory.origin.fidelity == "exact":
        marked = trajectory.origin.model_copy(update={"fidelity": "approximate", "reason": _NO_SYSTEM})
        trajectory = trajectory.model_copy(update={"origin": marked})
    origin = trajectory.origin
    if not task.has_tools or trajectory.calls_tools or not origin or origin.kind != "chat":
        return trajectory
    if any(step.added and "```" in step.reply for step in trajectory.steps):
        return trajectory
    steps = [tool_step(step.reply, [], added=step.added, followup=(step.added or [])[1:]) for step in trajectory.steps]
    complete = origin.model_copy(update={"missing_outputs": []})
    return trajectory.model_copy(update={"steps": steps, "scenario": task.scenario or task.id, "origin": complete})
