"""AppWorld's verifier, run on databases that stay in memory."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from appworld import evaluator
from appworld.collections.models import ModelCollection
from appworld.task import Task

from . import tables
from .layout import LACKING, TESTED, databases


def warm_tests() -> None:
    with suppress(*LACKING):
        evaluator.TestTracker().case(1, "==", 1)  # The first assertion imports pytest.
        # Each look at the start or the end state parses every database's URL again, which is half a verdict's time.
        databases.Database._get_engine_to_details = staticmethod(cache(databases.Database._get_engine_to_details))
    if TESTED:
        evaluator.build_fail_trace = lambda _: ""  # Only the report reads it.


def load_for_judging(task_id: str) -> None:
    """Load the start state twice. The verifier finds both in its cache, and takes the second for the end state."""
    task = Task.load(task_id=task_id)
    ModelCollection.load(tables.home(task_id), task.model_collection.from_db_home_path, load_apps=task.allowed_apps)


def forget_task() -> None:
    databases.Database._get_engine_to_details.cache_clear()
    sys.modules.pop("evaluation", None)  # AppWorld would run the next task's verifier among this one's names.


@contextmanager
def saved_hashes(folder: Path, task_id: str, hashes: Any) -> Iterator[str]:
    """Yields an experiment name under which the verifier finds `hashes`."""
    dbs = folder / "tasks" / task_id / "dbs"
    dbs.mkdir(parents=True, exist_ok=True)
    (dbs / "model_hashes.json").write_text(json.dumps(hashes))
    try:
        yield folder.name
    finally:
        (dbs / "model_hashes.json").unlink()
        for empty in (dbs, dbs.parent, dbs.parent.parent, folder):
            empty.rmdir()
