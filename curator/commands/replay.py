"""Try a hint of the user's: at one step of a trajectory, or at every step."""

import logging

from curator.commands.next_steps import remember_splits
from curator.commands.stored_runs import bound_setup, check_hint, require_replayable
from curator.evaluation.metrics import row_utility
from curator.evaluation.sweep import Sweep, sweep
from curator.plan.runs import RunPlan
from curator.repair.rows import System, make_row
from curator.session.session import Session
from replay.errors import BadInput
from replay.records import Proposal, Row, Trajectory
from replay.store.run import Run

log = logging.getLogger(__name__)

OWN_HINT = "Own hint"


async def replay_repair(plan: RunPlan, session: Session, which: str, proposal: Proposal, system: str = OWN_HINT) -> Row:
    """The row is stored if the trajectory is a failure."""
    run = plan.run
    if system in run.header.systems:
        raise BadInput(f"{system!r} is a curator of this run. Give your hint another --system.")
    trajectory = _find_playable(run, which)
    if repair := proposal.repair:
        check_hint(repair.repair_hint)
        if not 0 <= repair.step_id < len(trajectory.steps):
            raise BadInput(
                f"step {repair.step_id} is out of range: {which} has steps 0 to {len(trajectory.steps) - 1}. "
                f"See them with: curator show {run.folder} --id {which}"
            )
    setup = bound_setup(plan, trajectory.actor)
    require_replayable(setup, [trajectory])
    if repair:
        log.info("Replaying %s from step %d…", trajectory.id, repair.step_id)
    async with session.replayer(setup, run) as replayer:
        row = await make_row(replayer, System(system), trajectory, proposal, plan.shared.seeds)
    if trajectory.failed:
        run.rows.put(row)
        remember_splits(run, setup.tasks)
    return row


async def sweep_steps(plan: RunPlan, session: Session, which: str, hint: str | None, samples: int) -> Sweep:
    """Without a `hint`, it takes the best that the run has for this trajectory."""
    if hint is not None:
        check_hint(hint)
    run, seeds = plan.run, plan.shared.seeds
    trajectory = _find_playable(run, which)
    setup = bound_setup(plan, trajectory.actor)
    hint = hint or _best_hint(run, trajectory)
    require_replayable(setup, [trajectory], hinted=hint is not None)
    more = range(max(seeds) + 1, max(seeds) + samples)
    async with session.replayer(setup, run) as replayer:
        return await sweep(replayer, trajectory, hint, [*seeds, *more][:samples], session.progress)


def _best_hint(run: Run, trajectory: Trajectory) -> str | None:
    rows = [row for row in run.rows if row.trajectory_id == trajectory.id and row.repair and not row.control]
    best = max(rows, key=lambda row: (row_utility(row) or 0, row.system), default=None)
    log.info(f"Using the hint of {best.system}." if best else "Without --hint, only BASE is played.")
    return best.repair.repair_hint if best and best.repair else None


def _find_playable(run: Run, which: str) -> Trajectory:
    trajectory = run.find(which)
    if not trajectory.steps:
        raise BadInput(f"{trajectory.id} has no step to go back to: {trajectory.fault or 'it ended before its first'}")
    if trajectory.origin and not trajectory.replayable:
        raise BadInput(f"{trajectory.id} is not replayable: {trajectory.origin.reason}")
    if trajectory.origin and any(
        not trajectory.steps[i].output for i in trajectory.origin.missing_outputs if i < len(trajectory.steps) - 1
    ):
        raise BadInput(f"the log of {trajectory.id} lacks outputs. Fill them in with: curator check {run.folder}")
    return trajectory
