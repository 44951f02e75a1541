"""`curator pool` and `curator eval`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from curator.cli.launch import ShowLaunch, print_launches
from curator.cli.options import ConfigFile, Json, Out, PlayFlags, exit_if_quarantined, play_flags
from curator.cli.report import report_on
from curator.cli.running import run_command
from curator.cli.terminal import note, print_json, say
from curator.commands.evaluation import evaluate_systems
from curator.evaluation.pool import freeze
from curator.plan.configs import plan_evaluation
from replay.errors import BadInput, Fatal
from replay.store.run import read_run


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


@play_flags(but=["lessons", "max_turns"])
def evaluate(
    flags: PlayFlags,
    path: ConfigFile,
    out: Out = None,
    accept_coverage: Annotated[
        str | None, Option(metavar="REASON", help="Pass the coverage gate anyway. The report shows the reason.")
    ] = None,
    dry_run: ShowLaunch = False,
    as_json: Json = False,
) -> None:
    """Evaluate systems on a frozen pool. With --actor, only that actor's part of it is played."""
    if accept_coverage is not None and not accept_coverage.strip():
        raise BadInput("--accept-coverage needs a reason, which is recorded with the run")
    chosen = flags.choices(path, out=out and str(out), accept_coverage=accept_coverage)
    plan = plan_evaluation(chosen)
    if dry_run:
        return print_launches(plan.settings, as_json)
    failure, session = run_command(evaluate_systems, plan)
    with read_run(Path(plan.settings.out)) as run:
        note(f"The report: {report_on(run, as_json=as_json, reused=session.progress.reused)}")
        if failure:
            raise Fatal(f"{failure} Run the command again to retry, or give --accept-coverage REASON.")
        exit_if_quarantined([row.reason for row in run.rows if not row.complete], "row")
