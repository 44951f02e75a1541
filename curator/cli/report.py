"""`curator report`."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated, Literal

from rich import box
from rich.table import Table
from rich.text import Text
from typer import Argument, Context, Option

from curator.cli.kinds import kinds_json, print_kinds
from curator.cli.options import Json, flag, takes
from curator.cli.running import run_command
from curator.cli.terminal import note, out, plain, print_json, say
from curator.cli.views import print_quarantined, usage_json
from curator.commands.describe import describe_kinds
from curator.commands.next_steps import next_steps
from curator.commands.report import write_report
from curator.evaluation.summary import Summary, summarise
from curator.plan.choices import Choices
from curator.plan.runs import RunPlan
from curator.repair.earlier import reused_in
from curator.repair.repeats import rows_of
from curator.report.answers import TERMS
from curator.report.findings import Findings
from curator.report.page import NextStep, is_stale
from curator.report.tables import MEANINGS, METHOD, TextTable, text_tables, to_csv, to_markdown
from curator.report.tradeoffs import coverage_table, worth_table
from replay.errors import BadInput
from replay.records import Row, Usage
from replay.store.jsonl import read_records
from replay.store.run import Run, read_run, require_run, write_run

Form = Literal["table", "json", "csv", "markdown"]


@takes("curator_url", "overrides", curator=flag("curator.name", "NAME", "Another chat model for --describe."))
def report(
    chosen: Choices,
    context: Context,
    paths: Annotated[list[Path], Argument(metavar="RUN|ROWS.jsonl…", help="Run folders and rows files.")],
    form: Annotated[Form, Option("--format", help="What to print.")] = "table",
    kinds: Annotated[bool, Option("--kinds", help="List every kind and unrepaired task, in JSON too.")] = False,
    tokens: Annotated[
        bool, Option("--tokens", help="Set repair against rewinding and restarting, at equal tokens.")
    ] = False,
    describe: Annotated[
        bool, Option("--describe", help="Have the run's curator put each kind into a sentence.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Say whether each system helped, what goes wrong, and what to do next. A run also gets its report.html."""
    if describe or context.params["curator"] or context.params["curator_url"]:
        _describe(paths, chosen)
    elif chosen.table:
        raise BadInput("--set is for the model of --describe")
    rows: list[Row] = []
    with ExitStack() as stack:
        runs = [stack.enter_context(read_run(path)) for path in paths if path.is_dir()]
        folders = {run.folder: run for run in runs}
        for path in paths:
            rows += rows_of(folders[path]) if path in folders else read_records(path, Row)
        if not rows and not runs:
            raise BadInput(f"there is no row in {', '.join(map(str, paths))}")
        summary, findings = summarise(rows), Findings(rows, runs)
        if tokens and not findings.worth:
            raise BadInput("--tokens needs a run whose repairs were replayed, with the tokens of their branches")
        notes = dict.fromkeys(text for run in runs for text in run.header.notes.values())
        # The pages come first, since printing ends when a reader such as `head` has had enough.
        pages = [_try_page(run, *((summary, findings) if len(paths) == 1 else ())) for run in runs]
        steps = next_steps(runs[0], findings) if runs and len(paths) == 1 else []
        form = "json" if as_json else form
        print_summary(summary, list(notes), form, {"next": steps} if kinds else None, findings, kinds, tokens)
        if form == "table":
            print_next_steps(steps)
        for page in filter(None, pages):
            note(f"The report: {page}")


def _describe(paths: Sequence[Path], chosen: Choices) -> None:
    if len(paths) > 1:
        raise BadInput("--describe takes one run, which keeps the sentences")
    require_run(paths[0])
    with write_run(paths[0]) as run:
        run_command(describe_kinds, RunPlan(run, chosen))


def print_next_steps(steps: Sequence[NextStep]) -> None:
    if steps:
        say("\nWhat to do next", "bold")
    for number, step in enumerate(steps, start=1):
        say(f"{number}. {step.text}")
        for command in step.commands:
            say(f"   {command}", "cyan")


def _try_page(run: Run, summary: Summary | None = None, findings: Findings | None = None) -> Path | None:
    try:
        return write_report(run, summary, findings)
    except OSError as error:
        note(f"warning: cannot write report.html in {run.folder}: {error.strerror}", "yellow")
        return None


@contextmanager
def page_kept_fresh(folder: Path) -> Iterator[None]:
    """Around a command that adds to a run. If the run has a page, that is brought up to date, also after an error."""
    try:
        yield
    except Exception:  # An interrupt is not kept waiting.
        _refresh_page(folder)
        raise
    _refresh_page(folder)


@contextmanager
def updating(folder: Path) -> Iterator[Run]:
    with page_kept_fresh(folder), write_run(folder) as run:
        yield run


def _refresh_page(folder: Path) -> None:
    with suppress(BadInput, OSError):
        if is_stale(folder):
            with read_run(folder) as run:
                _try_page(run)


def report_on(
    run: Run,
    *,
    as_json: bool,
    usage: Mapping[str, Usage] | None = None,
    reused: Mapping[str, int] | None = None,
    print_more: Callable[[], None] = lambda: None,
) -> Path:
    """Write the run's page, and print its tables and what to do next. `usage` and `reused` are the command's own."""
    rows = rows_of(run)
    summary, findings = summarise(rows), Findings(rows, [run])
    own: dict[str, object] = {} if usage is None else {"usage": usage_json(usage)}
    reused = reused or reused_in(run)
    if own or any(reused.values()):  # Otherwise the result is just what `report` gives.
        own["reused"] = reused
    page = write_report(run, summary, findings)
    print_summary(summary, list(run.header.notes.values()), "json" if as_json else "table", own, findings)
    if not as_json:
        print_more()
        print_next_steps(next_steps(run, findings))
    return page


def print_summary(
    summary: Summary,
    notes: Sequence[str],
    form: Form,
    of_command: Mapping[str, object] | None = None,
    findings: Findings | None = None,
    every_kind: bool = False,
    tokens: bool = False,
) -> None:
    for warning in summary.warnings:
        note(f"warning: {warning}", "yellow")
    lost = findings.quarantined.lines() if findings else []
    if form == "json":
        result = summary.model_dump() | {"notes": notes, **(of_command or {})}
        result |= {"quarantined": findings.quarantined} if findings and lost else {}
        result |= _answers_json(findings) if findings else {}
        result |= kinds_json(findings) if findings and every_kind else {}
        result |= {"tokens": findings.worth} if findings and tokens else {}
        print_json(result | ({"abstention": findings.coverage} if findings and findings.coverage else {}))
    elif form == "csv":
        sys.stdout.write(to_csv(summary))
        for line in lost:
            note(line, "yellow")
    elif not summary.systems:
        say("There are no rows. `curator repair RUN` makes one for each failed trajectory.")
        print_quarantined(lost)
        if findings and form == "table":
            print_kinds(findings, every_kind)
    elif form == "markdown":
        sys.stdout.write(to_markdown(summary, [*lost, *notes]))
    else:
        if findings:
            _print_answers(findings)
            print_quarantined(lost)
            print_kinds(findings, every_kind)
        tables = text_tables(summary)
        tables += [worth_table(findings.worth)] if findings and tokens else []
        tables += [coverage_table(*own) for own in findings.coverage.items()] if findings else []
        for table in tables:
            say(table.title, "bold")
            if table.caption:
                say(table.caption, "dim")
            _print_table(table)
        for text in (*(f"{title}: {MEANINGS[title]}" for title in tables[0].headers), METHOD, *notes):
            say(text, "dim")


def _print_answers(findings: Findings) -> None:
    for answer in findings.answers:
        if not answer.control_of:
            say(f"{answer.system}: {answer.headline}", "bold")
            out.print(plain("\n".join(findings.paragraphs(answer)) + "\n"))
    out.print(plain(TERMS + "\n", "dim"))


def _answers_json(findings: Findings) -> dict[str, object]:
    """A file of rows gives the same `answers` as its run, and no `totals`."""
    totals = {"episodes": findings.episodes, "failures": len(findings.failures), "costs": findings.prices}
    answers = {answer.system: answer for answer in findings.answers}
    return {"answers": answers, "totals": totals} if findings.episodes else {"answers": answers}


def _print_table(table: TextTable) -> None:
    """In as many parts as it takes to fit the terminal, since a figure that is cut short misleads."""
    widths = [
        max(len(title), *(len(text) for _, cells in table.lines for text in (cells[i].value, cells[i].interval))) + 2
        for i, title in enumerate(table.headers)
    ]
    names = sum(min(max(len(line[0][i]) for line in table.lines), 20) + 2 for i in range(len(table.labels)))
    parts: list[list[int]] = []
    for column, width in enumerate(widths):
        if not parts or names + sum(widths[i] for i in parts[-1]) + width > out.width:
            parts.append([])
        parts[-1].append(column)
    for columns in parts:
        drawn = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1), pad_edge=False)
        for label in table.labels:
            drawn.add_column(label, overflow="fold")
        for column in columns:
            drawn.add_column(table.headers[column], justify="right", no_wrap=True)
        for labels, cells in table.lines:
            shown = [cells[column] for column in columns]
            figures = (Text.assemble(cell.value, (f"\n{cell.interval}" * bool(cell.interval), "dim")) for cell in shown)
            drawn.add_row(*map(plain, labels), *figures)
        out.print(drawn, "")
