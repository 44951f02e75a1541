"""Run recorded actions again with no model, to see whether they reproduce."""

import logging
from collections.abc import Sequence
from functools import partial

from curator.commands.stored_runs import remember_engine, require_tasks, require_world, with_outside
from curator.plan.runs import RunPlan
from curator.session.session import Session
from curator.worlds import find_tasks, open_worlds
from replay.cluster.address import check_address
from replay.errors import BadInput
from replay.files import digest
from replay.importers.reproduction import check_all, not_replayable
from replay.programs.check import check_programs
from replay.progress import Progress
from replay.records import Check
from replay.settings.engines import PROGRAM, EngineSettings
from replay.settings.schema import PlaySettings
from replay.store.run import Run
from replay.worlds.footprint import Ledger, has_judged, require_same_inputs

log = logging.getLogger(__name__)


async def check_trajectories(plan: RunPlan, session: Session, which: Sequence[str] = ()) -> list[Check]:
    """Of the trajectories that `which` names, or of all."""
    run = plan.run
    ids = sorted({t.id for t in (map(run.find, which) if which else run.trajectories) if not t.fault})
    if not ids:
        raise BadInput(f"{run.folder} has no trajectory to check")
    await check_run(run, plan.engine, ids, plan.shared.concurrency, session.progress)
    return [result for result in map(run.checks.get, ids) if result]


async def check_run(
    run: Run, settings: EngineSettings, ids: Sequence[str], concurrency: int, progress: Progress
) -> None:
    """The engine is started only if some trajectory has not been checked with it."""
    check_address(settings.ray)
    if ids and not any(run.find(name).replayable for name in ids):
        for name in ids:
            run.checks.put(not_replayable(run.find(name), ""))
        return
    require_world(settings, map(run.find, ids))
    tasks = find_tasks(settings)
    identity, own = digest(facts := tasks.facts())[:16], str(facts.get("engine.version", "")).rpartition(" ")[2]
    if run.header.agents:
        require_tasks(tasks, settings, [run.find(name) for name in ids])
        remember_engine(run, settings)
    elif settings.outside:
        actors = {name: with_outside(entry, settings.outside) for name, entry in run.header.actors.items()}
        run.update(actors=actors)
    if not (judged := has_judged(run)):
        require_same_inputs(run, settings, identity)
    ledger = Ledger(run.folder, settings)
    ledger.require_permission()
    if ledger.changed():
        identity = ""  # Such a check holds for this command alone.
    # What made a program differ may have lain outside it, and have been mended since.
    unsettled = ("quarantined", "diverges") if settings.kind == PROGRAM else ("quarantined",)
    due = []
    for name in ids:
        check = run.checks.get(name)
        holds = bool(identity and check and check.engine == identity and check.status not in unsettled)
        run.count("checks", name, reused=holds)
        due += [] if holds else [name]
    if not due:
        return
    origins = (run.find(name).origin for name in due)
    recorded = {origin.engine_version for origin in origins if origin and origin.engine_version}
    if others := sorted(version for version in recorded if version.split(".")[:3] != own.split(".")[:3]):
        log.warning(
            "These logs are from AppWorld %s, and this is %s. --appworld-python names another.",
            others[0],
            own,
        )
    async with open_worlds(tasks, settings) as engine:
        entered = engine if judged else ledger.around(engine)
        check_due = check_programs if settings.kind == PROGRAM else partial(check_all, shell=settings.kind == "swe")
        await check_due(run, entered, identity, due, concurrency, progress)


async def check_before_paying(run: Run, settings: PlaySettings, ids: Sequence[str], progress: Progress) -> None:
    """No curator is asked about a program's failure that does not reproduce."""
    if ids and settings.engine.kind == PROGRAM:
        await check_run(run, settings.engine, ids, settings.concurrency, progress)
