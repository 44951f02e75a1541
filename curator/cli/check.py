"""`curator check`."""

from collections import Counter
from typing import Annotated

from typer import Exit, Option

from curator.cli.options import TASK_FLAGS, Json, RunFolder, takes
from curator.cli.report import updating
from curator.cli.running import run_command
from curator.cli.terminal import print_json, say
from curator.commands.check import check_trajectories
from curator.plan.choices import Choices
from curator.plan.runs import RunPlan
from curator.worlds import WORLDS
from replay.records import Check
from replay.store.run import require_run

_STATUSES = ("reproduces", "drifts", "diverges", "quarantined", "not replayable")
_TALLY = "{} reproduce, {} drift harmlessly, {} diverge, {} are quarantined, {} are not replayable."


@takes("swe_tasks", "config", *TASK_FLAGS, "outside", "concurrency", "ray", "step_timeout")
def check(
    chosen: Choices,
    folder: RunFolder,
    which: Annotated[
        list[str] | None, Option("--id", metavar="TRAJECTORY|TASK", help="Only this one. May be repeated.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run each trajectory's actions again, with no model: does it reproduce? Fills in missing outputs and verdicts."""
    chosen.require_only("check", "engine", "concurrency", shares_config=True)
    require_run(folder)
    with updating(folder) as run:
        plan = RunPlan(run, chosen)
        checks, _ = run_command(check_trajectories, plan, which or ())
        advice = f"If many differ, {WORLDS[plan.engine.kind].advice}"
    counts = Counter[str](result.status for result in checks)
    if as_json:
        tally: dict[str, object] = {status.replace(" ", "_"): counts[status] for status in _STATUSES}
        tally |= {"trajectories": [result.model_dump() for result in checks], "reused": dict(run.reused)}
        print_json({"run": str(folder), **tally})
    else:
        _print_checks(checks, counts, advice)
    if counts["diverges"] or counts["quarantined"]:
        raise Exit(3)


def _print_checks(checks: list[Check], counts: Counter[str], advice: str) -> None:
    unplayed = [result for result in checks if result.status == "not replayable"]
    for reason, count in Counter(result.reason for result in unplayed).items():
        example = next(result.trajectory_id for result in unplayed if result.reason == reason)
        say(f"{example}{f' and {count - 1} more' * (count > 1)} not replayable: {reason}", "yellow")
    for result in checks:
        if result.status == "not replayable" or (result.status == "reproduces" and not result.reason):
            continue
        steps = f"the output of step(s) {', '.join(map(str, result.drift))} differs"
        say(
            f"{result.trajectory_id} {result.status}: {result.reason or steps}",
            "yellow" if result.reason else "",
        )
        if result.recorded is not None:
            say(f"    step {result.step_id}, recorded: {result.recorded!r}", "dim")
            say(f"    step {result.step_id}, now:      {result.now!r}", "dim")
    say(f"Of {len(checks)} trajectories, " + _TALLY.format(*(counts[status] for status in _STATUSES)), "bold")
    filled = Counter(part.split()[0] for result in checks for part in result.filled)
    if filled:
        say(f"{filled['output']} output(s) and {filled['verdict']} verdict(s) that the logs lacked are filled in.")
    if counts["drifts"] or counts["diverges"]:
        say(advice, "dim")
