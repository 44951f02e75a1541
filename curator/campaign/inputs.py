"""What a campaign settles before its first stage: the tables of all its stages, and its splits."""

import math

from curator.campaign.recipe import OWN, CampaignConfig
from curator.evaluation.evaluation import EvalConfig
from curator.plan.choices import Choices
from curator.plan.resolver import STARTER_ACTOR, RunSettings
from curator.training.labelling import LabelConfig
from curator.training.recipes import ActorConfig, DistilConfig, DpoConfig, GrpoConfig, SftConfig
from replay.errors import BadInput
from replay.protocols import TaskSet
from replay.settings.loader import Config, Table, merge
from replay.worlds.splits import training_tasks, uses_of_tasks

_EVERY_NTH_SCENARIO = 4


def shared_table(chosen: Choices) -> Table:
    """One engine serves every stage: CANOPY's, with the campaign's own settings on top."""
    table = chosen.table
    engine = merge(table["canopy"].get("engine", {}), table.get("engine", {}))
    return {"engine": engine} | {key: table[key] for key in table.keys() & {"concurrency"}}


def seed_table(seed: int | None) -> Table:
    return {} if seed is None else {"seed": seed}


def stage_tables(chosen: Choices) -> dict[str, Table]:
    """By its key in the campaign, the settings of each stage, less its inputs. Stages run on these."""
    config, shared = chosen.read(CampaignConfig), shared_table(chosen)
    seed = seed_table(config.seed)
    learns = seed | ({"include_held_out": True} if config.tasks.include_held_out else {})
    canopy = {key: value for key, value in config.canopy.items() if key not in ("plan", "eval")}
    label = {key: value for key, value in config.label.items() if key not in ("tasks", "episodes")}
    recipe = config.recommended
    return {
        "canopy": canopy | learns | shared,
        "label": label | learns | shared,
        "sft": config.sft | learns,
        "dpo": config.dpo | learns,
        f"{OWN}.label": merge(label, learns, recipe.label) | shared,
        f"{OWN}.sft": merge(config.sft, learns, recipe.sft),
        f"{OWN}.dpo": merge(config.dpo, learns, recipe.dpo),
        **{f"grpo.{arm}": table | learns | shared for arm, table in config.grpo.items()},
        "eval": config.eval | shared,
        **({"actor_arms.distil": config.actor_arms.distil | seed} if config.actor_arms else {}),
    }


def stage_choices(chosen: Choices) -> dict[str, tuple[type[Config], Choices]]:
    """Each stage, and each actor, as it can be read before any has run. Blanks stand for what stages will make."""
    config, shared = chosen.read(CampaignConfig), shared_table(chosen)
    actor = {"actor": config.canopy.get("actor", {})}
    trained: Table = {"labels": [], "curator": {"name": "", "decoder": ""}}
    blanks: dict[str, tuple[type[Config], Table]] = {
        "canopy": (ActorConfig, {"train": {"tasks": config.tasks.train}}),
        "label": (LabelConfig, actor | {"tasks": config.tasks.train}),
        "sft": (SftConfig, {"labels": [], "curator": {}}),
        "dpo": (DpoConfig, trained),
        "grpo": (GrpoConfig, trained),
        "eval": (EvalConfig, {"pool": "", "systems": {"": {}}, "controls": {"system": ""}}),
        "distil": (DistilConfig, shared),
    }
    found: dict[str, tuple[type[Config], Table]] = {}
    for name, table in stage_tables(chosen).items():
        schema, blank = next(blanks[part] for part in name.split(".") if part in blanks)
        found[name] = schema, merge(actor if schema is DistilConfig else {}, table, blank, {"out": config.out})
    for name, own in chosen.table["actors"].items():
        found[f"actors.{name}"] = RunSettings, merge(shared, actor, {"actor": own.get("actor", {})})
    return {name: (schema, Choices.of(own, f"{chosen.name}, under {name}")) for name, (schema, own) in found.items()}


def check_tables(chosen: Choices) -> None:
    """A mistake in the last stage's settings is reported before the first is run."""
    config, source = chosen.read(CampaignConfig), chosen.name
    for schema, stage in stage_choices(chosen).values():
        stage.read(schema)
    if config.build is not None and config.canopy.get("actor", {}).get("name", STARTER_ACTOR) != STARTER_ACTOR:
        raise BadInput(f"{source} builds its own actor, so it takes no other. Leave out its build table.")
    trains = config.actor_arms or any(own.step for own in config.actors.values())
    if config.canopy.get("actor", {}).get("url") and trains:
        raise BadInput(
            "an actor is trained from its weights, not behind a server's chat route. Set canopy.actor.vllm, "
            "or actors.NAME.actor.url, instead."
        )
    if config.build is None and not config.sft.get("curator", {}).get("name"):
        raise BadInput(f"in {source}: give the curators' base as sft.curator.name, or a build table")


def split_tasks(root: TaskSet, config: CampaignConfig) -> dict[str, list[str]]:
    """The ids of the tasks, by split."""
    chosen = config.tasks
    scenario_of = root.scenario
    train = training_tasks(root, chosen.train, include_held_out=chosen.include_held_out)
    dev = root.select(chosen.dev)
    held = sorted(set(map(scenario_of, train)))[_EVERY_NTH_SCENARIO - 1 :: _EVERY_NTH_SCENARIO]
    validation = root.select(chosen.validation) if chosen.validation else [t for t in train if scenario_of(t) in held]
    if shared := set(map(scenario_of, dev)) & set(map(scenario_of, train + validation)):
        raise BadInput(f"tasks.dev shares scenarios with training or validation, such as {min(shared)}")
    uses = {} if chosen.include_held_out else uses_of_tasks(root)
    if held_out := [task_id for task_id in validation if uses.get(task_id) == "held out"]:
        raise BadInput(
            f"tasks.validation has held-out tasks, such as {held_out[0]}, and nothing is chosen on those. "
            "Give training tasks, or a split named validation."
        )
    train = [task_id for task_id in train if scenario_of(task_id) not in set(map(scenario_of, validation))]
    if not train or not validation:
        raise BadInput("tasks.train has too few scenarios to keep some for validation")
    also = {name: root.select(name) for name in config.actor_arms.also} if config.actor_arms else {}
    return also | {"train": train, "validation": validation, "dev": dev}


def spread(task_ids: list[str], share: float) -> list[str]:
    """That share of them, taken evenly from all, so that each scenario has its part."""
    count = math.ceil(share * len(task_ids))
    return [task_ids[number * len(task_ids) // count] for number in range(count)]
