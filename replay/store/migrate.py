"""What folders of earlier releases hold differently, and how each difference is read today.

Files are never rewritten to migrate them, so their hashes hold. tests/stored has a sample of each kind of folder.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel

from replay.endpoints.addresses import base_of
from replay.protocols import Facts
from replay.records import FAILURE, Branch, Step
from replay.store.storable import storable

R = TypeVar("R", bound=BaseModel)
_HINT_PLACE = "actor.hint_place"


def upgraded(record: R) -> R:
    """A step of code that has no `failed` failed if its output says so."""
    steps = getattr(record, "steps", None)
    if not isinstance(steps, list) or not any(map(_failed_unmarked, steps)):
        return record
    marked = [step.model_copy(update={"failed": True}) if _failed_unmarked(step) else step for step in steps]
    return record.model_copy(update={"steps": marked})


def _failed_unmarked(step: object) -> bool:
    if not isinstance(step, Step) or step.calls is not None or "failed" in step.model_fields_set:
        return False
    return step.output.startswith(FAILURE)


def as_hashed(steps: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Dumped steps as the hashes of pools and labels cover them: without a `failed` that `upgraded` would fill in."""
    for step in steps:
        if "calls" not in step and step.get("failed") == step.get("output", "").startswith(FAILURE):
            del step["failed"]
    return steps


def comparable(facts: Mapping[str, object]) -> dict[str, Any]:
    """Without what identities once held and no longer do: the hint's place, and the keys in `extra_body`."""
    kept: dict[str, Any] = storable({key: value for key, value in facts.items() if key != _HINT_PLACE})
    return kept


def hint_place_of(branch: Branch, actor: Facts) -> object:
    """A branch that does not record where its hint stood had the place that is in its actor's facts."""
    return branch.hint_place or actor.get(_HINT_PLACE, "user")


def with_curator_url(system: Facts, settings: Mapping[str, object]) -> Facts:
    """Runs once kept only the last curator's address, in their `settings`. It stands for each system of that model."""
    last = settings.get("curator")
    if isinstance(last, dict) and last.get("url") and last.get("name") == system.get("curator.model"):
        return system | {"curator.url": system.get("curator.url") or base_of(str(last["url"]))}
    return system


def tokens_of(metrics: Mapping[str, Any]) -> int:
    """A training step's line that has no `tokens` counted only those that were trained on."""
    return int(metrics["tokens" if "tokens" in metrics else "action_tokens"])


def stage_version(version: int) -> Facts:
    """What the version of its code adds to the hash of a campaign's stage. Stages of version 1 were named without."""
    return {"code_version": version} if version > 1 else {}
