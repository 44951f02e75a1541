"""The work that is in no pass rate, and why."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from curator.report.answers import counted
from curator.report.failures import Failure
from replay.branching.replayer import branch_keys
from replay.store.run import Run

_SHOWN_CAUSES = 5


@dataclass
class Quarantined:
    episodes: int = 0
    branches: int = 0
    causes: dict[str, int] = field(default_factory=dict)
    """The commonest comes first. Those of rows with no branch, such as a curator's fault, are here too."""

    def lines(self) -> list[str]:
        if not self.causes:
            return []
        sizes = f"{counted(self.episodes, 'episode')} and {counted(self.branches, 'replay')}"
        causes = [f"{count:,} of: {cause}" for cause, count in self.causes.items()]
        more = [f"and {counted(len(causes) - _SHOWN_CAUSES, 'other cause')}"] if causes[_SHOWN_CAUSES:] else []
        return [f"Quarantined, and in no rate: {sizes}. The causes:", *causes[:_SHOWN_CAUSES], *more]


def find_quarantined(failures: Iterable[Failure], runs: Sequence[Run]) -> Quarantined:
    """A BASE branch that several rows share counts once."""
    episodes = [t.fault for run in runs for t in run.trajectories if t.fault and not t.verdict]
    branches, unplayed = {}, []
    for failure in failures:
        for row in (row for row in failure.rows if not row.complete):
            reason = row.reason or "no cause is recorded"
            if not row.pairs or not row.repair:
                unplayed.append(reason)
                continue
            keys = branch_keys(row.repair, [pair.seed for pair in row.pairs], row.control)
            for pair, pair_keys, stored in zip(row.pairs, keys, failure.branches(row), strict=True):
                for verdict, key, branch in zip((pair.hint, pair.base), pair_keys, stored, strict=True):
                    if verdict is None:
                        branches[failure, row.identity, key] = (branch and branch.fault) or reason
    causes = Counter([*episodes, *branches.values(), *unplayed])
    return Quarantined(len(episodes), len(branches), dict(causes.most_common()))
