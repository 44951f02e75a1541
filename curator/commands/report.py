"""Write a run's page."""

from pathlib import Path

from curator.commands.next_steps import next_steps
from curator.evaluation.summary import Summary
from curator.repair.repeats import rows_of
from curator.report.findings import Findings
from curator.report.page import write_page
from replay.store.run import Run


def write_report(run: Run, summary: Summary | None = None, findings: Findings | None = None) -> Path:
    """`summary` and `findings` are those of this run alone."""
    findings = findings or Findings(rows_of(run), [run])
    return write_page(run, summary, findings, next_steps(run, findings, anywhere=True))
