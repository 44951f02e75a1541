"""`curator sweep`."""

import asyncio
from typing import Annotated

from rich import box
from rich.table import Column, Table
from rich.text import Text
from typer import Option

from curator.cli.options import (
    Budget,
    Json,
    OptionalConfig,
    OtherActor,
    PlayFlags,
    RunFolder,
    Which,
    exit_if_quarantined,
    with_play_flags,
)
from curator.cli.terminal import note, out, plain, print_json, progress_bars, say
from curator.evaluation import sweep as sweeping
from curator.evaluation.metrics import row_utility
from curator.evaluation.sweep import Rate, Sweep
from curator.jobs.stored_runs import check_hint, continue_run, find_playable, require_replayable
from curator.repair.earlier import reused_in
from replay.records import Trajectory
from replay.store.run import Run, require_run, write_run

_BAR = 8


@with_play_flags
def sweep(
    flags: PlayFlags,
    folder: RunFolder,
    which: Which,
    hint: Annotated[str | None, Option(metavar="TEXT", help="Default: the best that the run has for it.")] = None,
    samples: Annotated[int, Option(metavar="N", min=1, max=1000, help="Seeds per checkpoint.")] = 3,
    other_actor: OtherActor = False,
    token_budget: Budget = None,
    config: OptionalConfig = None,
    as_json: Json = False,
) -> None:
    """Measure the pass rate from every checkpoint of one trajectory, with and without a hint."""
    if hint is not None:
        check_hint(hint)
    require_run(folder)
    with write_run(folder) as run:
        trajectory = find_playable(run, which)
        setup, settings = continue_run(
            run, flags.layers(config, token_budget=token_budget), trajectory.actor, other_actor
        )
        hint = hint or _best_hint(run, trajectory)
        require_replayable(setup, [trajectory], hinted=hint is not None)
        seeds = [*settings.seeds, *range(max(settings.seeds) + 1, max(settings.seeds) + samples)][:samples]

        async def play() -> Sweep:
            with progress_bars() as progress:
                async with setup.replayer(run) as replayer:
                    return await sweeping.sweep(replayer, trajectory, hint, seeds, progress)

        result = asyncio.run(play())
    if as_json:
        print_json(result.model_dump() | {"reused": reused_in(run)})
    else:
        _print_sweep(result, trajectory)
    exit_if_quarantined([point.fault for point in result.steps if point.fault], "checkpoint")


def _best_hint(run: Run, trajectory: Trajectory) -> str | None:
    rows = [row for row in run.rows if row.trajectory_id == trajectory.id and row.repair and not row.control]
    best = max(rows, key=lambda row: (row_utility(row) or 0, row.system), default=None)
    note(f"Using the hint of {best.system}." if best else "Without --hint, only BASE is played.", "dim")
    return best.repair.repair_hint if best and best.repair else None


def _print_sweep(result: Sweep, trajectory: Trajectory) -> None:
    say(f"Task {trajectory.task_id}: {trajectory.instruction}", "bold")
    if result.hint:
        say(f"Guidance: {result.hint}")
    sides = [Column(name, no_wrap=True) for name in ("BASE", "HINT")[: 1 + bool(result.hint)]]
    table = Table(Column("from step", no_wrap=True), *sides, "the original step", box=box.SIMPLE_HEAD, show_edge=False)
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
