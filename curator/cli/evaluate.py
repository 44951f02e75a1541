"""`curator pool` and `curator eval`."""

import asyncio
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from curator.cli.launch import ShowLaunch, print_launches
from curator.cli.options import ConfigFile, Json, Out, PlayFlags, exit_if_quarantined, with_play_flags
from curator.cli.report import report_on
from curator.cli.terminal import note, print_json, progress_bars, say
from curator.evaluation.evaluation import EvalConfig
from curator.evaluation.pool import freeze
from curator.jobs.evaluation import evaluate_systems
from curator.jobs.job import Job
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


@with_play_flags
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
    chosen = flags.layers(path, out=out and str(out), accept_coverage=accept_coverage)
    if dry_run:
        return print_launches(chosen.read(EvalConfig), as_json)
    with progress_bars() as progress:
        failure = asyncio.run(evaluate_systems(Job(chosen, progress)))
    with read_run(Path(chosen.read(EvalConfig).out)) as run:
        note(f"The report: {report_on(run, as_json=as_json, reused=progress.reused)}")
        if failure:
            raise Fatal(f"{failure} Run the command again to retry, or give --accept-coverage REASON.")
        exit_if_quarantined([row.reason for row in run.rows if not row.complete], "row")
