"""`curator show`."""

from collections import defaultdict
from typing import Annotated

from rich.table import Column
from typer import Option

from curator.cli.options import Json, RunFolder
from curator.cli.terminal import new_table, out, plain, print_json, say
from curator.cli.views import outcome_text, print_quarantined, print_trajectory
from curator.evaluation.metrics import row_utility
from curator.repair.repeats import rows_of
from curator.report.answers import describe_row, lost_hint
from curator.report.findings import Findings
from curator.report.mistakes import one_line
from replay.store.run import Run, read_run


def show(
    folder: RunFolder,
    which: Annotated[str | None, Option("--id", metavar="TRAJECTORY|TASK", help="Read this one step by step.")] = None,
    as_json: Json = False,
) -> None:
    """List a run's trajectories, or read one."""
    with read_run(folder) as run:
        if which is None:
            _list(run, as_json)
        elif as_json:
            print_json(run.find(which).model_dump())
        else:
            _read(run, which)


def _list(run: Run, as_json: bool) -> None:
    entries, lines = [], []
    utilities: dict[str, dict[str, float | None]] = defaultdict(dict)
    for row in run.rows:
        if not row.control:
            utilities[row.trajectory_id][row.system] = row_utility(row)
    for trajectory in run.trajectories:
        brief = trajectory.model_dump(
            include={"id", "task_id", "actor", "verdict", "ending", "flags", "fault", "origin"}
        )
        entries.append(brief | {"num_steps": len(trajectory.steps), "u": utilities[trajectory.id]})
        outcome = outcome_text(trajectory)
        if trajectory.verdict and trajectory.verdict.reason:
            outcome += plain(f"\n{one_line(trajectory.verdict.reason)}", "dim")
        lines.append((trajectory.id, len(trajectory.steps), outcome, trajectory.instruction[:200]))
    if as_json:
        print_json(sorted(entries, key=lambda entry: str(entry["id"])))
        return
    columns = Column("trajectory", no_wrap=True), "steps", "verdict", Column("U", no_wrap=True), "task"
    table = new_table(*columns)
    for name, steps, outcome, task in sorted(lines, key=lambda line: line[0]):
        best = max((u for u in utilities[name].values() if u is not None), default=None)
        table.add_row(plain(name), str(steps), outcome, "" if best is None else f"{best:+z.2f}", plain(task))
    out.print(table)
    if len(run.rows):
        say("U is what the best system's hint gained over no hint, from -1.25 to +1.25.", "dim")
    print_quarantined(Findings(run.rows, [run]).quarantined.lines())


def _read(run: Run, which: str) -> None:
    trajectory = run.find(which)
    print_trajectory(trajectory)
    rows = rows_of(run, trajectory.id)
    for row in rows:
        say(f"{row.system}: {describe_row(row)}")
        if lost := lost_hint(row):
            say(lost, "yellow")
    tried = {row.repair for row in rows}
    for stored in run.proposals:
        repair = stored.proposal.repair
        unproven = repair not in tried and not run.rows.get((stored.system, trajectory.id))
        if repair and stored.trajectory_id == trajectory.id and unproven:
            say(f"{stored.system}: step {repair.step_id}, '{repair.repair_hint}', unproven")
