"""`curator sweep`."""

from typing import Annotated

from rich.table import Column
from rich.text import Text
from typer import Option

from curator.cli.options import PLAY, Json, OtherActor, RunFolder, Which, exit_if_quarantined, takes
from curator.cli.report import updating
from curator.cli.running import run_command
from curator.cli.terminal import new_table, out, plain, print_json, say
from curator.commands.replay import sweep_steps
from curator.evaluation.sweep import Rate, Sweep
from curator.plan.choices import Choices
from curator.plan.runs import RunPlan
from curator.repair.earlier import reused_in
from replay.records import Trajectory
from replay.store.run import require_run

_BAR = 8


@takes("token_budget", "config", *PLAY)
def sweep(
    chosen: Choices,
    folder: RunFolder,
    which: Which,
    hint: Annotated[str | None, Option(metavar="TEXT", help="Default: the best that the run has for it.")] = None,
    samples: Annotated[int, Option(metavar="N", min=1, max=1000, help="Seeds per checkpoint.")] = 3,
    other_actor: OtherActor = False,
    as_json: Json = False,
) -> None:
    """Measure the pass rate from every checkpoint of one trajectory, with and without a hint."""
    require_run(folder)
    with updating(folder) as run:
        plan = RunPlan(run, chosen, None, other_actor)
        result, _ = run_command(sweep_steps, plan, which, hint, samples)
        trajectory = run.find(which)
    if as_json:
        print_json(result.model_dump() | {"reused": reused_in(run)})
    else:
        _print_sweep(result, trajectory)
    exit_if_quarantined([point.fault for point in result.steps if point.fault], "checkpoint")


def _print_sweep(result: Sweep, trajectory: Trajectory) -> None:
    say(f"Task {trajectory.task_id}: {trajectory.instruction}", "bold")
    if result.hint:
        say(f"Guidance: {result.hint}")
    sides = [Column(name, no_wrap=True) for name in ("BASE", "HINT")[: 1 + bool(result.hint)]]
    table = new_table(Column("from step", no_wrap=True), *sides, "the original step")
    for point, step in zip(result.steps, trajectory.steps, strict=True):
        rates = [_bar(rate) for rate in (point.base, point.hint) if rate]
        table.add_row(str(point.step_id), *rates, plain((step.code or step.reply).partition("\n")[0][:100]))
    out.print(table)
    last = result.last_recoverable
    if last is None:
        say("No branch passed, from any checkpoint.")
    elif last == len(result.steps) - 1:
        say("A branch passed even from the last checkpoint.")
    else:
        say(f"Once step {last} had run, no branch that was judged passed any more.")


def _bar(rate: Rate) -> Text:
    filled = round(_BAR * rate.passed / rate.judged) if rate.judged else 0
    lost = f", {rate.quarantined} quarantined" if rate.quarantined else ""
    distinct = f", {rate.distinct} distinct" if rate.distinct < rate.judged else ""
    counts = f" {rate.passed}/{rate.judged}{distinct}{lost}"
    return Text.assemble(("█" * filled, "green"), ("·" * (_BAR - filled), "dim"), counts)
