"""`curator export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from curator.cli.options import TASK_FLAGS, Json, RunFolder, takes
from curator.cli.running import run_command
from curator.cli.terminal import print_json, say
from curator.commands.export import export_run
from curator.plan.choices import Choices
from curator.plan.runs import RunPlan
from replay.store.run import read_run


@takes(*TASK_FLAGS, "step_timeout")
def export(
    chosen: Choices,
    folder: RunFolder,
    out: Annotated[Path, Option(metavar="DIR", help="Where the files go.")],
    as_json: Json = False,
) -> None:
    """Write a run's trajectories for the benchmark's own scorer: AppWorld experiments, or SWE-bench predictions."""
    chosen.require_only("export", "engine")
    with read_run(folder) as run:
        commands, _ = run_command(export_run, RunPlan(run, chosen), out)
    if as_json:
        print_json({"out": str(out), "commands": commands})
    else:
        say("\n".join([f"Written to {out}. Score it with:", *commands]))
