"""BFCL's tasks and tool schemas, read from the package's data files."""

import json
import runpy
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import JsonValue

from replay.errors import TaskFault
from replay.progress import Progress
from replay.protocols import Facts, Task
from replay.records import Tool, Trajectory
from replay.settings.engines import EngineSettings
from replay.worlds.bfcl.export import write_results
from replay.worlds.bfcl.task_ids import CATEGORIES, category_of, scenario_of, split_of
from replay.worlds.environments import cached_environment
from replay.worlds.selection import select_tasks
from replay.worlds.tools.engine import ToolEngine, tool_workers

VERSION = "2026.3.23"
_JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}


def bfcl_python() -> Path:
    """Of its many dependencies, the multi-turn environments and their checker need only mpmath."""

    def steps(python: Path) -> Iterator[list[str | Path]]:
        yield [python, "-I", "-m", "pip", "install", "--quiet", "--no-deps", f"bfcl-eval=={VERSION}", "mpmath==1.3.0"]

    return cached_environment("BFCL", VERSION, steps)


class BfclTasks:
    test_tasks: frozenset[str] = frozenset()

    def __init__(self, settings: EngineSettings) -> None:
        self._settings, self._python = settings, bfcl_python()
        self._package = next(self._python.parents[1].glob("lib/*/site-packages/bfcl_eval"))
        self._entries = _entries(self._package)

    def task_ids(self) -> set[str]:
        return set(self._entries)

    def splits(self) -> dict[str, list[str]]:
        splits = defaultdict[str, list[str]](list)
        for task_id in self._entries:
            category = category_of(task_id)
            for name in ("all", split_of(task_id), category, category.removeprefix("multi_turn_")):
                splits[name].append(task_id)
        return dict(splits)

    def select(self, selection: str) -> list[str]:
        return select_tasks(selection, self._entries, self.splits(), "BFCL")

    def task(self, task_id: str) -> Task:
        if task_id not in self._entries:
            raise TaskFault(f"BFCL has no multi-turn task {task_id}")
        entry = self._entries[task_id]
        tools = {name: tool for api in entry["involved_classes"] for name, tool in _tools(self._package, api).items()}
        held = entry.get("missed_function", {})
        later = {int(turn): [tools.pop(name) for name in names if name in tools] for turn, names in held.items()}
        instruction = "\n".join(message["content"] for message in entry["question"][0])
        return Task(task_id, instruction, scenario=scenario_of(task_id), tools=[*tools.values()], later_tools=later)

    def scenario(self, task_id: str) -> str:
        return scenario_of(task_id)

    def difficulty(self, task_id: str) -> int:
        return 0

    def for_worker(self, task_id: str) -> JsonValue:
        return self._entries[task_id]

    def facts(self) -> Facts:
        return self._settings.facts("engine") | {"engine.version": f"bfcl-eval {VERSION}"}

    @asynccontextmanager
    async def open(self) -> AsyncIterator[ToolEngine]:
        python, session = [str(self._python), "-s"], "replay.worlds.bfcl.session"
        with tool_workers(python, session, None, fork=self._settings.fork) as workers:
            yield ToolEngine(self, workers, self._settings)

    async def export(
        self, runs: Sequence[Sequence[Trajectory]], folder: Path, name: str, progress: Progress
    ) -> list[str]:
        return [write_results(run, self, folder / f"{name}-{number}") for number, run in enumerate(runs, start=1)]


@cache
def _entries(package: Path) -> dict[str, dict[str, Any]]:
    entries = {}
    for name in (f"BFCL_v4_multi_turn_{category}.json" for category in CATEGORIES):
        answers = _lines(package / "data" / "possible_answer" / name)
        for entry, answer in zip(_lines(package / "data" / name), answers, strict=True):
            entries[entry["id"]] = entry | {"ground_truth": answer["ground_truth"]}
    return entries


@cache
def _tools(package: Path, api: str) -> dict[str, Tool]:
    files = runpy.run_path(str(package / "constants" / "executable_backend_config.py"))
    documents = _lines(package / "data" / "multi_turn_func_doc" / files["MULTI_TURN_FUNC_DOC_FILE_MAPPING"][api])
    functions = ({key: _as_json_schema(own[key]) for key in ("name", "description", "parameters")} for own in documents)
    return {function["name"]: {"type": "function", "function": function} for function in functions}


def _as_json_schema(value: Any) -> Any:
    """BFCL's documents use Python's names for types."""
    if not isinstance(value, dict):
        return value
    return {
        key: _JSON_TYPES.get(inner, inner) if key == "type" and isinstance(inner, str) else _as_json_schema(inner)
        for key, inner in value.items()
    }


def _lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
