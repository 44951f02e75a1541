"""What a report says beside its tables: whether each system helped, what goes wrong, and what is still broken."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

from curator.evaluation.abstention import Coverage, coverage_curve
from curator.report.answers import Answer, Price, give_answers
from curator.report.budgets import Worth, worth_by_system
from curator.report.costs import system_costs
from curator.report.failures import Failure, gather_failures, unrepaired_by_task
from curator.report.kinds import Kind, group_failures
from curator.report.quarantine import Quarantined, find_quarantined
from replay.records import Row
from replay.store.run import Run, Sentence


class Findings:
    """Each part is worked out when it is first read, so `runs` must still be open then."""

    def __init__(self, rows: Iterable[Row], runs: Sequence[Run] = ()) -> None:
        self._runs, self.failures = runs, gather_failures(rows, runs)

    @cached_property
    def answers(self) -> list[Answer]:
        return give_answers(self.failures)

    @cached_property
    def prices(self) -> dict[str, Price]:
        """By system, where the tokens are known."""
        costs = system_costs(self._runs)
        prices = {a.system: Price.of(costs[a.system], a.repaired) for a in self.answers if a.system in costs}
        return {system: price for system, price in prices.items() if price.tokens}

    def paragraphs(self, answer: Answer) -> list[str]:
        return answer.paragraphs(self.prices.get(answer.system))

    @property
    def episodes(self) -> int:
        return sum(len(run.trajectories) for run in self._runs)

    @cached_property
    def quarantined(self) -> Quarantined:
        return find_quarantined(self.failures, self._runs)

    @cached_property
    def worth(self) -> dict[str, Worth]:
        """In the order of the answers."""
        found = worth_by_system(self.failures)
        return {answer.system: found[answer.system] for answer in self.answers if answer.system in found}

    @cached_property
    def coverage(self) -> dict[str, list[Coverage]]:
        """For each system that records its confidence, and has not declined by it."""
        systems = defaultdict(list)
        for row in (row for failure in self.failures for row in failure.rows):
            systems[row.system].append(row)
        declined = {name for name, rows in systems.items() for r in rows if r.confidence is not None and not r.repair}
        whole = {name: coverage_curve(systems[name]) for name in systems.keys() - declined}
        return {name: whole[name] for name in sorted(whole) if whole[name]}

    @cached_property
    def kinds(self) -> list[Kind]:
        return group_failures(self.failures, reasons=True)

    @cached_property
    def sentences(self) -> dict[str, Sentence]:
        """What a model wrote of each kind, by the kind's id. A kind whose name has changed since has none."""
        stored = {(key, own.name): own for run in self._runs for key, own in run.header.sentences.items()}
        return {kind.id: stored[kind.id, kind.name] for kind in self.kinds if (kind.id, kind.name) in stored}

    @cached_property
    def kinds_of(self) -> dict[Failure, list[int]]:
        """The places in `kinds` of each failure's kinds. It is counted under the first."""
        found = {failure: [number] for number, kind in enumerate(self.kinds) for failure in kind.failures}
        for number, kind in enumerate(self.kinds):
            for failure in kind.also:
                found[failure].append(number)
        return found

    @cached_property
    def unrepaired(self) -> dict[str, list[Failure]]:
        return unrepaired_by_task(self.failures)
