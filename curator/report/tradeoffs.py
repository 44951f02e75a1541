"""The tables of what a repair costs, and of what declining would bring."""

from collections.abc import Mapping

from curator.evaluation.abstention import KEPT_UTILITY, Coverage, calibrate
from curator.report.budgets import REPAIR, Match, Worth
from curator.report.tables import Cell, TextTable

_EQUAL = (
    "The other way gets as many tokens as one repair takes, the curator's included, and stops at its first pass. "
    "A dash means that its seeds ran out first. Restarts are played by the control `plain restart`."
)
_SHARES = (1, 0.9, 0.8, 0.7, 0.5)


def worth_table(worth: Mapping[str, Worth]) -> TextTable:
    def cells(own: Worth, match: Match) -> list[Cell]:
        repaired, other = 100 * own.curves[REPAIR][0].passed, [Cell("-"), Cell("-")]
        if match.passed is not None:
            ends = f"[{100 * match.lead[0]:.1f}, {100 * match.lead[1]:.1f}]" if match.lead else ""
            other = [Cell(f"{100 * match.passed:.1f}"), Cell(f"{repaired - 100 * match.passed:+z.1f}", ends)]
        return [Cell(f"{match.tokens:,.0f}"), Cell(f"{repaired:.1f}"), *other]

    lines = [([name, m.way, m.measure], cells(own, m)) for name, own in worth.items() for m in own.matches]
    headers = ["tokens", "repair passes", "other passes", "lead"]
    return TextTable("At equal tokens", ["system", "other way", "counting"], headers, lines, _EQUAL)


def coverage_table(system: str, curve: list[Coverage]) -> TextTable:
    best = calibrate(curve)
    shown = {min(curve, key=lambda point: abs(point.coverage - share)) for share in _SHARES} | {best}
    lines = [
        (
            [f"{point.threshold:g}"],
            [
                Cell(f"{100 * point.coverage:.1f}"),
                Cell(f"{100 * point.harmful_all:.1f}"),
                Cell(f"{point.mean_u_all:+z.3f}"),
            ],
        )
        for point in curve
        if point in shown
    ]
    caption = (
        f"Of the thresholds that keep {KEPT_UTILITY:.0%} of the utility, {best.threshold:g} harms least on these "
        "failures, which are pooled over the actors. Measure it on others."
    )
    headers = ["answered", "harmful (all)", "mean U (all)"]
    return TextTable(f"If {system} declined its least sure repairs", ["abstain_below"], headers, lines, caption)
