"""Episodes in the form that their benchmark's own scorer reads."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from replay.progress import Progress
from replay.protocols import TaskSet
from replay.records import Trajectory
from replay.store.output_folder import merging


async def export_runs(
    tasks: TaskSet, trajectories: Iterable[Trajectory], folder: Path, name: str, progress: Progress
) -> list[str]:
    """The nth episodes of all tasks are the nth run. Returns the commands that score the runs."""
    by_task = defaultdict(list)
    for trajectory in trajectories:
        by_task[trajectory.task_id].append(trajectory)
    runs = [list(filter(None, run)) for run in itertools.zip_longest(*by_task.values())]
    with merging(folder, name) as draft:
        commands = await tasks.export(runs, draft, name, progress)
    return [command.replace(f"/{draft.name}", "").replace(draft.name, ".") for command in commands]
