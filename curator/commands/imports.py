"""Import logs into a run, and tie the run to their world."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from curator.commands.stored_runs import remember_engine
from curator.plan.choices import Choices
from curator.plan.runs import RunPlan, has_swe_logs
from curator.worlds import STARTER, find_tasks, place_engine
from replay.importers.batch import Imported
from replay.importers.trajectories import import_paths
from replay.protocols import TaskSet
from replay.records import Trajectory
from replay.settings.engines import OWN_WORLD
from replay.settings.schema import PlaySettings
from replay.store.run import HEADER, Run, read_run, write_run


def import_into_run(chosen: Choices, paths: Sequence[Path], folder: Path, task_id: str | None) -> Imported:
    """The run remembers the world that is chosen, or else the one that the logs' format implies."""
    chosen.require_only("import", "actor", "engine")
    tasks = _tasks(folder, chosen)  # A mistyped world leaves no run behind.
    result = import_paths(paths, folder, chosen.table.get("actor", {}), task_id, tasks)
    if result.added + result.known and ("engine" in chosen.table or len(result.worlds) == 1):
        with write_run(folder) as run:
            plan = RunPlan(run, chosen).implying(min(result.worlds, default=None))
            if not plan.lacks_tasks:
                remember_engine(run, plan.engine)
    return result


def _tasks(folder: Path, chosen: Choices) -> TaskSet | None:
    """Those of the world that is chosen or remembered, if they can tell a log's task."""
    engine = chosen.read(PlaySettings).engine
    if "engine" not in chosen.table and (folder / HEADER).is_file():
        with read_run(folder) as run:
            engine = RunPlan(run, chosen).engine if "engine" in run.header.settings else engine
    return (
        find_tasks(place_engine(engine)) if engine.kind == OWN_WORLD or (engine.kind == "swe" and engine.root) else None
    )


def next_commands(run: Run) -> list[str]:
    """What can be done with an imported run, as its logs and its world are."""
    folder, engine = shlex.quote(str(run.folder)), run.header.settings.get("engine")
    propose = f"curator repair {folder} --no-replay --curator NAME --curator-url URL"
    worlds = {_likely_world(trajectory) for trajectory in run.trajectories if trajectory.replayable}
    if not worlds:
        return [propose]
    if isinstance(engine, dict) and engine.get("root") != STARTER:
        return [f"curator check {folder}", f"curator repair {folder} --dry-run"]
    if has_swe_logs(run) or worlds != {"appworld"}:
        world = "swe --tasks TASKS.jsonl" if has_swe_logs(run) or worlds == {"swe"} else "FILE.py:CLASS"
        return [f"curator check {folder} --world {world}", f"{propose}    # without a world"]
    return [f"curator check {folder} --appworld-root ROOT", f"curator repair {folder} --dry-run"]


def _likely_world(trajectory: Trajectory) -> str:
    replies = [step.reply for step in trajectory.steps]
    if not trajectory.calls_tools and any("```bash" in reply for reply in replies):
        return "swe"
    writes_code = not trajectory.calls_tools and any("```" in reply or "apis." in reply for reply in replies)
    return "appworld" if writes_code else OWN_WORLD
