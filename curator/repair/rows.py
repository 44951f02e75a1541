"""Turn failures into rows: ask a curator, replay what it proposes, and store the result."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from curator.curators.protocol import Curator
from curator.repair.leaks import leaks_in
from curator.repair.repeats import pair_digests
from curator.repair.search import choose, screening_seeds
from replay.branching.replayer import Replayer
from replay.branching.scheduling import CircuitBreaker, for_each, together
from replay.endpoints.token_budget import Meter
from replay.errors import Fault
from replay.progress import Progress
from replay.records import Control, Proposal, Row, Search, StoredProposal, Trajectory
from replay.store.run import Run, proposal_key


@dataclass(frozen=True)
class System:
    """A name that rows go under, and the system that it was trained from."""

    name: str
    parent: str | None = None
    candidates: int = 1
    """How many repairs it proposes for a failure. Replay chooses among them."""
    recipe: str | None = None


def draw_name(stored: StoredProposal) -> str:
    """In a folder of labels, each of a teacher's tries is a system of its own."""
    return f"{stored.system}{_DRAW}{stored.draw + 1}"


def proposal_of(run: Run, row: Row) -> StoredProposal | None:
    system, _, number = row.system.rpartition(_DRAW)
    drawn = run.proposals.get(proposal_key(system, row.trajectory_id, int(number) - 1)) if number.isdecimal() else None
    return run.proposals.get((row.system, row.trajectory_id)) or drawn


_DRAW = ", repair "
Unanswered = Mapping[tuple[str, str], str]
"""From a system's name and a trajectory's id to the reason why the curator could not be asked."""


def note_mismatches(run: Run, system: str, mismatches: Sequence[str]) -> None:
    """The report says so under whatever name the user chose."""
    text = f"The curator of {system} was used with {' and '.join(mismatches)} than it was trained with."
    run.note(f"use of {system}", text if mismatches else None)


def failed_ids(run: Run, actor: str) -> list[str]:
    """The actor's replayable failures. They are sorted, so that those of one task run together and share a verifier."""
    return sorted(t.id for t in run.trajectories if t.failed and t.replayable and t.actor == actor)


async def ask(curator: Curator, trajectory: Trajectory, draw: int, meter: Meter) -> Proposal:
    async with meter.admit("curator"):
        proposal = await (curator.propose(trajectory, draw) if draw else curator.propose(trajectory))
        meter.charge("curator", proposal.prompt_tokens, proposal.tokens, proposal.cached_tokens)
    return proposal


async def propose_all(
    run: Run,
    curator: Curator,
    system: System,
    ids: Sequence[str],
    concurrency: int,
    progress: Progress,
    meter: Meter | None = None,
) -> Unanswered:
    """Ask the curator for each proposal that the run lacks, and store it. Returns the calls that met a fault."""
    advance = progress.stage(f"Asking {system.name}", len(ids) * system.candidates)
    breaker, counter, unanswered = CircuitBreaker("calls to the curator"), meter or Meter(), {}

    async def propose(item: tuple[str, int]) -> None:
        trajectory_id, draw = item
        key = system.name, trajectory_id
        found = run.proposals.get(proposal_key(*key, draw))
        run.count("proposals", (key, draw), reused=found is not None)
        if found is None and (reason := _why_not_repeated(run, trajectory_id)):
            unanswered[key] = reason
        elif found is None:
            ticket = breaker.start()
            try:
                proposal = await ask(curator, run.find(trajectory_id), draw, counter)
                run.proposals.put(
                    StoredProposal(system=system.name, trajectory_id=trajectory_id, proposal=proposal, draw=draw)
                )
            except Fault as fault:
                unanswered[key] = f"the curator could not be asked: {fault}"
                if run.rows.get(key) is None:
                    breaker.fault(ticket, str(fault))
        advance(1)

    await for_each(itertools.product(ids, range(system.candidates)), propose, concurrency)
    return unanswered


def _why_not_repeated(run: Run, trajectory_id: str) -> str | None:
    """No repair of a program's failure can be proven unless the failure reproduces."""
    check = run.checks.get(trajectory_id) if run.find(trajectory_id).is_programs else None
    if check and check.status in ("diverges", "quarantined"):
        return f"no curator was asked, since the failure does not reproduce: {check.reason}"
    return None


def stored_proposals(run: Run, system: System, trajectory_id: str) -> list[StoredProposal]:
    found = (run.proposals.get(proposal_key(system.name, trajectory_id, draw)) for draw in range(system.candidates))
    return [stored for stored in found if stored]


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
        before, stored = run.rows.get(key), stored_proposals(run, system, trajectory.id)
        reused = before is not None and len(stored) == system.candidates and replayer.reuses(before, trajectory)
        run.count("rows", key, reused=reused)
        if len(stored) < system.candidates:
            reason = unanswered.get(key, "the curator could not be asked")
            run.rows.put(_blank_row(replayer, system, trajectory, seeds).model_copy(update={"reason": reason}))
        elif before is None or not reused:
            run.rows.put(
                await make_row(replayer, system, trajectory, stored[0].proposal, seeds, stored[0].control)
                if system.candidates == 1
                else await _search_row(replayer, system, trajectory, [one.proposal for one in stored], seeds)
            )
        elif before.recipe != system.recipe:
            run.rows.put(before.model_copy(update={"recipe": system.recipe}))
        advance(1)

    async def replay_systems(trajectory_id: str) -> None:
        """Replay all systems at once, so that those which chose the same step share its checkpoint."""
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
    row, repair = proposal_row(replayer, system, trajectory, proposal, seeds), proposal.repair
    if repair is None:
        return row.model_copy(update={"control": control})
    replay = await replayer.score(trajectory, repair, seeds, control)
    return row.model_copy(
        update={
            "status": "ok" if all(branch.verdict for branch in replay.hints) else "quarantined",
            "control": control,
            "pairs": replay.pairs,
            "digests": pair_digests(trajectory, zip(replay.hints, replay.bases, strict=True)),
            "reason": replay.fault,
            "drift": replay.drift,
            "hint_lost": replay.hint_lost,
            "leak": leaks_in(replayer.engine, repair.repair_hint, trajectory),
        }
    )


def proposal_row(
    replayer: Replayer, system: System, trajectory: Trajectory, proposal: Proposal, seeds: Sequence[int]
) -> Row:
    """Before any replay. For a proposal without a repair, it is final."""
    said = {key: getattr(proposal, key) for key in ("repair", "step_probabilities", "confidence", "saw_reason")}
    if proposal.repair is None:
        said |= {"status": "abstained" if proposal.abstained else "invalid", "raw": proposal.raw}
        said |= {"reason": proposal.reason}
    return _blank_row(replayer, system, trajectory, seeds).model_copy(update=said)


async def _search_row(
    replayer: Replayer, system: System, trajectory: Trajectory, proposals: Sequence[Proposal], seeds: Sequence[int]
) -> Row:
    """The row of the best candidate.

    A failure gets one even if no candidate helped. Leaving such failures out would make the figures look too good.
    """
    distinct = {(p.repair.step_id, p.repair.repair_hint): p.repair for p in proposals if p.repair}
    search = Search(candidates=len(proposals), distinct=len(distinct), seeds=screening_seeds(seeds))
    best = await choose(replayer, trajectory, list(distinct.values()), search.seeds) if distinct else None
    if isinstance(best, str):
        return _blank_row(replayer, system, trajectory, seeds).model_copy(update={"reason": best, "search": search})
    winner = next(proposal for proposal in proposals if proposal.repair == best)
    return (await make_row(replayer, system, trajectory, winner, seeds)).model_copy(update={"search": search})


def _blank_row(replayer: Replayer, system: System, trajectory: Trajectory, seeds: Sequence[int]) -> Row:
    return Row(
        system=system.name,
        parent=system.parent,
        actor=trajectory.actor,
        identity=replayer.identity,
        trajectory_id=trajectory.id,
        task_id=trajectory.task_id,
        scenario=trajectory.scenario,
        num_steps=len(trajectory.steps),
        status="quarantined",
        seeds=len(seeds),
        recipe=system.recipe,
    )
