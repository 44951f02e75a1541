"""A set of software-engineering tasks."""

import asyncio
import logging
import re
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import cached_property
from pathlib import Path

from replay.errors import BadInput, TaskFault
from replay.files import expand
from replay.progress import Progress
from replay.protocols import Facts, Task
from replay.records import Trajectory
from replay.settings.engines import SweSettings
from replay.store.run import ActorEntry
from replay.worlds.processes.engine import usable_cores
from replay.worlds.scratch import scratch_folder
from replay.worlds.selection import select_tasks
from replay.worlds.swe.containers import require_runtime
from replay.worlds.swe.engine import SweEngine
from replay.worlds.swe.harnesses import harness_digest, require_harness
from replay.worlds.swe.identity import changed_since, data_digest, testbed_digest
from replay.worlds.swe.instances import HUB_ID, SUFFIXES, Instance, read_instances
from replay.worlds.swe.predictions import write_predictions
from replay.worlds.swe.sandbox import require_sandbox
from replay.worlds.swe.testbed import SharedResources
from replay.worlds.swe.trees import require_git

log = logging.getLogger(__name__)

_EVERY_NTH_REPOSITORY = 4
_IDENTITY = ("world", "step_timeout", "memory_mb", "output_chars", "disk_mb", "test_timeout")
_TESTBED = "engine.testbed"
_MOST_GROUPS_SHOWN = 24


def source_of(root: str, selection: str) -> str:
    """Where the tasks come from: the file that `selection` names, else `root`, else the data set that it names."""
    path = expand(selection)
    lists_ids = root and path.suffix == ".txt" and str(path.resolve()) != root
    named = (path.is_file() and not lists_ids) or path.suffix in SUFFIXES or (not root and HUB_ID.fullmatch(selection))
    if not (source := selection if named else root):
        raise BadInput("software-engineering tasks come from a file or a data set of the hub. Give it as --tasks FILE.")
    return str(expand(source).resolve()) if expand(source).is_file() else source


class SweTasks:
    def __init__(self, settings: SweSettings) -> None:
        if settings.sandbox == "off":
            raise BadInput('shell commands are never run without a sandbox, so engine.sandbox cannot be "off"')
        self._harness = Path(settings.harness) if settings.harness else None
        self._settings, self._instances = settings, read_instances(settings.root, self._harness)
        self.test_tasks: set[str] = set()
        if settings.runtime == "bubblewrap" or any(instance.checkout for instance in self._instances.values()):
            require_sandbox()
        if settings.runtime != "bubblewrap":
            require_runtime(settings.runtime, memory_limit=settings.memory_mb != SweSettings().memory_mb)
        require_git()

    def task_ids(self) -> set[str]:
        return set(self._instances)

    def task(self, task_id: str) -> Task:
        return self._instance(task_id).as_task()

    def scenario(self, task_id: str) -> str:
        return self._instance(task_id).scenario

    def difficulty(self, task_id: str) -> int:
        return self._instance(task_id).tier

    def _instance(self, task_id: str) -> Instance:
        if task_id not in self._instances:
            raise TaskFault(f"there is no task {task_id} in {self._settings.root}")
        return self._instances[task_id]

    @cached_property
    def _groups(self) -> dict[str, list[str]]:
        """By split and by repository. Where the data names no split, every fourth repository is Dev."""
        groups, own = defaultdict(list), self._instances.values()
        held = sorted({instance.scenario for instance in own})[1::_EVERY_NTH_REPOSITORY]
        for instance in own:
            split = instance.split or ("dev" if instance.scenario in held else "train")
            for name in dict.fromkeys(("all", split, instance.scenario)):
                groups[name].append(instance.instance_id)
        trained = set(map(self.scenario, groups.get("train", ())))
        if shared := trained.intersection(map(self.scenario, groups.get("dev", ()))):
            raise BadInput(
                f"{self._settings.root} puts tasks of {min(shared)} into both train and dev. Split by repository."
            )
        return dict(groups)

    def splits(self) -> dict[str, list[str]]:
        return self._groups

    def select(self, selection: str) -> list[str]:
        """The source's own name; or splits, repositories, task ids and files of ids, separated by commas."""
        source, ids = self._settings.root, list(self._instances)
        if source not in (selection, str(expand(selection).resolve())):
            # An error lists the groups, and a data set may have thousands of repositories.
            named, few = (
                {"all", "train", "dev", *re.split(r"[,\s]+", selection)},
                len(self._groups) <= _MOST_GROUPS_SHOWN,
            )
            groups = {name: own for name, own in self._groups.items() if few or name in named}
            ids = select_tasks(selection, self._instances, groups, source)
        for task_id in ids:
            require_harness(self._instances[task_id])
        return ids

    def facts(self) -> Facts:
        """A task counts by its content, so that its file, its checkout and its image can be moved."""
        facts = {f"engine.{key}": getattr(self._settings, key) for key in _IDENTITY}
        facts["engine.data"] = data_digest(self._instances.values())
        if self._testbed:
            facts[_TESTBED] = self._testbed
        if self._settings.runtime != "bubblewrap":
            facts["engine.runtime"] = self._settings.runtime
        if self._harness:
            facts["engine.harness"] = harness_digest(self._harness, self._instances.values())
        return facts

    @cached_property
    def _testbed(self) -> str | None:
        return testbed_digest(self._instances.values(), self._settings)

    def as_recorded(self, facts: Facts, recorded: ActorEntry, folder: Path) -> Facts:
        """`facts` as `folder` would have them. Format 1 has no digest of the testbed, so the files' times decide."""
        written = [file.stat().st_mtime for file in folder.glob("*.jsonl") if file.stat().st_size]
        if _TESTBED in recorded.facts or _TESTBED not in facts or not written:
            return facts
        before = recorded.settings.get("engine")
        now = self._settings.model_dump(mode="json", include={"root", "images", "registry", "visible"})
        changed = [
            f"engine.{k}" for k, value in now.items() if isinstance(before, dict) and before.get(k, value) != value
        ]
        changed += changed_since(min(written), self._instances.values(), self._settings)
        if changed:
            text = "%s has no record of its tasks' images and commands, and %s has changed since it was played."
            log.warning(text, folder, changed[0])
            return facts
        return {key: value for key, value in facts.items() if key != _TESTBED}

    @asynccontextmanager
    async def open(self) -> AsyncIterator[SweEngine]:
        own = self._instances.values()
        secrets = {Path(self._settings.root), *(instance.checkout / ".git" for instance in own if instance.checkout)}
        secrets |= {self._harness} if self._harness else set()
        with scratch_folder() as scratch:
            shared = SharedResources(self._settings, scratch, asyncio.Semaphore(2 * usable_cores()), [*secrets])
            yield SweEngine(self._instance, shared)

    async def export(
        self, runs: Sequence[Sequence[Trajectory]], folder: Path, name: str, progress: Progress
    ) -> list[str]:
        """One file of predictions per run. Returns the commands that would score them."""
        folder.mkdir(parents=True, exist_ok=True)
        source, example = self._settings.root, next(iter(self._instances.values()))
        return [write_predictions(run, folder, f"{name}-{n}", source, example) for n, run in enumerate(runs, start=1)]
