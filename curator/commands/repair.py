"""Have a curator propose a repair for each failure of a run, and replay it."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from curator.commands.check import check_before_paying, check_run
from curator.commands.next_steps import remember_splits
from curator.commands.repairer import Repairer, RepairOrder
from curator.commands.stored_runs import bound_setup, refuse_tests, require_replayable
from curator.plan.runs import RunPlan
from curator.repair.cost_estimate import Estimate, RepairEstimator
from curator.repair.rows import System, replay_all
from curator.session.session import Session
from curator.worlds import STARTER
from replay.errors import BadInput, Spent
from replay.store.run import Run
from replay.store.usage_log import accounted
from replay.worlds.appworld.root import Root

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Repaired:
    system: System
    ids: list[str]
    faults: list[str | None]
    """Why each quarantined row or proposal was."""
    spent: Spent | None = None
    """Set if the token budget ended the work. What was finished is worth showing before this is raised."""


async def repair_failures(plan: RunPlan, session: Session, order: RepairOrder) -> Repaired:
    run, names = plan.run, plan.actors_to_replay()
    setups, repairer = [bound_setup(plan, name) for name in names], Repairer.choose(plan, order)
    setups[0].warn_if_out_of_depth(repairer.model)
    actors, settings = [setup.name for setup in setups], setups[0].settings
    possible = replace(order, limit=None).ids(run, actors, unjudged=True)
    require_replayable(setups[0], map(run.find, possible))
    if run.header.agents:
        # The check judges logs that have no verdict, and may show more of how their harnesses work.
        await check_run(run, settings.engine, possible, settings.concurrency, session.progress)
        _warn_of_checks(run, possible)
        setups = [bound_setup(plan, name) for name in actors]
    owners, spent = {name: run.find(name).actor for name in order.ids(run, actors)}, None
    await check_before_paying(run, settings, list(owners), session.progress)
    repairer.bind(run)
    remember_splits(run, setups[0].tasks)
    try:
        for setup in setups:
            if ids := [name for name in owners if owners[name] == setup.name]:
                async with session.replayer(setup, run) as replayer:
                    lost = await repairer.propose(run, session, ids, setup.settings)
                    await replay_all(replayer, [repairer.system], ids, lost, repairer.seeds, session.progress)
    except Spent as error:
        spent = error
    faults = [row.reason for row in run.rows if row.system == repairer.system.name and not row.complete]
    return Repaired(repairer.system, list(owners), faults, spent)


async def propose_repairs(plan: RunPlan, session: Session, order: RepairOrder) -> Repaired:
    """With no replay. It needs no actor and no task data."""
    run, settings, engine = plan.run, plan.shared, plan.known_engine
    if run.header.pool:
        raise BadInput(f"{run.folder} is an evaluation. Continue it with `curator eval`.")
    repairer, ids = Repairer.choose(plan, order), order.ids(run, None, unjudged=True)
    if not engine.allow_test_hints:
        has_root = engine.root != STARTER and Path(engine.root, "data", "tasks").is_dir()
        refuse_tests(map(run.find, ids), Root(Path(engine.root)).test_tasks if has_root else set())
    if blind := sum(not run.find(name).instruction for name in ids):
        log.warning("%d log(s) do not state their task, so the curator sees only their steps.", blind)
    repairer.bind(run)
    try:
        async with accounted(run, session.meter(settings)):
            lost = await repairer.propose(run, session, ids, settings)
    except Spent as spent:
        return Repaired(repairer.system, ids, [], spent)
    return Repaired(repairer.system, ids, list(lost.values()))


def estimate_repair(plan: RunPlan, order: RepairOrder, *, replays: bool) -> Estimate:
    """It needs no engine and no task data, nor an actor or a curator to be named."""
    run, settings = plan.run, plan.shared
    curator, system = settings.curator, ""
    if plan.has_curator:
        repairer = Repairer.choose(plan, order)
        curator, system = repairer.model.settings, repairer.system.name
    names: list[str | None] = [*run.header.agents] or [None]
    names = plan.actors_to_replay() if replays and settings.actor.name else names
    actors = {actor.name: actor.settings.actor for actor in map(plan.any_actor, names) if actor.name}
    estimator = RepairEstimator(run, curator, system, order.candidates, settings.seeds)
    for trajectory in map(run.find, order.ids(run, actors if replays else None, unjudged=True)):
        estimator.add(trajectory, actors[trajectory.actor] if replays else None)
    return estimator.estimate


def _warn_of_checks(run: Run, ids: Sequence[str]) -> None:
    statuses = Counter(check.status for check in map(run.checks.get, ids) if check)
    if doubtful := statuses["diverges"] + statuses["quarantined"]:
        log.warning(
            "%d of %d trajectories do not reproduce. See why with: curator check %s", doubtful, len(ids), run.folder
        )
