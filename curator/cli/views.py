"""Trajectories and repairs, as the terminal shows them."""

from collections.abc import Mapping, Sequence

from rich.console import Group
from rich.table import Table
from rich.text import Text

from curator.cli.terminal import figure_columns, new_table, out, plain, print_json, say
from curator.evaluation.metrics import row_utility
from curator.repair.cost_estimate import Estimate
from curator.report.answers import describe_utility, lost_hint
from curator.report.costs import incidents
from curator.report.failures import parting_step
from curator.report.page_data import step_parts
from replay.actions.conversation import shorten
from replay.actions.tool_calls import show_call
from replay.records import Episode, Row, Step, Trajectory, Usage, Verdict
from replay.store.run import Run

_BRIEF_CHARS = 400


def verdict_text(verdict: Verdict | None) -> Text:
    if verdict is None:
        return Text("quarantined", "yellow")
    return Text(verdict.describe(), "green" if verdict.passed else "red")


def outcome_text(episode: Episode) -> Text:
    origin = episode.origin if isinstance(episode, Trajectory) else None
    verdict = Text("not judged", "yellow") if origin and not episode.verdict else verdict_text(episode.verdict)
    notes = [*incidents(episode), episode.fault, origin and origin.fidelity]
    return Text(", ").join([verdict, *(plain(text) for text in notes if text)])


def print_reason(verdict: Verdict | None) -> None:
    if verdict and verdict.reason:
        say(f"The check: {verdict.reason}")


def print_trajectory(trajectory: Trajectory) -> None:
    say(f"{trajectory.id} by {trajectory.actor}", "bold")
    if origin := trajectory.origin:
        say(f"From {origin.source}, {origin.fidelity}" + f": {origin.reason}" * bool(origin.reason), "dim")
    say(f"Task: {trajectory.instruction or trajectory.messages[-1].content}")
    for step_id, step in enumerate(trajectory.steps):
        out.rule(f"Step {step_id}", align="left", style="dim")
        if step.reply or step.calls is None:
            say(step.reply)
        if step.error:
            say(step.error, "red")
        if step.calls is None:
            say(step.output.rstrip(), "cyan")
        for call in step.calls or ():
            say(show_call(call))
            say(call.result or "", "red" if call.failed else "cyan")
        for message in step.followup:
            say(f"User: {message.content}", "bold")
    out.rule(style="dim")
    out.print(outcome_text(trajectory))
    print_reason(trajectory.verdict)


def print_repair(run: Run, row: Row) -> None:
    """The mistake, the hint, and both branches under the seed where they differ most."""
    if row.repair is None:
        say(f"{row.system}: {row.status}, {row.reason}")
        return
    trajectory, step_id, hint = run.find(row.trajectory_id), row.repair.step_id, row.repair.repair_hint
    say(f"Task {trajectory.task_id}: {trajectory.instruction}", "bold")
    out.print(Text.assemble("The actor ", outcome_text(trajectory), ":"))
    out.print(_steps(trajectory.steps, 0, marked=step_id))
    print_reason(trajectory.verdict)
    say(f"\n{row.system}: go back to step {step_id}.\nGuidance: {hint}", "bold")

    gaps = {pair.seed: abs(pair.hint.score - pair.base.score) for pair in row.pairs if pair.hint and pair.base}
    seed = max(gaps, key=lambda key: gaps[key], default=None)
    if seed is not None:
        hinted, base = (run.branch(row.identity, trajectory.id, step_id, seed, given) for given in (hint, None))
        parting = parting_step(trajectory.steps, hinted, base) if hinted and base else None
        for name, branch in (("HINT", hinted), ("BASE", base)):
            if branch:
                out.print(Text.assemble(f"\n{name} branch, seed {seed}, ", outcome_text(branch), ":"))
                out.print(_steps(branch.steps, step_id, marked=parting))
                print_reason(branch.verdict)
        if parting is not None:
            say(f"\nHINT and BASE part at step {parting}.", "dim")

    seeds = new_table("seed", "HINT", "BASE")
    for pair in row.pairs:
        seeds.add_row(str(pair.seed), verdict_text(pair.hint), verdict_text(pair.base))
    out.print("", seeds)
    say(f"No utility: {row.reason}" if row_utility(row) is None else describe_utility(row), "bold")
    if row.drift:
        say(f"The output of step(s) {', '.join(map(str, row.drift))} drifted harmlessly from the record.", "dim")
    if lost := lost_hint(row):
        say(lost, "yellow")


def print_quarantined(lines: Sequence[str]) -> None:
    if lines:
        say("\n  ".join(lines) + "\n", "yellow")


def usage_json(usage: Mapping[str, Usage]) -> dict[str, object]:
    return {role: used.model_dump() for role, used in usage.items()}


def estimate_json(estimate: Estimate) -> dict[str, object]:
    fields = {"count": estimate.pieces, "most_requests": estimate.most_requests, "basis": estimate.basis}
    return {"dry_run": True, **estimate.total.model_dump(), "estimate": usage_json(estimate.usage), **fields}


def print_estimate(estimate: Estimate, unit: str, as_json: bool) -> None:
    if as_json:
        print_json(estimate_json(estimate))
        return
    say(f"Dry run: {estimate.pieces} {unit}. Nothing was asked or written.", "bold")
    columns = {"requests": "requests", "prompt_tokens": "tokens read"}
    if estimate.total.cached_tokens:
        columns["cached_tokens"] = "of them cached"
    columns["tokens"] = "tokens written"
    table = new_table("estimate", *figure_columns(*columns.values()))
    for role, used in (*estimate.usage.items(), ("in all", estimate.total)):
        table.add_row(role, *(f"{getattr(used, name):,}" for name in columns))
    out.print(table)
    say(f"{estimate.basis}\nIf every turn is used, it takes {estimate.most_requests:,} requests.", "dim")
    say("--token-budget N sets a limit.", "dim")


def _steps(steps: Sequence[Step], first: int, marked: int | None = None) -> Table:
    grid = Table.grid(padding=(0, 1))
    grid.add_column(justify="right", no_wrap=True, min_width=4)
    grid.add_column(overflow="fold")
    for step_id, step in enumerate(steps, start=first):
        style = "bold yellow" if step_id == marked else ""
        parts = (part for part in step_parts(step) if part[0] != "words" or not step.code)
        shown = Group(*(_part(kind, text, style) for kind, text in parts))
        grid.add_row(Text(f"{'> ' * (step_id == marked)}{step_id}", style or "dim"), shown)
    return grid


def _part(kind: str, text: str, style: str) -> Text:
    if kind == "user":
        return plain(f"User: {text}", "bold")
    if kind in ("output", "error"):
        return plain(shorten(text, _BRIEF_CHARS), "red" if kind == "error" else "cyan")
    return plain(text, style)
