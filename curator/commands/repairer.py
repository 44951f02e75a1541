"""A curator at work on a run: the failures that it gets, and the name that its rows go under."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from curator.curators.from_settings import CuratorModel, find_curator
from curator.curators.plugins import OwnCurator
from curator.plan.runs import RunPlan
from curator.repair.earlier import (
    MODEL,
    URL,
    addressed,
    bind_curator,
    forget_unanswered,
    has_answered,
    known_systems,
    set_aside_system,
)
from curator.repair.rows import System, Unanswered, note_mismatches, propose_all
from curator.repair.search import SEARCH_TEMPERATURE
from curator.session.session import Session
from replay.errors import BadInput
from replay.protocols import Facts
from replay.records import Trajectory
from replay.settings.loader import Table
from replay.settings.schema import PlaySettings
from replay.store.migrate import comparable
from replay.store.run import Run

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RepairOrder:
    """Which of a run's failures to work on, and how."""

    which: Sequence[str] = ()
    limit: int | None = None
    system: str | None = None
    candidates: int = 1
    curator: CuratorModel | OwnCurator | None = None
    """Unless it is the plan's."""

    def ids(self, run: Run, actors: Collection[str] | None, *, unjudged: bool = False) -> list[str]:
        """With `actors`, only what they can replay. Sorted, so that a task's trajectories share its verifier."""

        def fits(t: Trajectory) -> bool:
            # An imported episode with no step was ended by a fault, and holds nothing to repair.
            wanted = t.failed or (unjudged and t.origin is not None and t.verdict is None and bool(t.steps))
            return wanted and (actors is None or (t.replayable and t.actor in actors))

        named = [run.find(name) for name in self.which]
        if unfit := [trajectory.id for trajectory in named if not fits(trajectory)]:
            raise BadInput(f"{unfit[0]} is not a failure that this actor can replay. See: curator show {run.folder}")
        return sorted({t.id for t in named or run.trajectories if fits(t)})[: self.limit]


@dataclass(frozen=True)
class Repairer:
    model: CuratorModel | OwnCurator
    system: System
    seeds: Sequence[int]
    facts: Facts
    remember: Table

    @classmethod
    def choose(cls, plan: RunPlan, order: RepairOrder) -> "Repairer":
        run, model, seeds = plan.run, plan.curator(order.curator), plan.shared.seeds
        if (candidates := order.candidates) < 1:
            raise BadInput(f"candidates must be at least 1, not {candidates}")
        remember = {"curator": model.settings.model_dump(mode="json")} if isinstance(model, CuratorModel) else {}
        if candidates > 1 and isinstance(model, CuratorModel) and model.settings.temperature == 0:
            log.info("The curator samples its candidates at temperature %s.", SEARCH_TEMPERATURE)
            model = find_curator(remember["curator"] | {"temperature": SEARCH_TEMPERATURE}, {})
        # That a curator may see the check's reason is for each command to say anew.
        remember.get("curator", {}).pop("sees_reason", None)
        facts = addressed({**model.facts(), "seeds": [*seeds]}, model.settings)
        facts |= {"candidates": candidates} if candidates > 1 else {}
        system = order.system or _system_name(run, model, facts, f", best of {candidates}" if candidates > 1 else "")
        if system not in run.header.systems and any(row.system == system for row in run.rows):
            raise BadInput(f"{system!r} already names other rows of this run. Give another --system.")
        return cls(model, System(system, model.parent, candidates), seeds, facts, remember)

    def bind(self, run: Run) -> None:
        name, candidates = self.system.name, self.system.candidates
        if _is_nameless(self.model) and run.header.systems.get(name, {}).get(MODEL) == self.facts[MODEL]:
            set_aside_system(run, name)
        bind_curator(run, name, self.facts, self.model.settings)
        forget_unanswered(run, self.facts[MODEL], but=name)
        note_mismatches(run, name, self.model.mismatches)
        run.update(settings=run.header.settings | {"seeds": [*self.seeds]})
        if candidates > 1:
            text = f"{name} is a search: replay chose each repair from {candidates}, and other seeds then scored it."
            run.note(f"search {name}", f"{text} It is not comparable with a curator's single guess.")

    async def propose(self, run: Run, session: Session, ids: Sequence[str], settings: PlaySettings) -> Unanswered:
        """The run remembers the curator for later commands, but a server only once it has answered."""
        stored, lost = len(run.proposals), None
        meter = session.meter(settings)
        try:
            async with session.curator(self.model) as curator:
                lost = await propose_all(run, curator, self.system, ids, settings.concurrency, session.progress, meter)
        finally:
            if len(run.proposals) > stored or (lost == {} and ids):
                run.update(settings=run.header.settings | self.remember)
        return lost


def _is_nameless(model: CuratorModel | OwnCurator) -> bool:
    return isinstance(model, OwnCurator) and model.nameless


def _system_name(run: Run, model: CuratorModel | OwnCurator, facts: Facts, search: str) -> str:
    """The name that this curator has in the run. A new one gets the plainest that no other curator has answered to."""
    known = known_systems(run, model.settings, run.header.systems)
    same = [name for name in known if known[name] == comparable(facts) and has_answered(run, name)]
    if same and not _is_nameless(model):
        return same[0]
    names = [model.system + search, f"{model.system} ({model.settings.name}){search}"]
    if url := facts.get(URL):
        names.append(f"{model.system} ({model.settings.name} at {str(url).partition('://')[2]}){search}")

    def is_taken(name: str) -> bool:
        differs = name in known and any(known[name].get(key) != facts.get(key) for key in (MODEL, URL))
        return differs and has_answered(run, name)

    if is_taken(names[0]) and known[names[0]].get(MODEL) == facts[MODEL]:
        return names[-1]
    return next((name for name in names if not is_taken(name)), names[-1])
