"""The files that `curator label` writes and the trainers read."""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import Field, WrapSerializer

from curator.curators.from_settings import CuratorModel, find_curator
from curator.curators.prompt_text import Role, task_text
from curator.curators.protocol import CuratorSettings, prompts_for
from replay.errors import BadInput
from replay.files import digest, expand, file_digest
from replay.records import Record, Repair, Step, Trajectory
from replay.store.jsonl import read_record, read_records, write_record, write_records
from replay.store.migrate import as_hashed
from replay.store.output_folder import is_free
from replay.store.run import HEADER, Header

EXAMPLES, PREFERENCES, MANIFEST = "sft.jsonl", "dpo.jsonl", "manifest.json"
TEACHER = "Teacher"
"""The system that a folder of labels keeps its proposals under."""


class Example(Record):
    """A repair that was meaningful, and still positive on fresh seeds."""

    trajectory_id: str
    task_id: str
    task: str
    steps: Annotated[list[Step], WrapSerializer(lambda steps, dump: as_hashed(dump(steps)))]
    repair: Repair
    utility: float
    confirmed_utility: float

    @staticmethod
    def of(failure: Trajectory, repair: Repair, utility: float, confirmed: float) -> "Example":
        about: dict[str, Any] = {"trajectory_id": failure.id, "task_id": failure.task_id, "task": task_text(failure)}
        return Example(**about, steps=failure.steps, repair=repair, utility=utility, confirmed_utility=confirmed)

    def against(self, rejected: Repair, utility: float) -> "Preference":
        return Preference(**dict(self), rejected=rejected, rejected_utility=utility)


class Preference(Example):
    """An example, against a repair of the same trajectory that did not help."""

    rejected: Repair
    rejected_utility: float


class Manifest(Record):
    """What a set of labels was made from. Its hash goes into the provenance of whatever is trained on it."""

    teacher: str
    identity: str
    tasks: list[str]
    scenarios: list[str]
    failures: int
    candidates: int
    examples: int
    pairs: int = 0
    quarantined: int
    files: dict[str, str]
    held_out: list[str] = Field(
        default=[], exclude_if=operator.not_, description="those of the tasks that were not training tasks"
    )
    calls_tools: bool = Field(default=False, exclude_if=operator.not_, description="whether its actor does")


E = TypeVar("E", bound=Example)


@dataclass(frozen=True)
class Labels:
    """One or more folders of labels, each of one actor's failures."""

    manifests: dict[Path, Manifest]
    derived: Mapping[Path, Mapping[str, Sequence[Any]]] = field(default_factory=dict)
    """The labels of a repaired run, which has no files of them, or of a folder that is used in part."""
    prompts: Mapping[str, str] = field(default_factory=dict)
    """Those of their world, if their folders name one."""

    def curator(self, settings: CuratorSettings, role: Role | None = None) -> CuratorModel:
        """A curator that is to be trained on these, with the prompts that suit their world."""
        calls_tools = any(manifest.calls_tools for manifest in self.manifests.values())
        return find_curator(settings, dict(self.prompts) or prompts_for(calls_tools), role)

    @property
    def hash(self) -> str:
        first, *others = (
            digest(manifest.model_dump()) if folder in self.derived else file_digest(folder / MANIFEST)
            for folder, manifest in self.manifests.items()
        )
        return digest([first, *others]) if others else first

    @property
    def scenarios(self) -> list[str]:
        return sorted({scenario for manifest in self.manifests.values() for scenario in manifest.scenarios})

    @property
    def teacher(self) -> str:
        return ", ".join(dict.fromkeys(manifest.teacher for manifest in self.manifests.values()))

    def examples(self) -> list[Example]:
        return self._read(EXAMPLES, Example)

    def preferences(self, role: Role = "joint") -> list[Preference]:
        """A decoder learns only from the pairs that share their step."""
        pairs = self._read(PREFERENCES, Preference)
        return [pair for pair in pairs if role == "joint" or pair.repair.step_id == pair.rejected.step_id]

    def without(self, folder: Path, task_ids: Collection[str], scenarios: Collection[str]) -> "Labels":
        """These labels, less what `folder` has of those tasks."""
        manifest = self.manifests[folder]
        alone = Labels({folder: manifest})
        found: dict[str, Sequence[Example]] = {
            EXAMPLES: alone.examples(),
            PREFERENCES: alone.preferences() if manifest.pairs else [],
        }
        kept = {name: [label for label in found[name] if label.task_id not in task_ids] for name in found}
        smaller = {
            "tasks": [task_id for task_id in manifest.tasks if task_id not in task_ids],
            "scenarios": [name for name in manifest.scenarios if name not in scenarios],
        }
        manifests = self.manifests | {folder: manifest.model_copy(update=smaller)}
        return replace(self, manifests=manifests, derived={**self.derived, folder: kept})

    def _read(self, name: str, schema: type[E]) -> list[E]:
        found: list[E] = []
        for folder, manifest in self.manifests.items():
            if folder in self.derived:
                found += self.derived[folder][name]
                continue
            if not (folder / name).is_file() or file_digest(folder / name) != manifest.files.get(name):
                raise BadInput(
                    f"{folder / name} is not the file that {MANIFEST} describes. "
                    "Move it away, and run `curator label` again."
                )
            found += read_records(folder / name, schema)
        return found


def write_labels(
    folder: Path, examples: Sequence[Example], pairs: Sequence[Preference], manifest: Manifest
) -> Manifest:
    """Returns `manifest` with the hash of each file."""
    write_records(folder / EXAMPLES, examples)
    write_records(folder / PREFERENCES, pairs)
    manifest = manifest.model_copy(
        update={"files": {name: file_digest(folder / name) for name in (EXAMPLES, PREFERENCES)}}
    )
    write_record(folder / MANIFEST, manifest)
    return manifest


def find_labels(names: str | Sequence[str], derive: Callable[[Path], Labels] | None = None) -> Labels:
    """`derive` makes the labels of a repaired run."""
    folders = [expand(name) for name in ([names] if isinstance(names, str) else names)]
    if not folders:
        raise BadInput("labels names no folder")
    manifests, derived = {}, {}
    for folder in folders:
        if (folder / MANIFEST).is_file():
            manifests[folder] = read_record(folder / MANIFEST, Manifest)
        elif derive and _is_repaired(folder):
            own = derive(folder)
            manifests[folder], derived[folder] = own.manifests[folder], own.derived[folder]
        else:
            raise BadInput(f"{folder} holds no labels. {_advice(folder)}")
    return Labels(manifests, derived)


def _is_repaired(folder: Path) -> bool:
    rows = folder / "rows.jsonl"
    return rows.is_file() and rows.stat().st_size > 0 and not _began_labelling(folder)


def _began_labelling(folder: Path) -> bool:
    header = read_record(folder / HEADER, Header) if (folder / HEADER).is_file() else Header()
    return TEACHER in header.systems and "seeds" not in header.systems[TEACHER]


def _advice(place: Path) -> str:
    """`curator label` writes only to a new folder, or to one that it began."""
    if place.is_file() and (place.parent / MANIFEST).is_file():
        return f"Give its folder, {place.parent}."
    if is_free(place) or _began_labelling(place):
        return f"Make them with: curator label CONFIG --out {place}"
    if (place / HEADER).is_file():
        return f"A run serves as labels once it is repaired: curator repair {place}"
    return "Make them in a new folder with `curator label CONFIG --out DIR`, and give DIR as labels."
