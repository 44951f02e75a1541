"""Did each system help? The answer in words, which the page and the terminal share."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from curator.evaluation.intervals import Interval, mean_interval
from curator.evaluation.metrics import Metric, is_repaired, passes_unaided, row_utility
from curator.repair.repeats import distinct_rows, is_one_sample
from curator.report.costs import SystemCost
from curator.report.failures import Failure
from replay.branching.utility import exceeds
from replay.records import Row, scenario_of

FEWEST_FAILURES = 10
FEWEST_SCENARIOS = 6
"""With fewer, even a gain in every scenario comes by chance more often than one time in twenty."""
Clarity = Literal["gain", "loss", "unclear", "few"]
HEADLINES: dict[Clarity, str] = {
    "gain": "clearly helps",
    "loss": "clearly harms",
    "unclear": "unclear whether it helps",
    "few": "too few cases to say",
}
_COMPARED: dict[Clarity, str] = {
    "gain": "clearly better",
    "loss": "clearly worse",
    "unclear": "no clear difference",
    "few": HEADLINES["few"],
}
TERMS = (
    "A system is a curator, or another source of hints. It picks a step of a failed episode and writes a hint. The "
    "episode is replayed from that step with the hint (HINT) and without (BASE), by default three times each. A "
    "failure is repaired if a replay with the hint passes, and passes with no hint if one of the others does. A result "
    "is clear if its 95% interval, the range that the cases leave plausible, does not hold zero."
)
_GAIN = Metric("gain", "gain", -1, 1)


@dataclass(frozen=True)
class Gain:
    """The mean difference between two pass rates, failure by failure."""

    cases: int
    """Failures that repeat one another are one case."""
    scenarios: int
    mean: float
    interval: Interval | None

    @classmethod
    def of(cls, differences: Sequence[tuple[Row, float]]) -> "Gain":
        values = [(scenario_of(row.task_id, row.scenario), value) for row, value in differences]
        scenarios = len({scenario for scenario, _ in values})
        cases = len(distinct_rows(row for row, _ in differences))
        enough = cases >= FEWEST_FAILURES and scenarios >= FEWEST_SCENARIOS
        mean = fmean(value for _, value in values) if values else 0.0
        return cls(cases, scenarios, mean, mean_interval(values, _GAIN) if enough else None)

    @property
    def clarity(self) -> Clarity:
        if self.interval is None:
            return "few"
        return "gain" if exceeds(self.interval[0], 0) else "loss" if exceeds(-self.interval[1], 0) else "unclear"

    def __str__(self) -> str:
        # An end that rounds to zero would hide on which side of zero it lies.
        low, high = (f"{100 * end:+.{1 if 0 < abs(end) < 0.005 else 0}f}" for end in self.interval or (0, 0))
        return f"{round(100 * self.mean):+d} points" + f" (95% interval {low} to {high})" * bool(self.interval)


@dataclass(frozen=True)
class Answer:
    system: str
    control_of: str | None
    clarity: Clarity
    paragraphs: Sequence[str]
    """What it repaired, how sure that is, what it cost, and how it compares."""

    @property
    def headline(self) -> str:
        return HEADLINES[self.clarity]


def give_answers(failures: Sequence[Failure], costs: Mapping[str, SystemCost]) -> list[Answer]:
    """The system whose replays pass most comes first. Those with too few cases follow the rest, and controls last."""
    systems: dict[str, list[Row]] = defaultdict(list)
    for failure in failures:
        for row in failure.rows:
            systems[row.system].append(row)
    gains = {name: _gain_over_base(rows) for name, rows in systems.items()}

    def rank(name: str) -> tuple[bool, bool, float, str]:
        rates = [_hint_rate(row) for row in systems[name] if row.status != "quarantined"]
        return any(row.control for row in systems[name]), gains[name].clarity == "few", -fmean(rates or [0]), name

    answers, order = [], sorted(systems, key=rank)
    for name in order:
        rows = systems[name]
        control_of = next((row.control.of for row in rows if row.control), None)
        parts = [_repairs(rows), _replays(rows, gains[name]), _cost(rows, costs.get(name))]
        rival = next((other for other in (control_of, rows[0].parent, order[0]) if other in systems), name)
        if rival != name:
            parts.append(_comparison(rows, rival, systems[rival]))
        answers.append(Answer(name, control_of, gains[name].clarity, list(filter(None, map(" ".join, parts)))))
    return answers


def describe_row(row: Row) -> str:
    """In one line, such as: step 2, 'Read every page.', U = +1.12."""
    u = row_utility(row)
    said = f"step {row.repair.step_id}, {row.repair.repair_hint!r}" if row.repair else row.status
    return ", ".join(filter(None, (said, row.reason if u is None else describe_utility(row))))


def describe_utility(row: Row) -> str:
    """Of a row that has one."""
    return f"U = {row_utility(row):+.2f}" + (", from one sample: its seeds repeat it" if is_one_sample(row) else "")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _hint_rate(row: Row) -> float:
    return sum(pair.hint.passed for pair in row.pairs if pair.hint) / row.replays


def _base_rate(row: Row) -> float:
    return sum(pair.base.passed for pair in row.pairs if pair.base) / row.replays


def _gain_over_base(rows: Sequence[Row]) -> Gain:
    return Gain.of([(row, _hint_rate(row) - _base_rate(row)) for row in rows if row_utility(row) is not None])


def _repairs(rows: Sequence[Row]) -> Iterator[str]:
    statuses = [row.status for row in rows]
    if tried := len(rows) - statuses.count("quarantined"):
        yield f"It repaired {sum(map(is_repaired, rows)):,} of {counted(tried, 'failure')}."
    if "ok" in statuses:
        replayed = f"{statuses.count('ok'):,}" + " that were replayed" * (statuses.count("ok") < tried)
        yield f"With no hint, {sum(map(passes_unaided, rows)):,} of the {replayed} passed."
    if count := statuses.count("invalid"):
        yield f"For {count:,} its output was no valid repair (invalid)."
    if count := statuses.count("abstained"):
        yield f"For {count:,} it chose to give no hint (abstained)."
    if count := statuses.count("quarantined"):
        yield f"Not counted: {counted(count, 'failure')} lost to a fault (quarantined)."
    if count := sum(row.status == "ok" and not row.complete for row in rows):
        yield f"For {count:,} a replay with no hint was quarantined."


def _replays(rows: Sequence[Row], gain: Gain) -> Iterator[str]:
    if paired := [row for row in rows if row_utility(row) is not None]:
        hinted, plain = (fmean(map(rate, paired)) for rate in (_hint_rate, _base_rate))
        yield f"Of all its replays, {hinted:.0%} passed with the hint and {plain:.0%} without: {gain}."
    if single := sum(map(is_one_sample, paired)):
        yield f"For {counted(single, 'failure')}, all seeds gave the same replays, which count as one sample."
    if gain.cases < len(paired):
        yield f"Failures that repeat another count once, which leaves {gain.cases:,}."
    if gain.clarity == "few":
        yield (
            f"That rests on {counted(gain.cases, 'failure')} from {counted(gain.scenarios, 'scenario')} (families of "
            f"alike tasks). It takes {FEWEST_FAILURES} failures, spread over {FEWEST_SCENARIOS} scenarios, to say more."
        )


def _cost(rows: Sequence[Row], cost: SystemCost | None) -> Iterator[str]:
    if cost and (total := cost.curator_tokens + cost.replay_tokens):
        repaired = sum(map(is_repaired, rows))
        each = f", or {round(total / repaired):,} for each failure repaired" if repaired else ""
        yield (
            f"It cost {total:,} tokens{each}. The curator read and wrote {cost.curator_tokens:,}, and the replays "
            f"with its hints {cost.replay_tokens:,}."
        )


def _comparison(rows: Sequence[Row], rival: str, theirs: Sequence[Row]) -> Iterator[str]:
    rates = {(r.actor, r.identity, r.trajectory_id): _hint_rate(r) for r in theirs if r.status != "quarantined"}
    keyed = ((row, (row.actor, row.identity, row.trajectory_id)) for row in rows if row.status != "quarantined")
    shared = [(row, _hint_rate(row) - rates[key]) for row, key in keyed if key in rates]
    if shared:
        gain = Gain.of(shared)
        yield (
            f"Against {rival}, on only the {counted(len(shared), 'failure')} that both tried, its pass rate differs by "
            f"{gain}: {_COMPARED[gain.clarity]}."
        )
