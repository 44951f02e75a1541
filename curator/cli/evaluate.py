"""`curator pool` and `curator eval`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from curator.cli.launch import ShowLaunch, print_launches
from curator.cli.options import PLAY, ConfigFile, Json, exit_if_quarantined, flag, takes
from curator.cli.report import report_on
from curator.cli.running import run_command
from curator.cli.terminal import note, print_json, say
from curator.commands.evaluation import evaluate_systems
from curator.evaluation.pool import freeze
from curator.plan.choices import Choices
from curator.plan.configs import plan_evaluation
from replay.errors import BadInput, Fatal
from replay.store.run import read_run

_ACCEPT = flag("accept_coverage", "REASON", "Pass the coverage gate anyway. The report shows the reason.")


def pool(
    runs: Annotated[list[Path], Argument(metavar="RUN…", help="Runs of one or more actors.")],
    out: Annotated[Path, Option(metavar="POOL", help="A new folder.")],
    as_json: Json = False,
) -> None:
    """Freeze the failed trajectories of some runs, for `curator eval`."""
    header = freeze(runs, out)
    if as_json:
        print_json({"pool": str(out), "hash": header.hash, "actors": header.sizes, "scenarios": len(header.scenarios)})
        return
    say(f"{out}: {sum(header.sizes.values())} failures in {len(header.scenarios)} scenarios, hash {header.hash[:16]}")
    for actor, size in header.sizes.items():
        say(f"{size:6} of {actor}")


@takes("out", *PLAY, but=["lessons", "max_turns"], accept_coverage=_ACCEPT)
def evaluate(
    chosen: Choices, context: Context, config: ConfigFile, dry_run: ShowLaunch = False, as_json: Json = False
) -> None:
    """Evaluate systems on a frozen pool. With --actor, only that actor's part of it is played."""
    plan = plan_evaluation(chosen)
    if context.params["accept_coverage"] is not None and not plan.settings.accept_coverage.strip():
        raise BadInput("--accept-coverage needs a reason, which is recorded with the run")
    if dry_run:
        return print_launches(plan.settings, as_json)
    failure, session = run_command(evaluate_systems, plan)
    with read_run(Path(plan.settings.out)) as run:
        note(f"The report: {report_on(run, as_json=as_json, reused=session.progress.reused)}")
        if failure:
            raise Fatal(f"{failure} Run the command again to retry, or give --accept-coverage REASON.")
        exit_if_quarantined([row.reason for row in run.rows if not row.complete], "row")
