"""A folder in AppWorld's format. It is only ever read."""

import json
import shutil
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from replay.errors import BadInput, TaskFault
from replay.files import expand, tree_digest
from replay.protocols import Task
from replay.worlds.appworld.interpreter import TEMPORARY
from replay.worlds.selection import listed_ids, select_tasks

TEST_SPLITS = ("test_normal", "test_challenge")


class Root:
    def __init__(self, path: Path) -> None:
        self.path = expand(path).resolve()
        self.data = (self.path / "data").resolve()
        if not self.path.is_dir():
            raise BadInput(f"the AppWorld root {path} is not a folder")
        for part in ("tasks", "base_dbs", "api_docs"):
            if not (self.data / part).is_dir():
                advice = "Give its parent." if (self.path / part).is_dir() else "See `curator download`."
                raise BadInput(f"{path} is not an AppWorld root: it has no data/{part} folder. {advice}")

    def splits(self) -> list[str]:
        return sorted(file.stem for file in (self.data / "datasets").glob("*.txt"))

    def task_ids(self) -> set[str]:
        return {folder.name for folder in (self.data / "tasks").iterdir() if folder.is_dir()}

    def members(self, split: str) -> list[str]:
        file = self.data / "datasets" / f"{split}.txt"
        return [task_id for _, task_id in listed_ids(file)] if file.is_file() else []

    @cached_property
    def test_tasks(self) -> set[str]:
        return {task_id for split in TEST_SPLITS for task_id in self.members(split)}

    @cached_property
    def version(self) -> str:
        """Of the data, or nothing if no task tells."""
        for task_id in sorted(self.task_ids()):
            with suppress(OSError, ValueError, KeyError, TypeError):
                return str(json.loads((self.data / "tasks" / task_id / "specs.json").read_bytes())["db_version"])
        return ""

    def select(self, selection: str) -> list[str]:
        splits = {name: self.data / "datasets" / f"{name}.txt" for name in self.splits()}
        return select_tasks(selection, self.task_ids(), splits, str(self.path))

    def task(self, task_id: str) -> Task:
        try:
            specs = json.loads((self.data / "tasks" / task_id / "specs.json").read_bytes())
            if not isinstance(specs["instruction"], str):
                raise TypeError("the instruction is not text")
            supervisor = specs.get("supervisor") or specs["main_user"]
            return Task(task_id, specs["instruction"], {"supervisor": supervisor}, answers=self._answers(task_id))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise TaskFault(f"task {task_id} is broken: its specs.json cannot be read ({error!r})") from error

    def _answers(self, task_id: str) -> list[str]:
        try:
            answer = json.loads((self.data / "tasks" / task_id / "ground_truth" / "answer.json").read_bytes())
        except (OSError, ValueError):
            return []  # The task is broken, which judging it reports.
        return [str(part) for part in (answer if isinstance(answer, list) else [answer]) if part is not None]

    @cached_property
    def hash(self) -> str:
        """Of all that the engine reads but the splits, so that a moved or copied root is the same root."""
        tasks = [self.data / "tasks" / task_id for task_id in self.task_ids()]
        folders = [self.data / "base_dbs", self.data / "api_docs" / "standard", *tasks]
        files = (file for folder in folders for file in folder.rglob("[!.]*") if file.suffix != ".pyc")
        return tree_digest(self.data, (file for file in files if file.is_file()))

    def lay_out(self, home: Path) -> None:
        """Make `home` a root that has no tasks yet."""
        (home / "data" / "tasks").mkdir(parents=True)
        (home / TEMPORARY).mkdir()
        for shared in ("base_dbs", "api_docs"):
            (home / "data" / shared).symlink_to(self.data / shared)

    def lend(self, task_id: str, home: Path) -> None:
        """Copy a task there, without its ground truth."""
        source, target = self.data / "tasks" / task_id, home / "data" / "tasks" / task_id
        if (target / "specs.json").exists():
            return
        if not (source / "dbs").is_dir() or not (source / "specs.json").is_file():
            raise TaskFault(f"task {task_id} is broken: {source} lacks dbs or specs.json")
        (target / "dbs").mkdir(parents=True, exist_ok=True)
        for file in [*(source / "dbs").iterdir(), source / "specs.json"]:
            if file.is_file():
                shutil.copyfile(file, target / file.relative_to(source))
