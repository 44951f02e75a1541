"""The kinds of failure, in the terminal and in JSON."""

from rich.table import Table
from rich.text import Text

from curator.cli.terminal import out, plain, say
from curator.report.answers import counted
from curator.report.findings import Findings
from curator.report.kinds import Kind
from curator.report.page_data import example_lines, kind_counts

_LISTED = 8
_STYLES = {"Before": "red", "After": "green", "Best hint": "cyan"}


def print_kinds(findings: Findings, everything: bool) -> None:
    most, tasks = None if everything else _LISTED, list(findings.unrepaired.items())
    if findings.kinds:
        say("What goes wrong\n", "bold")
    for kind in findings.kinds[:most]:
        out.print(Text.assemble(plain(kind.name, "bold"), f" ({kind_counts(kind)})"), soft_wrap=True)
        lines = [("Example", kind.example.trajectory_id), *example_lines(kind)]
        if sentence := findings.sentences.get(kind.id):
            lines.insert(0, ("Model-written", f"{sentence.text} ({sentence.model})"))
        if best := kind.best:
            lines.append(("Best hint", f"{best.text} (mean U {best.mean_u:+z.2f} in {counted(best.uses, 'use')})"))
        grid = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
        grid.add_column(style="dim", no_wrap=True)
        grid.add_column(overflow="fold")
        for label, text in lines:
            grid.add_row(plain(label), plain(text, _STYLES.get(label, "")))
        out.print(grid, "")
    if tasks:
        count = counted(sum(len(failures) for _, failures in tasks), "failure")
        listed = ", ".join(f"{task} ({len(failures)})" for task, failures in tasks[:most])
        out.print(plain(f"Repaired by no system: {count}. By task: {listed}\n"))
    if most and max(len(findings.kinds), len(tasks)) > most:
        say(f"These are the first {most}. `curator report --kinds` lists them all.\n", "dim")


def kinds_json(findings: Findings) -> dict[str, object]:
    def described(kind: Kind) -> dict[str, object]:
        sentence = findings.sentences.get(kind.id)
        return {
            "id": kind.id,
            "name": kind.name,
            "model_written": sentence and {"text": sentence.text, "model": sentence.model},
            "n": len(kind.failures),
            "tried": kind.tried,
            "repaired": kind.repaired,
            "quarantined": kind.quarantined,
            "best_hint": kind.best,
            "example": kind.example,
            "trajectory_ids": [failure.id for failure in kind.failures],
            "also_in": [failure.id for failure in kind.also],
        }

    unrepaired = {task: [failure.id for failure in failures] for task, failures in findings.unrepaired.items()}
    return {"kinds": [described(kind) for kind in findings.kinds], "unrepaired": unrepaired}
