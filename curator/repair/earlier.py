"""What becomes of a run's earlier work: it is reused only if it is known to come from the same model."""

import itertools
import logging
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from replay.endpoints.addresses import base_of
from replay.errors import BadInput
from replay.protocols import Facts
from replay.settings.schema import ModelSettings
from replay.store.migrate import comparable, with_curator_url
from replay.store.run import HEADER, Run

log = logging.getLogger(__name__)

KINDS = ("trajectories", "proposals", "branches", "rows")
MODEL, URL = "curator.model", "curator.url"


def reused_in(run: Run) -> dict[str, int]:
    """By kind, how many stored records stood in for new work since the run was opened."""
    return {kind: run.reused[kind] for kind in KINDS}


def numbered(first: Path) -> Iterator[Path]:
    """Such as runs/compare, runs/compare-2 and so on."""
    yield first
    yield from (first.with_name(f"{first.name}-{number}") for number in itertools.count(2))


def new_folder(first: Path) -> Path:
    return next(folder for folder in numbered(first) if not os.path.lexists(folder))


def addressed(facts: Facts, curator: ModelSettings) -> Facts:
    """A model behind a server is known only by its name there, so its address is one of its facts."""
    return facts | {URL: base_of(curator.url)} if curator.url else facts


def known_systems(run: Run, curator: ModelSettings, continued: Collection[str]) -> dict[str, Facts]:
    """The facts of the run's systems, to compare with those of `curator`. Its `moved_from` counts as its address.

    A `continued` system that has no address is taken to have this one.
    """
    systems = {}
    for name, stored in run.header.systems.items():
        facts = with_curator_url(stored, run.header.settings)
        same_place = facts[URL] == base_of(curator.moved_from) if URL in facts else name in continued
        if same_place and facts.get(MODEL) == curator.name:
            facts = addressed(facts, curator)
        systems[name] = comparable(facts)
    return systems


def bind_curator(run: Run, system: str, facts: Facts, curator: ModelSettings) -> None:
    """Refuses a system whose proposals came from another curator, or from another address."""
    systems, facts = known_systems(run, curator, [system]), addressed(facts, curator)
    there = systems.get(system, {}).get(URL)
    if there and curator.url and there != facts[URL] and has_answered(run, system):
        raise BadInput(
            f"{system!r} in {run.folder} answered at {there}, and {curator.url} may serve another model. Give it a "
            f"name of its own, or if the server has only moved, set moved_from = {there} beside its url."
        )
    run.update(systems=systems)
    run.bind_system(system, facts)


def has_answered(run: Run, system: str) -> bool:
    return any(stored.system == system for stored in run.proposals)


def forget_unanswered(run: Run, model: object, but: str) -> None:
    """A mistyped address leaves a system with nothing but quarantined rows."""
    systems = run.header.systems
    alike = [name for name, facts in systems.items() if name != but and URL in facts and facts.get(MODEL) == model]
    if silent := {name for name in alike if not has_answered(run, name)}:
        run.rows.discard(lambda row: row.system in silent and row.status == "quarantined")
        run.update(systems={name: facts for name, facts in systems.items() if name not in silent})


def set_aside_system(run: Run, system: str) -> None:
    """Give a system's proposals and rows another name, so that its curator is asked again."""
    if not has_answered(run, system):
        return
    taken = {*run.header.systems, *(row.system for row in run.rows)}
    name = next(name for number in itertools.count(1) if (name := f"{system} (earlier {number})") not in taken)
    run.update(systems=run.header.systems | {name: run.header.systems[system] | {"earlier": True}})
    for stored in [stored for stored in run.proposals if stored.system == system]:
        run.proposals.put(stored.model_copy(update={"system": name}))
    for row in [row for row in run.rows if row.system == system]:
        run.rows.put(row.model_copy(update={"system": name}))
    # Rows go first: a row with no proposal would be taken for the next proposal's.
    run.rows.discard(lambda row: row.system == system)
    run.proposals.discard(lambda stored: stored.system == system)
    log.warning("%s has no `name`, so it is asked again. The earlier rows are kept as %r.", system, name)


def set_aside_actor(run: Run, actor: str, *, trajectories: bool) -> None:
    """Keep a copy of the run, and take the actor's replays out of it. With `trajectories`, its episodes too."""
    ids = {trajectory.id for trajectory in run.trajectories if trajectory.actor == actor}
    if not (trajectories or any(branch.trajectory_id in ids for branch in run.branches)):
        return
    copy = new_folder(run.folder / "earlier" / "run")
    copy.mkdir(parents=True)
    for file in (run.folder / HEADER, *run.folder.glob("*.jsonl")):
        shutil.copyfile(file, copy / file.name)
    run.rows.discard(lambda row: row.trajectory_id in ids)
    run.branches.discard(lambda branch: branch.trajectory_id in ids)
    if trajectories:
        run.proposals.discard(lambda stored: stored.trajectory_id in ids)
        run.checks.discard(lambda check: check.trajectory_id in ids)
        run.trajectories.discard(lambda trajectory: trajectory.id in ids)
    log.warning("%s has no `name`, so it plays again. The earlier work is kept in %s.", actor, copy)
