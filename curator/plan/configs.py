"""The plans of commands that take a config file, and which command a file is for."""

from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any, Generic, TypeVar

from actor_rl.models.files import find_folder
from actor_rl.recipe import CHECKPOINT, LORA_LEARNING_RATE
from curator.curators.chat_models import Model
from curator.curators.from_settings import with_curator_defaults
from curator.curators.plugins import OWN
from curator.curators.protocol import CuratorSettings
from curator.evaluation.evaluation import SYSTEM_KEYS, EvalConfig
from curator.plan.choices import Choices
from curator.plan.resolver import STARTER_CURATOR, Plan, RunSettings, plan_play, resolve
from curator.plan.runs import RunPlan, record_of, to_start
from curator.training.folder import stored_arguments
from curator.training.labelling import TEACHER_TEMPERATURE, LabelConfig
from curator.training.recipes import ActorConfig, DistilConfig, DpoConfig, GrpoConfig, SftConfig
from curator.worlds import STARTER, WORLDS, place_engine
from replay.errors import BadInput
from replay.files import expand, locate
from replay.settings.engines import AppWorldSettings
from replay.settings.layers import Layers, Source
from replay.settings.loader import Config, Table, nest, read_toml
from replay.settings.schema import ActorSettings, PlaySettings
from replay.store.run import HEADER, ActorEntry, Run

SCHEMAS: tuple[type[Config], ...] = (
    RunSettings,
    ActorConfig,
    LabelConfig,
    EvalConfig,
    SftConfig,
    DpoConfig,
    GrpoConfig,
    DistilConfig,
)
Recorded = TypeVar("Recorded", GrpoConfig, EvalConfig)
_STARTER_RECIPE = Path("configs/starter/distil.toml")
_CONVERSATION = ("prompt", "output_chars", "code_rule", "cut_reply", "reply_suffix", "output_template", "strip_output")
"""The settings that another model takes over from the run's actor, since they shaped what it is to learn from."""


def schema_of(chosen: Choices, schemas: tuple[type[Config], ...] = SCHEMAS) -> type[Config]:
    """The settings that know most of the given keys and lack the fewest. The earlier one wins a tie."""
    given = chosen.layers.given()

    def misfit(schema: type[Config]) -> tuple[int, int]:
        required = {name for name, field in schema.model_fields.items() if field.is_required()}
        return len(given - schema.model_fields.keys()), len(required - given)

    return min(schemas, key=misfit)


def read_canopy(chosen: Choices) -> ActorConfig:
    """No model is looked up."""
    config = chosen.read(ActorConfig)
    if "turn_tokens" in chosen.layers.section("actor").given():
        raise BadInput(f"in {chosen.name}: CANOPY caps no turn, so leave out actor.turn_tokens. See actor.max_tokens.")
    return config


def plan_canopy(chosen: Choices) -> Plan[ActorConfig]:
    """Sampling is at the training temperature, from the whole distribution."""
    config, layers = read_canopy(chosen), chosen.layers
    if config.lora or _is_adapter(config.actor):
        rate = stored_arguments(Path(config.out), CHECKPOINT).get("train.learning_rate", LORA_LEARNING_RATE)
        layers = layers.add(Source.COMMAND, {"train": {"learning_rate": rate}})
    sampling = {"temperature": config.train.temperature, "top_p": 1, "top_k": 0}
    return _uncapped(layers.add(Source.METHOD, {"actor": sampling}), config.train.tasks)


def _is_adapter(actor: ActorSettings) -> bool:
    has_weights = actor.name and not actor.url and not actor.name.startswith(OWN)
    return bool(has_weights) and (find_folder(actor.name, actor.revision)[0] / "adapter_config.json").is_file()


def plan_exam(chosen: Choices) -> dict[str, Plan[ActorConfig]]:
    """By budget. The actor is the one that a flag names, else the trained one, else the one to be trained."""
    config, layers = chosen.read(ActorConfig), chosen.layers
    final, exam = Path(config.out, "final"), config.eval
    if final.is_dir() and not {"name", "url"} & layers.section("actor").given(since=Source.FLAG):
        layers = layers.add(Source.METHOD, {"actor": {"name": str(final), "revision": ""}})
    budgets: dict[str, Table] = {"training": {}}
    if exam.enlarged and (enlarged := exam.enlarged.model_dump(exclude_none=True)):
        budgets["enlarged"] = enlarged
    return {
        name: _uncapped(layers.add(Source.METHOD, {"seed": exam.seed, "actor": budget}), exam.tasks)
        for name, budget in budgets.items()
    }


def _uncapped(layers: Layers, tasks: str) -> Plan[ActorConfig]:
    whole = resolve(ActorConfig, layers, tasks).settings.actor.max_tokens
    return resolve(ActorConfig, layers.add(Source.COMMAND, {"actor": {"turn_tokens": whole}}), tasks)


def plan_side(
    chosen: Choices, tasks: str, name: str, url: str | None = None, lessons: str | None = None, own: object = None
) -> Plan[RunSettings]:
    """One actor of a comparison. A training folder stands for its result."""
    final = expand(name) / "final"
    actor = nest({"name": str(final) if not url and final.is_dir() else name, "url": url, "lessons": lessons})
    return resolve(RunSettings, chosen.layers.add(Source.METHOD, {"actor": actor}, "the command"), tasks, own=own)


def plan_distillation(run: Run, chosen: Choices) -> Plan[DistilConfig]:
    """By default, the actor that played `run` learns."""
    played = record_of(run, next(iter(run.header.actors), None))[1].section("actor")
    engine = RunPlan(run, chosen).engine
    if "name" in chosen.layers.section("actor").given():
        played = played.only(*_CONVERSATION)
    elif (actor := played.read(ActorSettings)).url or actor.name.startswith(OWN):
        raise BadInput(f"{run.folder} was played by {actor.name}, whose weights are not here. Give some as --actor.")
    layers = Layers().add(Source.RUN, {"engine": engine.model_dump(mode="json")}) + chosen.layers
    layers += played.without("vllm", "device", "lessons").under("actor")
    plan = resolve(DistilConfig, layers)
    if plan.settings.actor.url:
        raise BadInput("an actor is trained from its weights, not behind a server. Leave out --actor-url.")
    provenance = Model(plan.settings.actor, "actor").provenance
    if engine.root == STARTER and provenance and provenance.starter:
        return resolve(DistilConfig, layers.add(Source.WORLD, read_toml(_STARTER_RECIPE), str(_STARTER_RECIPE)))
    return plan


def plan_labelling(chosen: Choices, *, offline: bool = False) -> Plan[LabelConfig]:
    """`offline`, a model on the hub is not looked up. The world's defaults stand in for what it was trained for."""
    given = chosen.read(LabelConfig)
    name, layers = to_start(Path(given.out), chosen)
    actor = (merged := layers.read(LabelConfig)).actor
    if not offline or not actor.name or actor.url or locate(actor.name).is_dir():
        return resolve(LabelConfig, layers, given.tasks, name)
    engine = place_engine(merged.engine, given.tasks)
    if engine.root == STARTER and not merged.engine.root:
        raise BadInput("the config does not say where the tasks are. Give --appworld-root.")
    config = layers.add(Source.WORLD, {"actor": WORLDS[engine.kind].actor}).read(LabelConfig)
    return Plan(config.model_copy(update={"engine": engine}), name)


@dataclass(frozen=True)
class RecordedPlan(Generic[Recorded]):
    """For GRPO and evaluations, which take each actor from their labels or their pool."""

    settings: Recorded
    chosen: Choices

    def actor(self, folder: Path, name: str, recorded: ActorEntry) -> Plan[PlaySettings]:
        """As `folder` recorded it, with the changes in `actors.NAME` and `actor`."""
        chosen = self.chosen.layers
        actor = chosen.section("actor")
        # In an evaluation, that setting only chooses among the pool's actors.
        actor = actor.without("name") if isinstance(self.settings, EvalConfig) else actor
        actor = Layers.of(chosen.section("actors").section(name).merged, chosen.name) + actor
        layers = chosen.only("engine", "concurrency", "token_budget") + actor.under("actor")
        return resolve(PlaySettings, layers.add(Source.RUN, recorded.settings, str(folder / HEADER)), name=name)


def plan_grpo(chosen: Choices) -> RecordedPlan[GrpoConfig]:
    return RecordedPlan(chosen.read(GrpoConfig), chosen)


def plan_evaluation(chosen: Choices) -> RecordedPlan[EvalConfig]:
    return RecordedPlan(chosen.read(EvalConfig), chosen)


def plan_of(chosen: Choices, schema: type[Config], run: Run | None = None, kind: str = "") -> Plan[Config]:
    """That of the command which `schema` is for, with its curator's settings. `kind` is that of its inputs' world."""
    if schema is ActorConfig:
        return _with_curators(plan_canopy(chosen))
    if schema is LabelConfig:
        return _with_curators(plan_labelling(chosen))
    if schema is DistilConfig:
        return plan_distillation(run, chosen) if run else resolve(DistilConfig, chosen.layers)
    if schema is not RunSettings:
        plan_alone = Plan(chosen.read(schema), layers=chosen.layers)
        return _with_curators(
            plan_alone, "" if kind else "the world, unless its labels or its pool are of another", kind
        )
    if run:
        of_run = RunPlan(run, chosen)
        plan = resolve(RunSettings, of_run.any_actor(next(iter(run.header.agents), None)).layers)
        curator, prompts = of_run.curator_layers, of_run.curator_prompts
    else:
        plan = plan_play(chosen)
        curator, prompts = chosen.layers.section("curator"), WORLDS[plan.settings.engine.kind].curator
    given = curator.read(CuratorSettings)
    if not given.name and not given.url and plan.settings.engine.root == STARTER and not (run and run.header.agents):
        curator = curator.add(Source.METHOD, {"name": STARTER_CURATOR}, "the starter kit")
    curator = with_curator_defaults(curator, prompts)
    settings = plan.settings.model_copy(update={"curator": curator.read(CuratorSettings)})
    return Plan(settings, layers=plan.layers.without("curator") + curator.under("curator"))


def _with_curators(plan: Plan[Config], source: str = "", kind: str = "") -> Plan[Config]:
    """With the defaults of each curator in it, such as a teacher. `source` is where their prompts are from."""
    layers, kind = plan.layers, kind or getattr(plan.settings, "engine", AppWorldSettings()).kind
    defaults = Layers().add(Source.WORLD, WORLDS[kind].curator, source)
    if isinstance(plan.settings, LabelConfig):
        defaults = defaults.add(Source.COMMAND, {"temperature": TEACHER_TEMPERATURE})

    def filled(value: Any, path: tuple[str, ...]) -> Any:
        nonlocal layers
        if isinstance(value, CuratorSettings):
            own = defaults + Layers.of(value).without(*SYSTEM_KEYS)
            is_here = value.name and all(locate(name).is_dir() for name in (value.name, value.decoder))
            if value.url or is_here:  # An adapter may not be trained yet.
                own = with_curator_defaults(own, {}, getattr(plan.settings, "role", None))
            added = Layers(tuple(layer for layer in own.layers if layer.source != Source.CONFIG))
            layers += reduce(Layers.under, reversed(path), added)
            return value.model_copy(update=dict(own.read(CuratorSettings)))
        if isinstance(value, Config):
            return value.model_copy(update=filled(dict(value), path))
        return {key: filled(inner, (*path, key)) for key, inner in value.items()} if isinstance(value, dict) else value

    return Plan(filled(plan.settings, ()), layers=layers)
