"""The repairs of a run that replay has proven, and that may be learned from."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from replay.branching.utility import exceeds, utility
from replay.errors import BadInput
from replay.records import Branch, Repair, Row, Trajectory
from replay.store.run import Run

LEAK = "leak the answer (--include-leaks)"
HELD_OUT = "are on Dev, validation or other held-out tasks (--include-held-out)"
NO_BASE = "were labelled without BASE branches"


@dataclass(frozen=True)
class Admission:
    """What a user has asked to learn from."""

    leaks: bool = False
    held_out: bool = False
    systems: Sequence[str] = ()


@dataclass(frozen=True)
class Proven:
    trajectory: Trajectory
    repair: Repair
    utility: float
    passing: Sequence[Branch]
    """HINT branches."""
    failing: Sequence[Branch]
    """BASE branches."""


def is_proven(row: Row) -> bool:
    """Whether HINT passed more often than BASE, with U above 0."""
    gain = sum(pair.hint.passed - pair.base.passed for pair in row.pairs if pair.hint and pair.base)
    return row.status == "ok" and not row.control and gain > 0 and exceeds(utility(row.pairs), 0)


@dataclass
class Sieve:
    """Reads one run, and counts what it leaves out by the reason. `held_out` are the tasks not to learn from."""

    run: Run
    held_out: Collection[str]
    admission: Admission = Admission()
    left_out: Counter[str] = field(default_factory=Counter)

    def admits(self, trajectory: Trajectory) -> bool:
        return self.admission.held_out or trajectory.task_id not in self.held_out

    def proven(self) -> Iterator[Proven]:
        """In the order of their trajectories. A repair that several systems gave comes once."""
        run, wanted = self.run, self.admission.systems
        known = sorted({row.system for row in run.rows})
        if unknown := [name for name in wanted if name not in known]:
            raise BadInput(f"{run.folder} has no rows of {unknown[0]!r}. Its systems are: {', '.join(known) or 'none'}")
        rows = (row for row in run.rows if is_proven(row) and row.system in (wanted or known))
        distinct = {(r.trajectory_id, r.repair.step_id, r.repair.repair_hint): r for r in rows if r.repair}
        for (trajectory_id, step_id, hint), row in sorted(distinct.items()):
            trajectory = run.find(trajectory_id)
            if not self.admits(trajectory):
                self.left_out[HELD_OUT] += 1
            elif row.leak and not self.admission.leaks:
                self.left_out[LEAK] += 1
            elif "labels" in run.header.notes and not run.branch(
                row.identity, trajectory_id, step_id, row.pairs[0].seed, None
            ):
                self.left_out[NO_BASE] += 1
            else:
                repair = Repair(step_id=step_id, repair_hint=hint)
                passing, failing = self._branches(row, step_id, hint, True), self._branches(row, step_id, None, False)
                yield Proven(trajectory, repair, utility(row.pairs) or 0, passing, failing)

    def passes(self) -> Iterator[Trajectory]:
        """The episodes that passed with no help."""
        for name in sorted(t.id for t in self.run.trajectories if t.verdict and t.verdict.passed and t.replayable):
            if self.admits(trajectory := self.run.find(name)):
                yield trajectory
            else:
                self.left_out[HELD_OUT] += 1

    def _branches(self, row: Row, step_id: int, hint: str | None, passed: bool) -> list[Branch]:
        found = (self.run.branch(row.identity, row.trajectory_id, step_id, pair.seed, hint) for pair in row.pairs)
        return [b for b in found if b and b.verdict and b.verdict.passed == passed and b.steps and not b.flags]


def describe_left_out(left_out: Counter[str]) -> str:
    """Such as " Left out: 3 that leak the answer.", or nothing."""
    return f" Left out: {', '.join(f'{count} that {why}' for why, count in left_out.items())}." if left_out else ""
