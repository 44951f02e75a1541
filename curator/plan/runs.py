"""The plans of commands that work on a run. They add what the run remembers."""

import logging
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from curator.curators.from_settings import CuratorModel, find_curator
from curator.curators.plugins import OWN, FileCurator, OwnCurator, names_file
from curator.curators.protocol import CuratorSettings
from curator.plan.choices import Choices
from curator.plan.resolver import Plan, RunSettings, named_curator, plan_engine, resolve
from curator.worlds import STARTER, WORLDS
from replay.actions.shell import SHELL_FORMATS
from replay.errors import BadInput
from replay.files import portable_path
from replay.importers.formats import mini_swe_agent, swe_agent
from replay.settings.engines import OWN_WORLD, EngineSettings
from replay.settings.layers import Layers, Source
from replay.settings.loader import Table, nest
from replay.settings.schema import ActorSettings, PlaySettings
from replay.store.run import HEADER, Run, read_run

log = logging.getLogger(__name__)
S = TypeVar("S", bound=PlaySettings)


def plan_collection(folder: Path, chosen: Choices, tasks: str = "", own: object = None) -> Plan[RunSettings]:
    name, layers = to_start(folder, chosen)
    return resolve(RunSettings, layers, tasks, name, own)


def to_start(folder: Path, chosen: Choices) -> tuple[str | None, Layers]:
    """For a command that plays new episodes into `folder`, which need not exist."""
    if not (folder / HEADER).is_file():
        return None, chosen.layers
    with read_run(folder) as run:
        if run.header.agents:
            raise BadInput(f"{folder} holds imported trajectories. Play new ones into a run of their own.")
        name, record = record_of(run)
    return name, record + chosen.layers


def record_of(run: Run, actor: str | None = None) -> tuple[str | None, Layers]:
    """The name and settings of the run's one actor, or of `actor`. No settings, if no episode was ever judged."""
    judged, header = run.judged_actors(), run.header
    if actor is None and header.pool:
        raise BadInput(f"{run.folder} is an evaluation. Continue it with `curator eval`.")
    name, record = actor or next(iter(judged), None), Layers()
    if name in judged:
        record = _remembered(run, header.actors[name].settings)
    elif name in header.agents:
        record = _remembered(run, {"actor": header.agents[name].settings})
    if name in header.agents and "engine" in header.settings:
        # The engine is the run's, not an agent's: `check` may have been given another since this one played.
        record = record.without("engine") + _remembered(run, {"engine": header.settings["engine"]})
    return name, record


def remembered_settings(run: Run) -> RunSettings | None:
    """None if no actor has played in it."""
    for name in run.judged_actors()[:1]:
        remembered = {key: value for key, value in run.header.settings.items() if key in ("curator", "engine")}
        with suppress(BadInput):
            return _remembered(run, run.header.actors[name].settings | remembered).read(RunSettings)
    return None


def recorded_actor(run: Run, name: str) -> ActorSettings:
    return record_of(run, name)[1].read(PlaySettings).actor


@dataclass(frozen=True)
class RunPlan:
    """For the trajectories that a run has. An imported run has several actors, and a check can tell more of them. So
    each part is resolved when it is asked for."""

    run: Run
    chosen: Choices = field(default_factory=Choices)
    own: object = None
    """The actor, if it is a Python object."""
    other_actor: bool = False
    """Whether another model than theirs may replay imported trajectories."""

    @property
    def shared(self) -> RunSettings:
        """The settings that are the same for every actor, such as the seeds and the budget."""
        return (self._remembered.only("seeds") + self._layers).read(RunSettings)

    @property
    def engine(self) -> EngineSettings:
        """The one that the run was last played or checked with, under what is chosen now."""
        return plan_engine(Choices(self._engine_layers))

    @property
    def _engine_layers(self) -> Layers:
        header = self.run.header
        played = next(iter(header.actors.values()), None)
        stored = header.settings.get("engine") or (played.settings.get("engine", {}) if played else {})
        return _remembered(self.run, {"engine": stored}) + self._layers.only("engine")

    @property
    def lacks_tasks(self) -> bool:
        """Whether the run has SWE logs, and nobody has named the file of their tasks."""
        given, header = self._layers.only("engine").read(PlaySettings).engine, self.run.header
        return bool(header.agents) and given.kind == "swe" and not given.root and "engine" not in header.settings

    @property
    def known_engine(self) -> EngineSettings:
        """For work that starts no world, and so needs no tasks."""
        return self.shared.engine if self.lacks_tasks else self.engine

    def actor(self, name: str | None = None) -> Plan[RunSettings]:
        """By default, the run's one actor."""
        run, (name, layers) = self.run, self._continued(name)
        agent, given = run.header.agents.get(name or ""), layers.read(RunSettings).actor.name
        if agent and not given:
            whose = f"{agent.model} made it" if agent.model else "its logs do not name the model"
            raise BadInput(
                f"{run.folder} is imported, so it has no default actor: {whose}. "
                "Give --actor, with --actor-url for a server."
            )
        if agent and name not in run.judged_actors() and not self.other_actor and not same_model(agent.model, given):
            raise BadInput(
                f"these trajectories were made by {agent.model}, not by {given}. "
                "Give that as --actor, or add --other-actor to replay them with another model."
            )
        return resolve(RunSettings, layers, name=name, own=self.own)

    def any_actor(self, name: str | None) -> Plan[RunSettings]:
        """For showing and estimating: no model has to be named, and none is looked up."""
        name, layers = self._continued(name)
        return Plan(layers.read(RunSettings), name, layers=layers)

    def for_trials(self) -> Plan[RunSettings]:
        """The run's actor without lessons, as the actor of a run of its own."""
        _, layers = self._continued(next(iter(self.run.header.actors)))
        return resolve(RunSettings, layers.add(Source.METHOD, {"actor": {"lessons": ""}}), name="actor", own=self.own)

    def actors_to_replay(self) -> list[str | None]:
        """An imported run can hold several agents. These are the ones that the chosen actor may stand for."""
        run, given = self.run, self.shared.actor.name
        agents, judged = run.header.agents, run.judged_actors()

        def fits(name: str) -> bool:
            if name in judged:
                return not given or recorded_actor(run, name).name in (given, portable_path(given))
            return bool(given) and (self.other_actor or same_model(agents[name].model, given))

        present = sorted({t.actor for t in run.trajectories if t.origin and t.replayable})
        if agents and not present:
            raise BadInput(
                f"no trajectory of {run.folder} is replayable, so give --no-replay. See: curator check {run.folder}"
            )
        fitting: list[str | None] = [name for name in present if fits(name)]
        if fitting and len(fitting) < len(present):
            left = ", ".join(name for name in present if name not in fitting)
            log.warning("The trajectories of %s are left out. Run the command again with their model as --actor.", left)
        return fitting or [*present[:1]] or [None]

    @property
    def has_curator(self) -> bool:
        return bool(self.shared.curator.name) or "curator" in self.run.header.settings or self._is_starter

    def curator(self, given: CuratorModel | OwnCurator | None = None) -> CuratorModel | OwnCurator:
        """`given`, or the one that is chosen, or else the run's last. It gets the prompts of the run's world."""
        if isinstance(given, OwnCurator):
            return given
        if given:
            return find_curator(given.given, self.curator_prompts)
        # Only this command can name a file to run. The run may be someone else's.
        if names_file((named := self._layers.section("curator").read(CuratorSettings)).name, named.url):
            return FileCurator(named.name)
        settings = self.curator_layers.read(CuratorSettings)
        if settings.url and not self.shared.curator.url:
            log.info("The curator is %s at %s, which the run remembers.", settings.name, settings.url)
        return find_curator(named_curator(settings, starter=self._is_starter), self.curator_prompts)

    @property
    def curator_layers(self) -> Layers:
        chosen, last = self._layers.section("curator"), self._remembered.section("curator")
        now, before = chosen.read(CuratorSettings), last.read(CuratorSettings)
        renamed = "name" in chosen.given() and before.name not in (now.name, portable_path(now.name))
        return last + chosen if len(self.run.proposals) and not renamed and (before.url or not now.url) else chosen

    @property
    def curator_prompts(self) -> Table:
        """For imported logs, they follow what the agent did, since perhaps no world has been named."""
        kind, run = self._engine_layers.read(PlaySettings).engine.kind, self.run
        if run.header.agents and not WORLDS[kind].has_tools:
            if any(trajectory.calls_tools for trajectory in run.trajectories):
                kind = OWN_WORLD
            elif any(t.origin and t.origin.kind in (mini_swe_agent.KIND, swe_agent.KIND) for t in run.trajectories):
                kind = "swe"
        return WORLDS[kind].curator

    def implying(self, world: str | None) -> "RunPlan":
        """With the world that the format of some logs implies, unless another is chosen or remembered."""
        return replace(self, chosen=Choices(self.chosen.layers.add(Source.WORLD, nest({"engine.world": world}))))

    @property
    def _is_starter(self) -> bool:
        return not self.run.header.agents and self.known_engine.root == STARTER

    @property
    def _layers(self) -> Layers:
        return (self.implying("swe") if has_swe_logs(self.run) else self).chosen.layers

    @property
    def _remembered(self) -> Layers:
        return _remembered(self.run, self.run.header.settings)

    def _continued(self, name: str | None) -> tuple[str | None, Layers]:
        name, record = record_of(self.run, name)
        if not record.layers:
            raise BadInput(
                f"{self.run.folder} has no judged trajectory to replay, or no {HEADER} that says how it was played. "
                "Play some with `curator collect`, or bring some with `curator import`."
            )
        return name, record + self._remembered.only("seeds") + self._layers


def has_swe_logs(run: Run) -> bool:
    """Whether all of an imported run's agents go on in the SWE world."""
    formats = {agent.settings.get("action_format") for agent in run.header.agents.values()}
    return bool(formats) and formats <= set(SHELL_FORMATS)


def same_model(recorded: str | None, given: str) -> bool:
    """A log may have a provider in front of the name, as in hosted_vllm/Qwen/Qwen3-8B."""
    ours, theirs = (f"/{name.removeprefix(OWN).strip('/').lower()}" for name in (given, recorded or given))
    return ours.endswith(theirs) or theirs.endswith(ours)


def _remembered(run: Run, values: Table) -> Layers:
    return Layers().add(Source.RUN, values, str(run.folder / HEADER))
