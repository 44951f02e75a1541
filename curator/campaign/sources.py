"""A campaign's plan, for `config show`: its own settings, and the plan of each stage under that stage's key."""

from typing import Any

from curator.campaign.inputs import stage_choices
from curator.campaign.recipe import OWN, CampaignConfig
from curator.curators.protocol import PROMPT_KEYS
from curator.plan.choices import Choices
from curator.plan.configs import plan_of
from curator.training.recipes import ActorConfig

_FILLED_IN = ("out", "labels", "pool", "tasks", "role", "systems", "controls.system", "train.tasks", "include_held_out")
_OF_THE_PARENT = [f"curator.{key}" for key in ("name", "decoder", *PROMPT_KEYS.values())]


def campaign_sources(chosen: Choices) -> list[tuple[str, Any, str]]:
    """Each dotted key, with its value and where that is from."""
    config, stages = chosen.read(CampaignConfig), stage_choices(chosen)
    written = {key: (value, source) for key, value, source in plan_of(chosen, CampaignConfig).sources}
    kind = stages["canopy"][1].read(ActorConfig).engine.kind
    tables = [name for name in stages if not _within(name, "actors")]
    found = {key: own for key, own in written.items() if not _within(key, "engine", *tables)}
    for name, (schema, stage) in stages.items():
        if _within(name, OWN) and OWN not in config.adapters:
            continue
        for key, value, source in plan_of(stage, schema, kind=kind).sources:
            if place := _place(name, key):
                # A stage has one table, and so cannot tell the campaign's file from `--set`.
                origins = (
                    written.get(own, ("", "default"))[1] for own in (place, f"canopy.{key}") if source == stage.name
                )
                found[place] = value, next((own for own in origins if own != "default"), source)
    return [(key, *own) for key, own in found.items()]


def _place(stage: str, key: str) -> str | None:
    """What the campaign fills in is left out, and what the stages share is shown once."""
    if _within(key, "engine"):
        return key if stage == "canopy" else None
    if _within(key, "actor"):
        return f"{stage}.{key}" if _within(stage, "canopy", "actors") else None
    if _within(key, *_OF_THE_PARENT) and not stage.endswith("sft"):
        return None
    return None if _within(stage, "actors") or _within(key, "concurrency", *_FILLED_IN) else f"{stage}.{key}"


def _within(key: str, *tables: str) -> bool:
    return any(f"{key}.".startswith(f"{table}.") for table in tables)
