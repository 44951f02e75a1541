"""Turns a command's layers into typed settings. It adds the layers that the user did not write: what the run
remembers, what the models were trained for, and the world's defaults. `Source` has their order."""

from pathlib import Path
from typing import TypeVar

from pydantic import ConfigDict, Field

from curator.curators.chat_models import portable, trained_for
from curator.curators.plugins import OWN
from curator.curators.protocol import CuratorSettings
from curator.jobs.worlds import STARTER, WORLDS, actor_defaults, find_tasks, place_engine
from replay.branching.utility import SEEDS
from replay.errors import BadInput
from replay.files import portable_path
from replay.settings.engines import AnyEngineSettings, AppWorldSettings, EngineSettings
from replay.settings.keys import Key
from replay.settings.layers import Layers, Source
from replay.settings.loader import Config, Table
from replay.settings.schema import ActorSettings, PlaySettings, Seeds
from replay.store.run import HEADER, Run, read_run

STARTER_ACTOR = "adapters/actor"
STARTER_CURATOR = "adapters/step2_supervision/joint_sft"

S = TypeVar("S", bound=PlaySettings)


class RunSettings(PlaySettings):
    """The settings of the commands that work on a run, such as `repair`."""

    curator: CuratorSettings = Field(default=CuratorSettings(), description="The model that proposes repairs.")
    seeds: Seeds = Field(default=SEEDS, description="The seeds under which HINT and BASE are played.")


class _EngineOnly(Config):
    model_config = ConfigDict(extra="ignore")
    engine: AnyEngineSettings = AppWorldSettings()


def resolve(schema: type[S], layers: Layers, tasks: str = "") -> S:
    """The settings that a command plays with. `tasks` is the selection that it was asked for."""
    layers = with_defaults(schema, layers, tasks)
    settings = layers.read(schema)
    engine = place_engine(settings.engine, tasks)
    if not settings.actor.name and not settings.actor.url:
        find_tasks(engine)  # A world that cannot be found is the first thing to mend.
        place = engine.root or engine.world
        raise BadInput(f"the tasks in {place} have no default actor. Give --actor, with --actor-url for a server.")
    if server := settings.actor.url or settings.actor.vllm:
        Key(settings.actor.api_key_env, server)  # A key that has no host yet is the actor's, whoever is asked first.
    return settings.model_copy(update={"engine": engine, "actor": portable(settings.actor)})


def with_defaults(schema: type[PlaySettings], layers: Layers, tasks: str = "") -> Layers:
    """Adds the starter actor if none is named, the actor's provenance, and the world's defaults."""
    given = layers.read(schema)
    engine, actor = place_engine(given.engine, tasks), given.actor
    if engine.root == STARTER and not actor.name and not actor.url:
        layers = layers.add(Source.METHOD, {"actor": {"name": STARTER_ACTOR}}, "the starter kit")
        actor = actor.model_copy(update={"name": STARTER_ACTOR})
    trained = {} if actor.name.startswith(OWN) else trained_for(actor, ActorSettings)
    return layers.add(Source.MODEL, {"actor": trained}).add(Source.WORLD, {"actor": actor_defaults(engine, actor)})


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


def to_start(folder: Path, chosen: Layers) -> tuple[str | None, Layers]:
    """For a command that plays new episodes into `folder`, which need not exist."""
    if not (folder / HEADER).is_file():
        return None, chosen
    with read_run(folder) as run:
        if run.header.agents:
            raise BadInput(f"{folder} holds imported trajectories. Play new ones into a run of their own.")
        name, record = record_of(run)
    return name, record + chosen


def to_continue(run: Run, chosen: Layers, actor: str | None = None) -> tuple[str | None, Layers]:
    """For a command that replays the run's trajectories."""
    name, record = record_of(run, actor)
    if not record.layers:
        raise BadInput(
            f"{run.folder} has no judged trajectory to replay, or no {HEADER} that says how it was played. "
            "Play some with `curator collect`, or bring some with `curator import`."
        )
    return name, record + _remembered(run, run.header.settings).only("seeds") + chosen


def shared_settings(run: Run, chosen: Layers) -> RunSettings:
    """Those that are the same for every actor of a run, such as the seeds and the budget."""
    return (_remembered(run, run.header.settings).only("seeds") + chosen).read(RunSettings)


def run_engine(run: Run, chosen: Layers) -> EngineSettings:
    """The engine that the run was last played or checked with, under what is chosen now."""
    played = next(iter(run.header.actors.values()), None)
    stored = run.header.settings.get("engine") or (played.settings.get("engine", {}) if played else {})
    return place_engine((_remembered(run, {"engine": stored}) + chosen).read(RunSettings).engine)


def engine_of(layers: Layers, tasks: str = "") -> EngineSettings:
    """The engine alone, from the settings of any command."""
    return place_engine(layers.read(_EngineOnly).engine, tasks)


def curator_for(engine: EngineSettings, chosen: Layers, key: str = "") -> Layers:
    """`chosen` holds `curator.*` keys, without that prefix. Adds the starter curator, and the world's prompts."""
    given = chosen.read(CuratorSettings)
    if not given.name and not given.url:
        if engine.root != STARTER:
            advice = f"Set {key}.name, with {key}.url" if key else "Give --curator, with --curator-url"
            raise BadInput(f"this run has no default curator. {advice} for a server.")
        chosen = chosen.add(Source.METHOD, {"name": STARTER_CURATOR}, "the starter kit")
    return chosen.add(Source.WORLD, WORLDS[engine.kind].curator)


def run_curator(run: Run, chosen: Layers, engine: EngineSettings) -> Layers:
    """The curator that is named, or else the run's last. An imported run has no default."""
    own, last = chosen.section("curator"), _remembered(run, run.header.settings).section("curator")
    now, before = own.read(CuratorSettings), last.read(CuratorSettings)
    renamed = "name" in own.given() and before.name not in (now.name, portable_path(now.name))
    if len(run.proposals) and not renamed and not (now.url and not before.url):
        own = last + own
    if run.header.agents and engine.root == STARTER:
        # No world has been named, so only the logs tell what kind it is.
        tools = any(trajectory.calls_tools for trajectory in run.trajectories)
        engine = EngineSettings(world="logs:World") if tools else engine.model_copy(update={"root": ""})
    return curator_for(engine, own)


def _remembered(run: Run, values: Table) -> Layers:
    return Layers().add(Source.RUN, values, str(run.folder / HEADER))
