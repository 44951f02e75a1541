"""Experiment folders, which AppWorld's own `appworld evaluate` scores."""

import json
import shutil
from pathlib import Path

from replay.errors import TaskFault
from replay.protocols import closed_after
from replay.records import Trajectory
from replay.worlds.appworld.engine import AppWorldEngine
from replay.worlds.appworld.root import Root
from replay.worlds.appworld.verifier import UNTOUCHED
from replay.worlds.prefix import BROKEN_OFF


def lay_out_experiments(root: Root, folder: Path) -> Path:
    """Make `folder` a root with the data of `root`, which is never written to. Returns where its experiments go."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "data").unlink(missing_ok=True)
    (folder / "data").symlink_to(root.data)
    return folder / "experiments" / "outputs"


async def write_task(engine: AppWorldEngine, version: str, trajectory: Trajectory, experiment: Path) -> None:
    """The episode's steps are run again for its databases. One that was forfeited gets the untouched task's."""
    source, state = engine.root.data / "tasks" / trajectory.task_id, UNTOUCHED
    if not trajectory.flags and trajectory.ending not in BROKEN_OFF:
        async with closed_after(await engine.open(trajectory.task_id, trajectory.steps)) as world:
            state = await engine.state(world) or UNTOUCHED
    if trajectory.verdict and (await engine.verdict(trajectory.task_id, state)).passed != trajectory.verdict.passed:
        raise TaskFault(f"{trajectory.id} gets another verdict when it is run again, so it cannot be exported")

    folder, end = experiment / "tasks" / trajectory.task_id, json.loads(state)
    shutil.rmtree(folder, ignore_errors=True)
    files = {
        "dbs/model_hashes.json": json.dumps(end["hashes"]),
        "version/code.txt": version,
        "version/data.txt": str(json.loads((source / "specs.json").read_bytes()).get("db_version", "")),
        "logs/environment_io.md": "".join(
            f"\n### Environment Interaction {number}\n{'-' * 76}\n"
            f"```python\n{step.code}\n```\n\n```\n{step.output.rstrip()}\n```\n\n"
            for number, step in enumerate(trajectory.steps, start=1)
        ),
    }
    for base in (engine.root.data / "base_dbs").glob("*.db"):
        start = source / "dbs" / f"{base.stem}.jsonl"
        lines = [line for line in start.read_text("utf-8").split("\n") if line] if start.exists() else []
        lines += map(json.dumps, end["changes"].get(base.stem, ()))
        files[f"dbs/{start.name}"] = "".join(f"{line}\n" for line in lines)
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, "utf-8")
