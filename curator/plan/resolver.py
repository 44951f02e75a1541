"""Adds the settings that the user did not write: the world's, and what the models were trained for."""

from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from pydantic import ConfigDict, Field

from curator.curators.chat_models import portable, trained_for
from curator.curators.from_settings import CuratorModel, find_curator
from curator.curators.plugins import OWN
from curator.curators.protocol import CuratorSettings
from curator.plan.choices import Choices
from curator.worlds import STARTER, WORLDS, actor_defaults, place_engine
from replay.branching.utility import SEEDS
from replay.errors import BadInput
from replay.settings.engines import PROGRAM, AnyEngineSettings, AppWorldSettings, EngineSettings
from replay.settings.layers import Layers, Source
from replay.settings.loader import Config
from replay.settings.schema import ActorSettings, PlaySettings, Seeds

STARTER_ACTOR = "adapters/actor"


STARTER_CURATOR = "adapters/step2_supervision/joint_sft"

C = TypeVar("C", bound=Config, covariant=True)
S = TypeVar("S", bound=PlaySettings)


class RunSettings(PlaySettings):
    """The settings of the commands that work on a run, such as `repair`."""

    curator: CuratorSettings = Field(default=CuratorSettings(), description="The model that proposes repairs.")
    seeds: Seeds = Field(default=SEEDS, description="The seeds under which HINT and BASE are played.")


class _EngineOnly(Config):
    model_config = ConfigDict(extra="ignore")
    engine: AnyEngineSettings = AppWorldSettings()


@dataclass(frozen=True)
class Plan(Generic[C]):
    """The settings that a command runs with."""

    settings: C
    name: str | None = None
    """The actor's entry in its run, if that is not the actor's name."""
    own: object = None
    """The actor itself, if it is a Python object."""
    layers: Layers = field(default_factory=Layers, repr=False)

    @property
    def sources(self) -> list[tuple[str, Any, str]]:
        """Each dotted key, with its value and where that is from."""
        return list(self.layers.explain(self.settings))


def resolve(schema: type[S], layers: Layers, tasks: str = "", name: str | None = None, own: object = None) -> Plan[S]:
    """`tasks` is the selection that the command was asked for."""
    given = layers.read(schema)
    engine, actor = place_engine(given.engine, tasks), given.actor
    if engine.root == STARTER and not actor.name and not actor.url:
        layers = layers.add(Source.METHOD, {"actor": {"name": STARTER_ACTOR}}, "the starter kit")
        actor = actor.model_copy(update={"name": STARTER_ACTOR})
    trained = {} if actor.name.startswith(OWN) else trained_for(actor, ActorSettings)
    layers = layers.add(Source.MODEL, {"actor": trained}).add(Source.WORLD, {"actor": actor_defaults(engine, actor)})
    if engine.kind == PROGRAM and actor.url:
        # The requests are the program's own, so only sampling that the user has chosen is written into them.
        chosen = layers.section("actor").given(since=Source.CONFIG) & {
            "temperature",
            "top_p",
            "top_k",
            "stop",
            "thinking",
        }
        fields = actor.model_dump(mode="json", include=chosen, exclude_none=True)
        if "thinking" in fields:
            fields["chat_template_kwargs"] = {"enable_thinking": fields.pop("thinking")}
        layers = layers.add(Source.METHOD, {"actor": {"extra_body": fields}})
    settings = layers.read(schema)
    return Plan(settings.model_copy(update={"engine": engine, "actor": portable(settings.actor)}), name, own, layers)


def plan_play(chosen: Choices, tasks: str = "", name: str | None = None) -> Plan[RunSettings]:
    """For an actor that has no run yet."""
    return resolve(RunSettings, chosen.layers, tasks, name)


def plan_engine(chosen: Choices, tasks: str = "") -> EngineSettings:
    """The engine alone, from the settings of any command."""
    return place_engine(chosen.read(_EngineOnly).engine, tasks)


def curator_in(engine: EngineSettings, given: CuratorSettings, key: str = "") -> CuratorModel:
    """With the prompts of this world. `key` is the table that `given` is from, if no flag can set it."""
    return find_curator(named_curator(given, key, starter=engine.root == STARTER), WORLDS[engine.kind].curator)


def named_curator(given: CuratorSettings, key: str = "", *, starter: bool) -> CuratorSettings:
    if given.name or given.url:
        return given
    if not starter:
        advice = f"Set {key}.name, with {key}.url" if key else "Give --curator, with --curator-url"
        raise BadInput(f"this run has no default curator. {advice} for a server.")
    return given.model_copy(update={"name": STARTER_CURATOR})
