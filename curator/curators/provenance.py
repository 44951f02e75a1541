"""Where a set of weights came from, kept beside them as mix_provenance.json."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal

from pydantic import JsonValue

from actor_rl.models.files import Weights, named_base
from replay.files import locate, tree_digest
from replay.records import Record
from replay.store.jsonl import read_record, write_record

FILE = "mix_provenance.json"


class Provenance(Record):
    role: Literal["base", "actor", "joint", "selector", "decoder"]
    method: Literal["sft", "dpo", "grpo", "canopy"] | None = None
    weights_sha256: str
    base: str | None = None
    base_revision: str | None = None
    base_weights_sha256: str | None = None
    parent: str | None = None
    """The adapter that this one started from."""
    parent_weights_sha256: str | None = None
    system: str | None = None
    parent_system: str | None = None
    prompt_sha256: str | None = None
    training_manifest_sha256: str | None = None
    training_scenarios: list[str] = []
    teacher: str | None = None
    examples: int | None = None
    """The repairs, pairs or failures that it was trained on."""
    commonest_hint: str | None = None
    """In its training data, for the control that uses no model."""
    training_arguments: dict[str, JsonValue]
    starter: bool = False
    """Whether the model knows the starter tasks and nothing else."""
    settings: dict[str, JsonValue] = {}
    """The settings that it was trained for, such as its prompt. They are the defaults wherever it is loaded."""

    def save(self, folder: Path) -> None:
        write_record(folder / FILE, self)


def read_provenance(name: str | Path) -> Provenance | None:
    """None for what is no folder, and for a folder that was made elsewhere."""
    path = locate(name) / FILE
    if not path.is_file() or b'"format"' not in path.read_bytes():
        return None  # CuratorRL's adapters have a file of this name too, without a format.
    return read_record(path, Provenance)


def weights_digest(folder: Path) -> str:
    return tree_digest(folder, folder.glob("*.safetensors"))


def descent(folder: Path, start: Weights, scenarios: Collection[str]) -> dict[str, Any]:
    """The fields of `Provenance` for the weights in `folder`, which were trained from `start` on `scenarios`."""
    base, origin = start.base or start, read_provenance(start.folder)
    return {
        "weights_sha256": weights_digest(folder),
        "base": base.name,
        "base_revision": base.revision,
        "base_weights_sha256": None if base.revision else weights_digest(base.folder),
        "parent": start.name if start.base else None,
        "parent_weights_sha256": weights_digest(start.folder) if start.base else None,
        "training_scenarios": sorted({*scenarios, *(origin.training_scenarios if origin else ())}),
        "starter": bool(origin and origin.starter),
    }


def is_on_other_base(adapter: Weights, provenance: Provenance | None) -> bool:
    """By its provenance. An adapter from elsewhere has only its config, whose base may not be on this machine."""
    base = adapter.base
    if base is None:
        return False
    if provenance and provenance.base_revision:
        return provenance.base_revision != base.commit
    if provenance and provenance.base_weights_sha256:
        return provenance.base_weights_sha256 != weights_digest(base.fetch())
    named = named_base(adapter.folder)[0]
    if any((folder := locate(named)).glob("*.safetensors")):
        return folder.resolve() != base.folder.resolve() and weights_digest(folder) != weights_digest(base.fetch())
    both_on_hub = bool(base.revision) and named.count("/") == 1
    return both_on_hub and Path(named).name.lower() != Path(base.name).name.lower()


def marked(name: str, mismatches: Collection[str]) -> str:
    """The name of a model that is used otherwise than it was trained."""
    return f"{name} (with {' and '.join(mismatches)})" if mismatches else name
