"""A curator at work on a run: its system's name, the failures that it gets, and its rows."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from curator.curators.from_settings import CuratorModel, find_curator
from curator.curators.plugins import OwnCurator
from curator.curators.protocol import Curator
from curator.jobs.actor_setup import ActorSetup
from curator.jobs.stored_runs import actors_to_replay, check_run, continue_run, require_replayable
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
from curator.repair.rows import System, Unanswered, note_mismatches, propose_all, replay_all
from curator.repair.search import SEARCH_TEMPERATURE
from replay.branching.replayer import Replayer
from replay.endpoints.token_budget import Meter
from replay.errors import BadInput
from replay.progress import Progress
from replay.protocols import Facts
from replay.records import Trajectory
from replay.settings.layers import Layers, Source
from replay.settings.loader import Table
from replay.store.run import Run
from replay.store.storable import deciding

log = logging.getLogger(__name__)

OWN_HINT = "Own hint"


def check_own_system(run: Run, system: str) -> None:
    if system in run.header.systems:
        raise BadInput(f"{system!r} is a curator of this run. Give your hint another --system.")


@dataclass(frozen=True)
class Selection:
    """Which of a run's failures to work on."""

    which: Sequence[str] = ()
    limit: int | None = None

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
    def choose(
        cls,
        run: Run,
        model: CuratorModel | OwnCurator,
        seeds: Sequence[int],
        system: str | None = None,
        candidates: int = 1,
    ) -> "Repairer":
        remember = {"curator": model.settings.model_dump(mode="json")} if isinstance(model, CuratorModel) else {}
        if candidates > 1 and isinstance(model, CuratorModel) and model.settings.temperature == 0:
            log.info("The curator samples its candidates at temperature %s.", SEARCH_TEMPERATURE)
            model = find_curator(Layers.of(remember["curator"]).add(Source.METHOD, {"temperature": SEARCH_TEMPERATURE}))
        facts = addressed({**model.facts(), "seeds": [*seeds]}, model.settings)
        facts |= {"candidates": candidates} if candidates > 1 else {}
        system = system or _system_name(run, model, facts, f", best of {candidates}" if candidates > 1 else "")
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

    async def propose(
        self, run: Run, curator: Curator, ids: Sequence[str], concurrency: int, meter: Meter, progress: Progress
    ) -> Unanswered:
        """The run remembers the curator for later commands, but a server only once it has answered."""
        stored, lost = len(run.proposals), None
        try:
            lost = await propose_all(run, curator, self.system, ids, concurrency, progress, meter)
        finally:
            if len(run.proposals) > stored or (lost == {} and ids):
                run.update(settings=run.header.settings | self.remember)
        return lost

    async def repair(self, replayer: Replayer, ids: Sequence[str], progress: Progress) -> None:
        """The curator is closed before the replays, which may need its memory."""
        async with self.model.open() as curator:
            lost = await self.propose(
                replayer.run, curator, ids, replayer.settings.concurrency, replayer.meter, progress
            )
        await replay_all(replayer, [self.system], ids, lost, self.seeds, progress)

    def faults(self, run: Run) -> list[str | None]:
        return [row.reason for row in run.rows if row.system == self.system.name and not row.complete]


def _is_nameless(model: CuratorModel | OwnCurator) -> bool:
    return isinstance(model, OwnCurator) and model.nameless


def _system_name(run: Run, model: CuratorModel | OwnCurator, facts: Facts, search: str) -> str:
    """The name that this curator has in the run. A new one gets the plainest that no other curator has answered to."""
    known = known_systems(run, model.settings, run.header.systems)
    same = [name for name in known if known[name] == deciding(facts) and has_answered(run, name)]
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


@dataclass(frozen=True)
class ReplayOptions:
    """How the actors of a run are to be played."""

    chosen: Layers
    meter: Meter
    other_actor: bool = False
    own: object = None

    def setup(self, run: Run, actor: str | None) -> ActorSetup:
        return continue_run(run, self.chosen, actor, self.other_actor, self.own, self.meter)[0]

    def setups(self, run: Run) -> list[ActorSetup]:
        return [self.setup(run, name) for name in actors_to_replay(run, self.chosen, self.other_actor)]

    async def plan(
        self, run: Run, setups: Sequence[ActorSetup], selection: Selection, progress: Progress
    ) -> list[tuple[ActorSetup, list[str]]]:
        """Each actor with its failures. Imported ones are checked first, which judges those that have no verdict."""
        names, settings = [setup.name for setup in setups], setups[0].settings
        possible = Selection(selection.which).ids(run, names, unjudged=True)
        require_replayable(setups[0], map(run.find, possible))
        if run.header.agents:
            await check_run(run, settings.engine, possible, settings.concurrency, progress)
            _warn_of_checks(run, possible)
            # The check may have shown more of how the agents' harnesses work.
            setups = [self.setup(run, name) for name in names]
        owners = {name: run.find(name).actor for name in selection.ids(run, names)}
        return [(setup, [name for name in owners if owners[name] == setup.name]) for setup in setups]


def _warn_of_checks(run: Run, ids: Sequence[str]) -> None:
    statuses = Counter(check.status for check in map(run.checks.get, ids) if check)
    if doubtful := statuses["diverges"] + statuses["quarantined"]:
        log.warning(
            "%d of %d trajectories do not reproduce. See why with: curator check %s", doubtful, len(ids), run.folder
        )
