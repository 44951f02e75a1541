"""`curator demo`."""

import asyncio
from contextlib import aclosing
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from curator.cli.collect import describe_verdicts
from curator.cli.options import PLAY, Json, exit_if_quarantined, takes, typed_flags
from curator.cli.report import report_on
from curator.cli.terminal import note, out, progress_bars, say
from curator.cli.views import print_repair
from curator.commands.collect import Collected, collect_tasks
from curator.commands.next_steps import remember_collection
from curator.commands.repair import Repaired, repair_failures
from curator.commands.repairer import RepairOrder
from curator.evaluation.metrics import row_utility
from curator.plan.choices import Choices
from curator.plan.runs import RunPlan, plan_collection
from curator.repair.earlier import new_folder
from curator.session.actor_setup import ActorSetup
from curator.session.session import RunSession
from curator.worlds import STARTER
from replay.branching.utility import exceeds
from replay.files import bundled
from replay.store.run import Run, write_run

_REAL_CONFIG = "configs/workbench/play.toml"
_REAL = {
    "engine": {"world": "examples/workbench/demo.py:Demo"},
    "curator": {"name": "examples/workbench/teacher.py:Teacher"},
}


@takes(
    "seed", *PLAY, but=["world", "agent", "agent_model", "tasks_file", "outside", "appworld_root", "allow_test_hints"]
)
def demo(
    chosen: Choices,
    context: Context,
    folder: Annotated[Path | None, Option("--out", metavar="RUN", help="Default: a new folder under runs/.")] = None,
    real: Annotated[
        bool, Option("--real", help="With Granite 350M on three office tasks. It downloads 700 MB.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Run the whole loop, by default on the starter kit: play tasks, repair the failures, and replay the repairs."""
    is_named = folder is not None
    folder = folder or new_folder(Path("runs/demo"))
    chosen = Choices.of_command(bundled(_REAL_CONFIG) if real else None, {}, None) + chosen
    chosen += Choices.of(_REAL if real else {"engine": {"root": STARTER}})
    tasks = "all" if real else "dev"
    world = ["--config", _REAL_CONFIG, "--world", _REAL["engine"]["world"]] if real else ["--appworld-root", STARTER]
    ActorSetup(plan := plan_collection(folder, chosen))  # Bad input leaves no folder behind.

    async def play(run: Run) -> tuple[Collected, Repaired]:
        with progress_bars() as progress:
            async with aclosing(RunSession(run, progress)) as session:
                played = await collect_tasks(plan, session, folder, tasks, 1)
                return played, await repair_failures(RunPlan(run, chosen), session, RepairOrder())

    with write_run(folder) as run:
        played, repaired = asyncio.run(play(run))
        remember_collection(folder, [*(flag for flag in typed_flags(context) if flag != "--real"), *world], tasks)
        if repaired.spent:
            raise repaired.spent
        if not as_json:
            say(f"\nThe actor played {describe_verdicts(played)}\n")
        page = report_on(run, as_json=as_json, print_more=lambda: _print_best_repair(run, repaired.system.name))
        (note if as_json else say)(f"\nRead the run with: curator show {folder}\nThe report: {page}")
        exit_if_quarantined(played.faults + repaired.faults, "episode or row", None if is_named else folder)


def _print_best_repair(run: Run, system: str) -> None:
    rows = sorted((row for row in run.rows if row.system == system), key=lambda row: row.trajectory_id)
    if rows:
        helped = sum(exceeds(row_utility(row), 0) for row in rows)
        say("")
        out.rule(f"{helped} of {len(rows)} repairs helped. The one that helped most", align="left", style="dim")
        print_repair(run, max(rows, key=lambda row: row_utility(row) or 0))
