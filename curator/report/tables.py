"""A summary as tables of text, and as Markdown and CSV."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from curator.evaluation.intervals import Interval
from curator.evaluation.metrics import ALL_METRICS, METRICS, NO_REPAIR, OVER_ALL_ROWS, PARTS_OF_U, Metric, repair_at
from curator.evaluation.summary import Figures, Intervals, Summary
from replay.limits import MAX_SEEDS

COUNTS = ("n", "invalid", "quarantined", "paired", "leaks", "abstained")
METHOD = "Rates are in percent. Brackets hold 95% intervals from a bootstrap over scenarios."
SHARED_ONLY = "A difference uses only the N failures that both systems have a row for."
DIFFERENCES = "Differences"
_SPLIT = "A lead that comes from a lower BASE part passes no more episodes: the system only chose harder steps."
MEANINGS = {
    **{metric.title: metric.meaning for metric in map(repair_at, range(1, MAX_SEEDS + 1))},
    **{metric.title: metric.meaning for metric in ALL_METRICS},
    "N": "Failures that the system tried.",
    "invalid": "Those for which it gave no valid repair.",
    "abstained": "Those for which it chose to give no hint.",
    "quarantined": "Failures lost to a fault. They are not in N.",
    "paired": "Rows with all their replays, which U needs.",
    "leaks": "Hints that give the expected answer away.",
}
"""Of each column, by its title."""
_COUNT_TITLES = {"n": "N"}
_MARKDOWN = re.compile(r"[\\`*_\[\]<>|~&!$]")


@dataclass(frozen=True)
class Cell:
    value: str
    interval: str = ""


@dataclass(frozen=True)
class TextTable:
    title: str
    labels: Sequence[str]
    """The headers of the columns that name a line. The others hold figures."""
    headers: Sequence[str]
    lines: Sequence[tuple[Sequence[str], Sequence[Cell]]]
    caption: str = ""


def text_tables(summary: Summary, *, every_difference: bool = False, as_published: bool = False) -> list[TextTable]:
    """Unless `every_difference`, systems are set only against their parents and controls, if any has one.

    The metrics over all rows are shown where they can differ from the others. With `as_published`, invalid rows
    alone do not bring them in, so that the table has CuratorRL's columns.
    """
    systems = summary.systems
    skipped = any(s.macro["abstained"] or (s.macro["invalid"] and not as_published) for s in systems.values())
    metrics = [*METRICS, *(OVER_ALL_ROWS if skipped else ()), *map(repair_at, summary.further_ks)]
    shown = [key for key in COUNTS if key in COUNTS[:3] or any(_is_news(key, s.macro) for s in systems.values())]
    headers = [*(metric.title for metric in metrics), *(_COUNT_TITLES.get(key, key) for key in shown)]

    def cells(figures: Figures, intervals: Intervals) -> list[Cell]:
        return [*_metric_cells(metrics, figures, intervals), *(Cell(str(figures[key])) for key in shown)]

    macro = [([name], cells(system.macro, system.intervals.macro)) for name, system in systems.items()]
    actors = sorted({actor for system in systems.values() for actor in system.actors})
    title = f"Systems, on failures of {actors[0]}" if len(actors) == 1 else f"Systems, mean over {len(actors)} actors"
    tables = [TextTable(title, ["system"], headers, macro)]

    related = [difference for difference in summary.differences if difference.relation]
    recipes = {name for name, system in systems.items() if system.training_seeds}
    minor = {name for recipe in recipes for name in systems[recipe].training_seeds}
    minor |= {name for name, system in systems.items() if system.control_of}
    if recipes:
        related = [d for d in summary.differences if d.relation or not {d.system, d.against} & minor]
    if differences := summary.differences if every_difference or not related else related:
        parts = [metric for metric in METRICS if metric.key == "mean_u"] + [*PARTS_OF_U]
        for name, own, caption in (
            (DIFFERENCES, metrics, SHARED_ONLY),
            ("Where differences in U come from", parts, _SPLIT),
        ):
            lines = [
                ([d.system, d.against], [*_metric_cells(own, d.macro, d.intervals, signed=True), Cell(str(d.n))])
                for d in differences
            ]
            tables.append(TextTable(name, ["system", "minus"], [*(m.title for m in own), "N"], lines, caption))
    for actor in actors if len(actors) > 1 else ():
        lines = [
            ([name], cells(system.actors[actor], system.intervals.actors[actor]))
            for name, system in systems.items()
            if actor in system.actors
        ]
        tables.append(TextTable(f"On failures of {actor}", ["system"], headers, lines))
    return tables


def to_markdown(summary: Summary, notes: Sequence[str]) -> str:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(cells)} |"

    blocks = []
    for table in text_tables(summary, as_published=True):
        rule = ["---"] * len(table.labels) + ["---:"] * len(table.headers)
        body = [
            line([*map(_escape, names), *(f"{cell.value} {cell.interval}".strip() for cell in cells)])
            for names, cells in table.lines
        ]
        blocks += [f"### {_escape(table.title)}", "\n".join([line([*table.labels, *table.headers]), line(rule), *body])]
    sizes = {name: system.macro["n"] for name, system in summary.systems.items()}
    if any(d.n < max(sizes[d.system] or 0, sizes[d.against] or 0) for d in summary.differences):
        blocks.append(SHARED_ONLY)
    return "\n\n".join([*blocks, METHOD, *map(_escape, (*summary.warnings, *notes))]) + "\n"


def to_csv(summary: Summary) -> str:
    """One line per system and actor, per system's macro, and per difference. Rates are fractions."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")

    def titles(metrics: Sequence[Metric]) -> list[str]:
        return [f"{metric.key}{end}" for metric in metrics for end in ("", "_low", "_high")]

    def numbers(metrics: Sequence[Metric], values: Figures, intervals: Intervals) -> list[float | None]:
        return [n for m in metrics for n in (values[m.key], *(intervals[m.key] or (None, None)))]

    # Later columns go last, so that the released ones keep their places.
    later = [*OVER_ALL_ROWS, *PARTS_OF_U, *map(repair_at, summary.further_ks)]
    writer.writerow(["kind", "system", "actor", "against", *titles(METRICS), *COUNTS, *titles(later)])
    for names, values, intervals in _csv_lines(summary):
        published, ours = (numbers(metrics, values, intervals) for metrics in (METRICS, later))
        writer.writerow([*map(_defuse, names), *published, *(values.get(key) for key in COUNTS), *ours])
    return text.getvalue()


def _csv_lines(summary: Summary) -> Iterator[tuple[Sequence[str], Figures, Intervals]]:
    for name, system in summary.systems.items():
        yield ("macro", name, "", ""), system.macro, system.intervals.macro
        for actor, figures in system.actors.items():
            yield ("actor", name, actor, ""), figures, system.intervals.actors[actor]
    for d in summary.differences:
        yield ("difference", d.system, "", d.against), d.macro | {"n": d.n}, d.intervals


def format_figure(value: float | None, metric: Metric, *, signed: bool = False) -> str:
    if value is None:
        return "-"
    return f"{value:+z.3f}" if metric.lowest < 0 else f"{100 * value:{'+' * signed}z.1f}"


def _metric_cells(
    metrics: Sequence[Metric], figures: Figures, intervals: Intervals, *, signed: bool = False
) -> list[Cell]:
    def cell(metric: Metric, interval: Interval | None) -> Cell:
        ends = ", ".join(format_figure(end, metric).removeprefix("+") for end in interval or ())
        return Cell(format_figure(figures[metric.key], metric, signed=signed), f"[{ends}]" if ends else "")

    return [cell(metric, intervals[metric.key]) for metric in metrics]


def _is_news(key: str, figures: Figures) -> bool:
    expected = (figures["n"] or 0) - sum(figures[status] or 0 for status in NO_REPAIR) if key == "paired" else 0
    return figures[key] != expected


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _escape(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", _one_line(text))


def _defuse(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    text = _one_line(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
