"""Did each system help? The answer in words, which the page and the terminal share."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal

import numpy as np

from curator.evaluation.intervals import Estimate, Interval, draw_scenarios
from curator.evaluation.metrics import NO_REPAIR, Metric, effect_of, is_repaired, passes_unaided, row_utility
from curator.repair.repeats import distinct_rows, is_one_sample
from curator.report.costs import SystemCost
from curator.report.failures import Failure
from curator.report.tables import format_figure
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
    "failure is repaired if a replay with the hint passes, and passes with no hint if one of the others does. A repair "
    "did harm if its replays did worse than those with no hint. A result is clear if its 95% interval, the range that "
    "the cases leave plausible, does not hold zero."
)
_GAIN = Metric("gain", "gain", -1, 1)
_RATE = Metric("rate", "rate")


@dataclass(frozen=True)
class Gain:
    """The mean difference between two pass rates, failure by failure."""

    cases: int
    """Failures that repeat one another are one case."""
    scenarios: int
    mean: float
    interval: Interval | None

    @classmethod
    def of(cls, differences: Sequence[tuple[Row, float]], unplayed: Sequence[Row] = ()) -> "Gain":
        """Each actor weighs the same, as in the tables. The `unplayed` rows gained nothing, and are no cases."""
        scenarios = len({scenario_of(row.task_id, row.scenario) for row, _ in differences})
        cases = len(distinct_rows(row for row, _ in differences))
        if not (values := [*differences, *((row, 0.0) for row in unplayed)]):
            return cls(0, 0, 0.0, None)
        families = np.unique([scenario_of(row.task_id, row.scenario) for row, _ in values], return_inverse=True)[1]
        actors = np.unique([row.actor for row, _ in values], return_inverse=True)[1]
        sums = np.zeros((families.max() + 1, actors.max() + 1, 1, 2))
        np.add.at(sums[:, :, 0], (families, actors), [(value, 1) for _, value in values])
        estimate = Estimate(sums, draw_scenarios(len(sums)))
        enough = cases >= FEWEST_FAILURES and scenarios >= FEWEST_SCENARIOS
        return cls(cases, scenarios, float(estimate.values[0]), estimate.interval(0, _GAIN) if enough else None)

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
class Comparison:
    system: str
    n: int
    """The failures that both tried."""
    gain: Gain
    clarity: Clarity


@dataclass(frozen=True)
class Answer:
    """One system's figures. Its sentences are made from these alone, so the JSON has all that they say."""

    system: str
    control_of: str | None
    clarity: Clarity
    n: int
    repaired: int
    replayed: int
    passed_unaided: int
    helped: int
    harmed: int
    invalid: int
    abstained: int
    quarantined: int
    unpaired: int
    paired: int
    one_sample: int
    mean_pass_at_3: float
    base_pass: float | None
    """The share of BASE branches that passed. None unless every row that counts has all of them."""
    gain: Gain
    against: Comparison | None

    @property
    def headline(self) -> str:
        return HEADLINES[self.clarity]

    def paragraphs(self, cost: "Price | None" = None) -> list[str]:
        """What it repaired, how sure that is, what it cost, and how it compares."""
        parts = [_repairs(self), _replays(self), [str(cost or "")], _comparison(self.against)]
        return list(filter(None, map(" ".join, parts)))


@dataclass(frozen=True)
class Price:
    """A system's tokens. Only a run knows them, and a file of rows does not."""

    tokens: int
    per_repaired: int | None
    curator_tokens: int
    replay_tokens: int

    @classmethod
    def of(cls, cost: SystemCost, repaired: int) -> "Price":
        total = cost.curator_tokens + cost.replay_tokens
        return cls(total, round(total / repaired) if repaired else None, cost.curator_tokens, cost.replay_tokens)

    def __str__(self) -> str:
        each = "" if self.per_repaired is None else f", or {self.per_repaired:,} for each failure repaired"
        return (
            f"It cost {self.tokens:,} tokens{each}. The curator read and wrote {self.curator_tokens:,}, and the "
            f"replays with its hints {self.replay_tokens:,}."
        )


def give_answers(failures: Sequence[Failure]) -> list[Answer]:
    """The system whose replays pass most comes first. Those with too few cases follow the rest, and controls last."""
    systems: dict[str, list[Row]] = defaultdict(list)
    for failure in failures:
        for row in failure.rows:
            systems[row.system].append(row)
    alone = (_answer(name, rows) for name, rows in systems.items())
    ranked = sorted(alone, key=lambda a: (bool(a.control_of), a.clarity == "few", -a.mean_pass_at_3, a.system))

    def compared(answer: Answer) -> Answer:
        rows = systems[answer.system]
        rival = next(name for name in (answer.control_of, rows[0].parent, ranked[0].system) if name and name in systems)
        return answer if rival == answer.system else replace(answer, against=_compare(rows, rival, systems[rival]))

    return list(map(compared, ranked))


def describe_row(row: Row) -> str:
    """Such as: step 2, 'Read every page.', U = +1.12."""
    u = row_utility(row)
    said = f"step {row.repair.step_id}, '{row.repair.repair_hint}'" if row.repair else row.status
    told = "from the check's reason" if row.saw_reason else None
    return ", ".join(filter(None, (said, told, row.reason if u is None else describe_utility(row))))


def lost_hint(row: Row) -> str | None:
    if row.hint_lost is None:
        return None
    return f"From step {row.hint_lost} on, the program's history no longer had the hint's place."


def describe_utility(row: Row) -> str:
    """Of a row that has one."""
    return f"U = {row_utility(row):+z.2f}" + (", from one sample: its seeds repeat it" if is_one_sample(row) else "")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _hint_rate(row: Row) -> float:
    return sum(pair.hint.passed for pair in row.pairs if pair.hint) / row.replays


def _base_rate(row: Row) -> float:
    return sum(pair.base.passed for pair in row.pairs if pair.base) / row.replays


def _answer(system: str, rows: Sequence[Row]) -> Answer:
    effects, paired = Counter(map(effect_of, rows)), [row for row in rows if row_utility(row) is not None]
    counting = [row for row in rows if row.status != "quarantined"]
    unplayed = [row for row in rows if row.status in NO_REPAIR]
    gain = Gain.of([(row, _hint_rate(row) - _base_rate(row)) for row in paired], unplayed)
    return Answer(
        system=system,
        control_of=next((row.control.of for row in rows if row.control), None),
        clarity=gain.clarity,
        n=len(counting),
        repaired=sum(map(is_repaired, rows)),
        replayed=len(counting) - len(unplayed),
        passed_unaided=sum(map(passes_unaided, rows)),
        helped=effects["helped"],
        harmed=effects["harmed"],
        invalid=effects["invalid"],
        abstained=effects["abstained"],
        quarantined=effects["quarantined"],
        unpaired=effects["unpaired"],
        paired=len(paired),
        one_sample=sum(map(is_one_sample, paired)),
        mean_pass_at_3=_pass_rate(counting, _hint_rate),
        base_pass=_pass_rate(paired, _base_rate) if paired and len(paired) == len(counting) else None,
        gain=gain,
        against=None,
    )


def _pass_rate(rows: Sequence[Row], rate: Callable[[Row], float]) -> float:
    """As mean-pass@3 is: over each actor's replays, and then over the actors."""
    actors = defaultdict(list)
    for row in rows:
        actors[row.actor].append(row)
    shares = [sum(round(rate(r) * r.replays) for r in own) / sum(r.replays for r in own) for own in actors.values()]
    return fmean(shares or [0])


def _compare(rows: Sequence[Row], rival: str, theirs: Sequence[Row]) -> Comparison | None:
    rates = {(r.actor, r.identity, r.trajectory_id): _hint_rate(r) for r in theirs if r.status != "quarantined"}
    keyed = ((row, (row.actor, row.identity, row.trajectory_id)) for row in rows if row.status != "quarantined")
    shared = [(row, _hint_rate(row) - rates[key]) for row, key in keyed if key in rates]
    gain = Gain.of(shared)
    return Comparison(rival, len(shared), gain, gain.clarity) if shared else None


def _repairs(answer: Answer) -> Iterator[str]:
    if answer.n:
        yield f"It repaired {answer.repaired:,} of {counted(answer.n, 'failure')}."
    if answer.replayed:
        replayed = f"{answer.replayed:,}" + (" that were replayed" if answer.replayed < answer.n else "")
        yield f"With no hint, {answer.passed_unaided:,} of the {replayed} passed."
    if answer.paired:
        yield f"Of its repairs, {answer.helped:,} helped and {answer.harmed:,} did harm."
    if answer.invalid:
        yield f"For {answer.invalid:,} its output was no valid repair (invalid)."
    if answer.abstained:
        yield f"For {answer.abstained:,} it chose to give no hint (abstained)."
    if answer.quarantined:
        yield f"Not counted: {counted(answer.quarantined, 'failure')} lost to a fault (quarantined)."
    if answer.unpaired:
        yield f"For {answer.unpaired:,} a replay with no hint was quarantined."


def _replays(answer: Answer) -> Iterator[str]:
    gain, hinted = answer.gain, f"{_percent(answer.mean_pass_at_3)} passed with the hint"
    if answer.base_pass is not None:
        yield f"Of all its replays, {hinted} and {_percent(answer.base_pass)} without: {gain}."
    elif answer.paired:
        yield f"Of all its replays, {hinted}. The gain over no hint is {gain}."
        if answer.replayed < answer.n:
            yield "In both, a failure with no hint counts as replays that fail and gain nothing."
    if answer.one_sample:
        alike = counted(answer.one_sample, "failure")
        yield f"For {alike}, all seeds gave the same replays, which count as one sample."
    if gain.cases < answer.paired:
        yield f"Failures that repeat another count once, which leaves {gain.cases:,}."
    if gain.clarity == "few":
        yield (
            f"That rests on {counted(gain.cases, 'failure')} from {counted(gain.scenarios, 'scenario')} (families of "
            f"alike tasks). It takes {FEWEST_FAILURES} failures, spread over {FEWEST_SCENARIOS} scenarios, to say more."
        )


def _comparison(against: Comparison | None) -> Iterator[str]:
    if against:
        yield (
            f"Against {against.system}, on only the {counted(against.n, 'failure')} that both tried, its pass rate "
            f"differs by {against.gain}: {_COMPARED[against.clarity]}."
        )


def _percent(share: float) -> str:
    """Rounded as in the tables."""
    return f"{format_figure(share, _RATE)}%"
