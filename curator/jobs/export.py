"""Episodes in the form that their benchmark's own scorer reads."""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from replay.errors import BadInput
from replay.files import cache_folder, digest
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
    if os.path.lexists(folder) and not folder.is_dir():
        raise BadInput(f"{folder} is a file. Give a folder to export into.")
    # The receipt is in the cache, so that the folder holds only what its scorer reads.
    home = cache_folder() / "exports" / digest(os.fsencode(folder.resolve()).hex())
    with merging(folder, name, home=home) as draft:
        commands = await tasks.export(runs, draft, name, progress)
    return [command.replace(f"/{draft.name}", "").replace(draft.name, ".") for command in commands]
