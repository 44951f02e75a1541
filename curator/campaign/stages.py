"""Runs a stage unless it has been run on the same inputs by the same version. Others get a folder of their own."""

import logging
import operator
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from pydantic import Field

from actor_rl.recipe import PolicyGradient
from curator.curators.from_settings import find_curator
from curator.curators.plugins import FileCurator, names_file
from curator.curators.protocol import APPWORLD_PROMPTS
from curator.evaluation.evaluation import SYSTEM_KEYS
from curator.evaluation.pool import HEADER, PoolHeader
from curator.plan.choices import Choices
from curator.plan.resolver import plan_play
from curator.session.actor_setup import ActorSetup
from curator.starter.teacher import ScriptedTeacher, names_scripted
from curator.training.label_files import find_labels
from curator.training.labelling import TEACHER_TEMPERATURE
from curator.worlds import WORLDS
from replay.endpoints.addresses import base_of
from replay.files import digest
from replay.protocols import Facts
from replay.records import Record
from replay.settings.engines import EngineSettings
from replay.settings.loader import Table
from replay.store.jsonl import read_record, write_record
from replay.store.migrate import stage_version
from replay.worlds.footprint import FILE as FOOTPRINT
from replay.worlds.footprint import Ledger

log = logging.getLogger(__name__)

_INCIDENTAL = {"out", "engine", "concurrency", "token_budget", "actors", "min_coverage", "accept_coverage", "node"}
_INCIDENTAL |= {"include_held_out"}  # The tasks themselves are in the hash.
_INCIDENTAL |= PolicyGradient.incidental - {"steps", "keep_steps"}

VERSIONS = {"build": 1, "canopy": 1, "labels": 1, "sft": 1, "dpo": 1, "grpo": 1, "episodes": 1, "pool": 1, "eval": 1}
VERSIONS |= {"distil": 1}
"""Of the code behind each kind of stage. Raise one when that code comes to make something else from the same inputs.

Campaigns then run those stages again, and the later stages whose inputs change by it.
"""


class StageRecord(Record):
    seconds: float = 0.0
    done: bool = False
    quarantined: int = 0
    addresses: list[str] = Field(default=[], exclude_if=operator.not_)
    """The servers that it asked."""


class Stages:
    def __init__(self, out: Path, engine: EngineSettings | None = None) -> None:
        self._out = out
        self._engine = engine
        self.receipts: dict[str, StageRecord] = {}
        self.ran: list[str] = []

    @property
    def reused(self) -> list[str]:
        return [name for name in self.receipts if name not in self.ran]

    def run(self, kind: str, name: str, table: Table, work: Callable[[Table], int], *, retries: bool = True) -> Path:
        """Run the stage `name`, whose `kind` is a key of `VERSIONS`, and return its folder.

        `work` gets `table` with its `out`, and returns how much was quarantined. With `retries`, a stage that
        quarantined something is run again by the next command.
        """
        folder = self._folder(kind, name, table)
        path = folder.with_suffix(".json")
        receipt = read_record(path, StageRecord) if path.exists() and folder.exists() else StageRecord()
        if self._engine and receipt.done:  # What a user's world reads shows only in playing, so it is not in the hash.
            for footprint in folder.rglob(FOOTPRINT):
                Ledger(footprint.parent, self._engine).require_same()
        addresses = sorted(_addresses(table))
        # Another address may serve another model. The stage's own folder then decides what is played again or refused.
        if not (receipt.done and receipt.addresses == addresses) and name not in self.receipts:
            log.info("Stage %s, in %s", name, folder)
            self.ran.append(name)
            began, outcome = time.monotonic(), Table()
            try:
                lost = work(table | {"out": str(folder)})
                outcome = {"done": not (lost and retries), "quarantined": lost, "addresses": addresses}
            finally:
                seconds = round(receipt.seconds + time.monotonic() - began, 1)
                receipt = receipt.model_copy(update={"seconds": seconds, **outcome})
                if folder.exists():
                    write_record(path, receipt)
        self.receipts[name] = receipt
        return folder

    def _folder(self, kind: str, name: str, table: Table) -> Path:
        """Format 1 named a stage by AppWorld's curator prompts in every world. Such a folder is still found."""

        def named(prompts: Table) -> Path:
            slug, inputs = re.sub(r"\W+", "-", name).strip("-").lower(), _inputs(table, prompts)
            return self._out / "stages" / f"{slug}-{digest(inputs | stage_version(VERSIONS[kind]))[:10]}"

        folder = named(prompts := WORLDS[self._engine.kind].curator if self._engine else APPWORLD_PROMPTS)
        if prompts == APPWORLD_PROMPTS or folder.exists():
            return folder
        return older if (older := named(APPWORLD_PROMPTS)).exists() else folder


def _addresses(table: Table, prefix: str = "") -> Iterator[str]:
    """Such as "teacher.url=http://localhost:8001/v1". Weights on a vLLM server are known by their content."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _addresses(value, f"{prefix}{key}.")
        elif key == "url" and value:
            yield f"{prefix}url={base_of(value)}"


def _inputs(table: Table, prompts: Table) -> Table:
    """The settings, with the content of models, prompts, tasks and data in the place of their paths."""
    found = _without_incidental(table)
    if "engine" in table:
        play: Table = {key: table[key] for key in ("actor", "engine") if key in table}
        # GRPO and evaluations have no actor of their own: their labels or their pool hold its identity.
        plays = "name" in table.get("actor", {}) or "tasks" in table or "tasks" in table.get("train", {})
        found["actor"] = ActorSetup(plan_play(Choices.of(play))).facts if plays else None
    if "curator" in table:
        found["curator"] = find_curator(table["curator"], prompts, table.get("role")).facts()
    teacher = table.get("teacher")
    named = teacher if isinstance(teacher, dict) else {"name": teacher or ""}
    if names_file(named.get("name", ""), named.get("url", "")):
        found["teacher"] = _curator_facts(named, prompts)
    elif teacher and isinstance(teacher, dict) and teacher.get("name") != "scripted":
        found["teacher"] = find_curator({"temperature": TEACHER_TEMPERATURE} | teacher, prompts).facts()
    if "student" in table:
        found["student"] = _curator_facts(table["student"], prompts)
    if "systems" in table:
        found["systems"] = {name: _curator_facts(own, prompts) for name, own in table["systems"].items()}
    if "labels" in table:
        found["labels"] = find_labels(table["labels"]).hash
    if "pool" in table:
        found["pool"] = read_record(Path(table["pool"], HEADER), PoolHeader).hash
    return found


def _curator_facts(table: Table, prompts: Table) -> Facts:
    if table.get("hint"):
        return {"hint": table["hint"]}
    if names_file(table.get("name", ""), table.get("url", "")):
        return FileCurator(table["name"]).facts()
    if names_scripted(table.get("name", ""), table.get("url", "")):
        return {"teacher": ScriptedTeacher.name}
    return find_curator({key: table[key] for key in table if key not in SYSTEM_KEYS}, prompts).facts()


def _without_incidental(table: Table) -> Table:
    kept = {key: value for key, value in table.items() if key not in _INCIDENTAL}
    return kept | {key: _without_incidental(kept[key]) for key in ("train", "distil") if key in kept}
