"""A run's rows as flat lines, for pandas and for a notebook's tables."""

from typing import Any

from curator.evaluation.metrics import NO_REPAIR, effect_of, is_repaired, passes_unaided, row_utility
from curator.report.findings import Findings
from replay.records import Row, scenario_of

COLUMNS = {
    **dict.fromkeys(("system", "parent", "control_of", "actor", "identity"), "string"),
    **dict.fromkeys(("trajectory_id", "task_id", "scenario", "instruction", "kind", "status"), "string"),
    **{"num_steps": "int64", "step_id": "Int64", "repair_hint": "string", "u": "float64", "u_all": "float64"},
    **{"effect": "string", "repaired": "boolean", "passes_unaided": "boolean"},
    **{"hint_passes": "Int64", "base_passes": "Int64", "hint_score": "float64", "base_score": "float64"},
    **{"leak": "bool", "saw_reason": "bool", "reason": "string"},
}
"""With their types in pandas. What was not measured is missing, and never zero."""


def to_frame(findings: Findings) -> Any:
    import pandas  # type: ignore[import-untyped, unused-ignore]  # It takes a second to load, and few callers need it.

    lines = [
        _line(row) | {"instruction": failure.instruction, "kind": findings.kinds[findings.kinds_of[failure][0]].name}
        for failure in findings.failures
        for row in failure.rows
    ]
    frame = pandas.DataFrame(lines, columns=list(COLUMNS)).astype(COLUMNS)
    return frame.sort_values(["system", "trajectory_id"], ignore_index=True)


def _line(row: Row) -> dict[str, Any]:
    line = row.model_dump(include=set(COLUMNS)) | (row.repair.model_dump() if row.repair else {})
    line |= {"scenario": scenario_of(row.task_id, row.scenario), "control_of": row.control and row.control.of}
    line |= {"u": row_utility(row), "u_all": 0.0 if row.status in NO_REPAIR else row_utility(row)}
    line |= {"effect": effect_of(row), "saw_reason": row.saw_reason}
    if row.status == "quarantined":
        return line
    line |= {"repaired": is_repaired(row), "hint_passes": 0}
    for side in ("hint", "base"):
        verdicts = [getattr(pair, side) for pair in row.pairs]
        if verdicts and all(verdicts):
            line[f"{side}_passes"] = sum(verdict.passed for verdict in verdicts)
            line[f"{side}_score"] = sum(verdict.score for verdict in verdicts) / len(verdicts)
    return line | ({"passes_unaided": passes_unaided(row)} if "base_passes" in line else {})
