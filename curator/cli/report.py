"""`curator report`."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Literal

from rich import box
from rich.table import Column, Table
from rich.text import Text
from typer import Argument, Option

from curator.cli.options import Json
from curator.cli.terminal import new_table, note, out, plain, print_json, say
from curator.cli.views import print_quarantined, usage_json
from curator.evaluation.summary import Summary, summarise
from curator.repair.earlier import reused_in
from curator.repair.repeats import rows_of
from curator.report.answers import TERMS, counted
from curator.report.findings import Findings
from curator.report.kinds import Kind
from curator.report.page import write_page
from curator.report.tables import MEANINGS, METHOD, TextTable, text_tables, to_csv, to_markdown
from curator.report.tradeoffs import coverage_table, worth_table
from replay.errors import BadInput
from replay.records import Row, Usage
from replay.store.jsonl import read_records
from replay.store.run import Run, read_run

Form = Literal["table", "json", "csv", "markdown"]
_LISTED = 8


def report(
    paths: Annotated[list[Path], Argument(metavar="RUN|ROWS.jsonl…", help="Run folders and rows files.")],
    form: Annotated[Form, Option("--format", help="What to print.")] = "table",
    kinds: Annotated[bool, Option("--kinds", help="List every kind and unrepaired task, in JSON too.")] = False,
    tokens: Annotated[
        bool, Option("--tokens", help="Set repair against rewinding and restarting, at equal tokens.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Say whether each system helped, what goes wrong and what is still broken. A run also gets its report.html."""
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
        print_summary(summary, list(notes), "json" if as_json else form, None, findings, kinds, tokens)
        for run in runs:
            try:
                page = write_page(run, summary, findings) if len(paths) == 1 else write_page(run)
                note(f"The report: {page}")
            except OSError as error:
                note(f"warning: cannot write report.html in {run.folder}: {error.strerror}", "yellow")


def report_on(
    run: Run, *, as_json: bool, usage: Mapping[str, Usage] | None = None, reused: Mapping[str, int] | None = None
) -> Path:
    """Print the run's tables and write its page. `usage` and `reused` are the command's own."""
    rows = rows_of(run)
    summary, findings = summarise(rows), Findings(rows, [run])
    own: dict[str, object] = {} if usage is None else {"usage": usage_json(usage)}
    reused = reused or reused_in(run)
    if own or any(reused.values()):  # Otherwise the result is just what `report` gives.
        own["reused"] = reused
    print_summary(summary, list(run.header.notes.values()), "json" if as_json else "table", own, findings)
    return write_page(run, summary, findings)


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
        # Only when asked: the rest follows from rows alone, and is the same for a run and for its rows.jsonl.
        result |= _kinds_json(findings) if findings and every_kind else {}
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
            _print_kinds(findings, every_kind)
    elif form == "markdown":
        sys.stdout.write(to_markdown(summary, [*lost, *notes]))
    else:
        if findings:
            _print_answers(findings)
            print_quarantined(lost)
            _print_kinds(findings, every_kind)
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
            out.print(plain("\n".join(answer.paragraphs) + "\n"))
    out.print(plain(TERMS + "\n", "dim"))


def _print_kinds(findings: Findings, everything: bool) -> None:
    most, tasks = None if everything else _LISTED, list(findings.unrepaired.items())
    if findings.kinds:
        say("What goes wrong", "bold")
        numbers = (Column(title, justify="right", no_wrap=True) for title in ("failures", "repaired"))
        words = Column("kind, and the hint that works best", overflow="fold")
        table = new_table(*numbers, words)
        for kind in findings.kinds[:most]:
            share = f"{kind.repaired / kind.tried:.0%}" if kind.tried else "-"
            share += f", {kind.quarantined} quarantined" if kind.quarantined else ""
            best = f"\n{kind.best.text} (mean U {kind.best.mean_u:+.2f})" if kind.best else ""
            table.add_row(str(len(kind.failures)), share, Text.assemble(plain(kind.name), plain(best, "cyan")))
        out.print(table, "")
    if tasks:
        count = counted(sum(len(failures) for _, failures in tasks), "failure")
        listed = ", ".join(f"{task} ({len(failures)})" for task, failures in tasks[:most])
        out.print(plain(f"Repaired by no system: {count}. By task: {listed}\n"))
    if most and max(len(findings.kinds), len(tasks)) > most:
        say(f"These are the first {most}. `curator report --kinds` lists them all.\n", "dim")


def _kinds_json(findings: Findings) -> dict[str, object]:
    def described(kind: Kind) -> dict[str, object]:
        counts = {
            "n": len(kind.failures),
            "tried": kind.tried,
            "repaired": kind.repaired,
            "quarantined": kind.quarantined,
        }
        return {"name": kind.name, **counts, "best_hint": kind.best, "trajectory_ids": [f.id for f in kind.failures]}

    unrepaired = {task: [failure.id for failure in failures] for task, failures in findings.unrepaired.items()}
    return {"kinds": [described(kind) for kind in findings.kinds], "unrepaired": unrepaired}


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
