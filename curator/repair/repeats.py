"""Episodes that repeat one another, as they do at temperature 0 or on a server that does not sample.

They stay in every mean, since they are what the actor does. As evidence they count once.
"""

from collections.abc import Hashable, Iterable, Sequence

from replay.branching.replayer import branch_keys
from replay.files import digest
from replay.records import Branch, Episode, Row, Step, Trajectory
from replay.store.run import Run


def episode_digest(task_id: str, episode: Episode, prefix: Sequence[Step] = ()) -> str:
    """Of what the actor wrote, and its verdict. Outputs and the ids of calls may differ between repeats."""
    written = [[step.reply, step.code] for step in (*prefix, *episode.steps)]
    return digest([task_id, written, episode.verdict and episode.verdict.model_dump(exclude={"reason"})])[:12]


def pair_digests(trajectory: Trajectory, pairs: Iterable[tuple[Branch, Branch]]) -> list[tuple[str, str]]:
    """For `Row.digests`, from each seed's HINT and BASE."""

    def of(branch: Branch) -> str:
        return episode_digest(trajectory.task_id, branch, trajectory.steps[: branch.step_id])

    return [(of(hint), of(base)) for hint, base in pairs]


def rows_of(run: Run, trajectory_id: str | None = None) -> list[Row]:
    """With their digests. A row of an earlier release gets them from the run's branches."""
    rows = (row for row in run.rows if trajectory_id in (None, row.trajectory_id))
    return [row if row.digests else _with_digests(run, row) for row in rows]


def _with_digests(run: Run, row: Row) -> Row:
    if not row.repair or not (trajectory := run.trajectories.get(row.trajectory_id)):
        return row
    pairs = []
    for keys in branch_keys(row.repair, [pair.seed for pair in row.pairs], row.control):
        hint, base = (run.branch(row.identity, row.trajectory_id, *key) for key in keys)
        if not hint or not base:
            return row
        pairs.append((hint, base))
    return row.model_copy(update={"digests": pair_digests(trajectory, pairs)})


def count_repeats(trajectories: Iterable[Trajectory]) -> int:
    """How many of the judged ones repeat an earlier one."""
    digests = [episode_digest(trajectory.task_id, trajectory) for trajectory in trajectories if trajectory.verdict]
    return len(digests) - len(set(digests))


def is_one_sample(row: Row) -> bool:
    """Whether all its seeds gave the same HINT branch and the same BASE branch."""
    return row.complete and len(row.digests) > 1 and len(set(row.digests)) == 1


def distinct_rows(rows: Iterable[Row]) -> list[Row]:
    """Failures of one task can repeat one another, and so can all their branches. One of those rows is kept."""
    return list({(row.actor, row.task_id, _content(row)): row for row in rows}.values())


def count_hint_samples(rows: Sequence[Row]) -> int:
    """The distinct HINT branches of one system.

    Rows with no digests count once each, unless their verdicts show that the seeds gave different branches.
    """
    unknown = [row for row in rows if not row.digests]
    sampled = any(len({(pair.hint, pair.base) for pair in row.pairs}) > 1 for row in unknown if row.complete)
    known = {(row.actor, row.task_id, hint) for row in rows for hint, _ in row.digests}
    return len(known) + (sum(row.replays for row in unknown) if sampled else len(distinct_rows(unknown)))


def _content(row: Row) -> Hashable:
    return frozenset(row.digests) or (row.trajectory_id if row.repair else (row.status, row.raw))
