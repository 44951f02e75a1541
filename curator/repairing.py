"""Turn failures into rows: ask a curator, replay what it proposes, and store the result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from curator.curators import Curator
from curator.leaks import leaks_answer
from replay.errors import Fault
from replay.progress import Progress
from replay.records import Control, Proposal, Row, StoredProposal, Trajectory
from replay.replayer import Replayer
from replay.run import Run
from replay.scheduling import Breaker, for_each, together


@dataclass(frozen=True)
class System:
    """A name that rows go under, and the system that it was trained from."""

    name: str
    parent: str | None = None


Unanswered = Mapping[tuple[str, str], str]
"""By system and trajectory, why the curator could not be asked."""


def failed_ids(run: Run, actor: str) -> list[str]:
    """Sorted, so that trajectories of one task are replayed near each other and share its verifier."""
    return sorted(trajectory.id for trajectory in run.trajectories if trajectory.failed and trajectory.actor == actor)


async def propose_all(
    run: Run, curator: Curator, system: System, ids: Sequence[str], concurrency: int, progress: Progress
) -> Unanswered:
    """Store one proposal for each trajectory that has none."""
    advance, breaker, unanswered = (
        progress.stage(f"Asking {system.name}", len(ids)),
        Breaker("calls to the curator"),
        {},
    )

    async def propose(trajectory_id: str) -> None:
        key = system.name, trajectory_id
        if run.proposals.get(key) is None:
            ticket = breaker.start()
            try:
                proposal = await curator.propose(run.find(trajectory_id))
                run.proposals.put(StoredProposal(system=system.name, trajectory_id=trajectory_id, proposal=proposal))
            except Fault as fault:
                unanswered[key] = f"the curator could not be asked: {fault}"
                if run.rows.get(key) is None:
                    breaker.fault(ticket, str(fault))
        advance(1)

    await for_each(ids, propose, concurrency)
    return unanswered


async def replay_all(
    replayer: Replayer,
    systems: Sequence[System],
    ids: Sequence[str],
    unanswered: Unanswered,
    seeds: Sequence[int],
    progress: Progress,
) -> None:
    """Give each trajectory one row per system, from its stored proposal. Complete rows are left as they are."""
    run = replayer.run
    advance = progress.stage("Replaying repairs", len(ids) * len(systems))

    async def replay(system: System, trajectory: Trajectory) -> None:
        key = system.name, trajectory.id
        before, stored = run.rows.get(key), run.proposals.get(key)
        if stored is None:
            reason = unanswered.get(key, "the curator could not be asked")
            run.rows.put(_blank_row(replayer, system, trajectory).model_copy(update={"reason": reason}))
        elif before is None or not before.complete:
            run.rows.put(await make_row(replayer, system, trajectory, stored.proposal, seeds, stored.control))
        advance(1)

    async def replay_systems(trajectory_id: str) -> None:
        """Together, so that systems which chose the same step share its checkpoint."""
        trajectory = run.find(trajectory_id)
        await together(replay(system, trajectory) for system in systems)

    await for_each(ids, replay_systems, max(1, replayer.settings.concurrency // (2 * len(systems))))


async def make_row(
    replayer: Replayer,
    system: System,
    trajectory: Trajectory,
    proposal: Proposal,
    seeds: Sequence[int],
    control: Control | None = None,
) -> Row:
    row, repair = _blank_row(replayer, system, trajectory).model_copy(update={"control": control}), proposal.repair
    if repair is None:
        return row.model_copy(update={"status": "invalid", "raw": proposal.raw, "reason": proposal.reason})
    replay = await replayer.score(trajectory, repair, seeds, control)
    return row.model_copy(
        update={
            "status": "ok" if all(branch.verdict for branch in replay.hints) else "quarantined",
            "repair": repair,
            "pairs": replay.pairs,
            "reason": replay.fault,
            "drift": replay.drift,
            "leak": leaks_answer(repair.repair_hint, trajectory, replayer.engine.answers(trajectory.task_id)),
        }
    )


def _blank_row(replayer: Replayer, system: System, trajectory: Trajectory) -> Row:
    return Row(
        system=system.name,
        parent=system.parent,
        actor=trajectory.actor,
        identity=replayer.identity,
        trajectory_id=trajectory.id,
        task_id=trajectory.task_id,
        num_steps=len(trajectory.steps),
        status="quarantined",
    )
