"""Episodes in the form that their benchmark's own scorer reads."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from curator.plan.runs import RunPlan, has_swe_logs
from curator.session.session import Session
from curator.worlds import find_tasks
from replay.errors import BadInput
from replay.files import cache_folder, digest
from replay.progress import Progress
from replay.protocols import TaskSet
from replay.records import Record, Trajectory
from replay.store.jsonl import read_record, write_record
from replay.store.output_folder import merging


async def export_run(plan: RunPlan, session: Session, out: Path) -> list[str]:
    """Returns the commands that score it."""
    run, folder = plan.run, plan.run.folder
    trajectories = sorted(run.trajectories, key=lambda trajectory: trajectory.id)
    if run.header.pool or len({trajectory.actor for trajectory in trajectories}) != 1:
        raise BadInput(f"{folder} does not hold all the episodes of one actor. Export a run of `curator collect`.")
    if has_swe_logs(run):
        raise BadInput(
            f"{folder} was imported and holds no patches, so every task would be scored as a failure. "
            "Score the predictions that its harness wrote."
        )
    if lost := [trajectory.id for trajectory in trajectories if not trajectory.verdict]:
        raise BadInput(f"{len(lost)} episode(s), such as {lost[0]}, have no verdict, and would be scored as failures")
    tasks, name = find_tasks(plan.engine), re.sub(r"[^\w.-]", "-", folder.resolve().name)
    with _keeping_earlier(out, name, trajectories):
        return await export_runs(tasks, trajectories, out, name, session.progress)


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


class _Exported(Record):
    episodes: list[str]
    """A digest of each."""


@contextmanager
def _keeping_earlier(out: Path, name: str, trajectories: Sequence[Trajectory]) -> Iterator[None]:
    """The files are named after the run's folder, so those of another run of that name would be replaced.

    The list of what was exported is in the cache, so that `out` holds only what its scorer reads.
    """
    receipt = cache_folder() / "exports" / f"{digest(os.fsencode(out.resolve() / name).hex())}.json"
    written = any(any(home.glob(f"{name}-1*")) for home in (out, out / "experiments" / "outputs"))
    episodes = [digest([t.id, t.actor, [step.reply for step in t.steps]]) for t in trajectories]
    if written and receipt.is_file() and (lost := set(read_record(receipt, _Exported).episodes) - set(episodes)):
        raise BadInput(
            f"{out} holds the export of another run named {name}, and would lose {len(lost)} episode(s). "
            "Choose a new folder."
        )
    yield
    with suppress(OSError):
        receipt.parent.mkdir(parents=True, exist_ok=True)
        write_record(receipt, _Exported(episodes=episodes))
