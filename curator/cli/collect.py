"""`curator collect`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from curator.cli.options import PLAY, DryRun, Json, exit_if_quarantined, takes, typed_flags
from curator.cli.report import page_kept_fresh
from curator.cli.running import run_command
from curator.cli.terminal import print_json, say
from curator.cli.views import print_estimate, usage_json
from curator.commands.collect import Collected, collect_tasks, estimate_collect
from curator.commands.next_steps import remember_collection
from curator.plan.choices import Choices
from curator.plan.runs import plan_collection
from replay.errors import BadInput
from replay.settings.engines import PROGRAM


@takes("seed", "token_budget", "config", *PLAY)
def collect(
    chosen: Choices,
    context: Context,
    out: Annotated[Path, Option(metavar="RUN", help="The run folder. Running again continues it.")],
    tasks: Annotated[
        str | None,
        Option(
            metavar="SPLIT|ID,ID…",
            help="Splits, task ids, files of ids, or failed:RUN. With --world swe, a file or hub id of tasks.",
        ),
    ] = None,
    episodes: Annotated[int, Option(metavar="K", min=1, max=100_000, help="Episodes per task.")] = 1,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Play each task and keep the trajectories."""
    plan = plan_collection(out, chosen, tasks or "")
    if tasks is None and plan.settings.engine.kind != PROGRAM:
        raise BadInput("say which tasks to play, such as --tasks dev")
    tasks = "all" if tasks is None else tasks
    if dry_run:
        return print_estimate(estimate_collect(plan, out, tasks, episodes), "episodes to play", as_json)
    with page_kept_fresh(out):
        played, session = run_command(collect_tasks, plan, out, tasks, episodes)
        remember_collection(out, typed_flags(context), tasks)
    if as_json:
        spent = {"usage": usage_json(session.usage), "reused": session.progress.reused}
        print_json({"run": str(out), **played.tally, **spent})
    else:
        say(f"{describe_verdicts(played)}\nRead them with: curator show {shlex.quote(str(out))}")
    exit_if_quarantined(played.faults, "episode")


def describe_verdicts(played: Collected) -> str:
    return "{trajectories} episodes: {passed} passed, {failed} failed, {quarantined} quarantined.".format(
        **played.tally
    )
