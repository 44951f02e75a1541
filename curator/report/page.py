"""report.html: one file that needs no network."""

import base64
import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain, starmap
from pathlib import Path
from urllib.parse import quote

import jinja2
from markupsafe import Markup

from curator.evaluation.metrics import METRICS
from curator.evaluation.summary import Summary, summarise
from curator.repair.repeats import rows_of
from curator.report.answers import FEWEST_FAILURES, TERMS, counted
from curator.report.budgets import MEASURES
from curator.report.costs import count_costs
from curator.report.findings import Findings
from curator.report.page_data import brief, chunk, example_lines, index_entry, kind_counts
from curator.report.plots import CurvePlot, Histogram, IntervalPlot, curve_plot, interval_plot, position_histogram
from curator.report.tables import DIFFERENCES, MEANINGS, METHOD, text_tables
from curator.report.tradeoffs import coverage_table, worth_table
from replay.records import Row
from replay.store.output_folder import write_view
from replay.store.run import Run

_PARTS = Path(__file__).with_name("page_parts")
_SCRIPTS = ("elements.js", "failure.js", "report.js")
_CODE = re.compile(r"(?<!`)`([^`\n]+)`(?!`)")
_PAGE = "report.html"


@dataclass(frozen=True)
class NextStep:
    text: str
    """Words in backticks are code."""
    commands: Sequence[str] = ()


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(_PARTS), autoescape=True, trim_blocks=True)
    environment.filters |= {"counted": counted, "brief": brief, "escaped": lambda name: quote(name, safe="")}
    environment.filters |= {"kind_counts": kind_counts, "example_lines": example_lines, "pieces": _CODE.split}
    return environment.get_template("report.html")


def write_page(
    run: Run, summary: Summary | None = None, findings: Findings | None = None, steps: Sequence[NextStep] = ()
) -> Path:
    """`summary` and `findings` are those of this run alone."""
    summary = summary or summarise(rows_of(run))
    findings = findings or Findings(rows_of(run), [run])
    failures = findings.failures
    rows = [row for failure in failures for row in failure.rows]
    script = "".join((_PARTS / name).read_text(encoding="utf-8") for name in _SCRIPTS)
    stuck = {failure: place for place, failure in enumerate(chain(*findings.unrepaired.values()), start=1)}
    pieces = _template().generate(
        name=run.folder.resolve().name,
        header=run.header,
        episodes=len(run.trajectories),
        summary=summary,
        findings=findings,
        few={answer.system for answer in findings.answers if answer.clarity == "few"},
        steps=steps,
        terms=TERMS,
        meanings=MEANINGS,
        method=METHOD,
        tables=text_tables(summary) if rows else [],
        differences=[t for t in text_tables(summary, every_difference=True) if t.title == DIFFERENCES] if rows else [],
        plots=list(_plots(summary, findings)) if rows else [],
        histograms=_histograms(rows),
        curves=list(_curves(findings)),
        tradeoffs=[
            *([worth_table(findings.worth)] if findings.worth else []),
            *starmap(coverage_table, findings.coverage.items()),
        ],
        costs=count_costs(run),
        drifted=sum(bool(row.drift) for row in rows),
        index={
            "systems": [answer.system for answer in findings.answers],
            "seniority": list(dict.fromkeys(row.system for row in run.rows)),
            "kinds": [{"id": kind.id, "name": kind.name} for kind in findings.kinds],
            "failures": [index_entry(one, findings.kinds_of[one], stuck.get(one, 0)) for one in failures],
        },
        chunks=map(chunk, failures),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    page = run.folder / _PAGE
    return write_view(page, (piece.encode() for piece in pieces), keep_older=_is_a_report(page))


def is_stale(folder: Path) -> bool:
    """Whether the run has a page, and has been added to since."""
    pages = [path.stat().st_mtime_ns for path in (folder / _PAGE, *folder.glob("report-new*.html")) if path.is_file()]
    return bool(pages) and any(path.stat().st_mtime_ns >= max(pages) for path in folder.glob("*.jsonl"))


def _is_a_report(path: Path) -> bool:
    """Whether it begins and ends as our pages do. Earlier releases left no receipt for theirs."""
    page = path.read_bytes() if path.is_file() else b""
    return b": canopy-curator report</title>" in page[:2000] and page.rstrip().endswith(b"</html>")


def _plots(summary: Summary, findings: Findings) -> Iterator[IntervalPlot]:
    """A figure from too few cases gets no mark: a lone dot with no interval would look like the surest of all."""
    few = {answer.system for answer in findings.answers if answer.clarity == "few"}
    mean_u, passes = (next(m for m in METRICS if m.key == key) for key in ("mean_u", "mean_pass_at_3"))
    systems = {answer.system: summary.systems[answer.system] for answer in findings.answers}
    for metric, title in ((passes, "Replays that pass with the hint (mean-pass@3), %"), (mean_u, "Mean U")):
        entries = [
            (name, system.macro[metric.key], system.intervals.macro[metric.key], system.control_of is not None)
            if name not in few
            else (name, None, None, True)
            for name, system in systems.items()
        ]
        yield interval_plot(title, metric, entries)
    related = [
        (
            f"{d.system} minus {d.against.removeprefix(f'{d.system} / ')}",
            d.macro["mean_u"],
            d.intervals["mean_u"],
            False,
        )
        for d in summary.differences
        if d.relation and d.n >= FEWEST_FAILURES and d.intervals["mean_u"]
    ]
    if related:
        yield interval_plot("Difference in mean U, on shared failures only", mean_u, related)


def _curves(findings: Findings) -> Iterator[CurvePlot]:
    """For the system that passes most."""
    for system, worth in list(findings.worth.items())[:1]:
        for measure in MEASURES:
            curves = {way: [(p.tokens(measure), p.passed) for p in own] for way, own in worth.curves.items()}
            yield curve_plot(f"{system}: failures that pass, against {measure} tokens per failure", curves)


def _histograms(rows: Sequence[Row]) -> list[Histogram]:
    chosen = defaultdict(list)
    for row in rows:
        if row.repair and not row.control:
            chosen[row.system].append((row.repair.step_id, row.num_steps))
    return [position_histogram(system, chosen[system]) for system in sorted(chosen)]
