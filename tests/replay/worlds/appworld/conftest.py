import copy
import json
import os
import shutil
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from benchmarks.rig import stock_appworld
from replay.settings.engines import AppWorldSettings
from replay.worlds.appworld.engine import AppWorldEngine, open_engine
from replay.worlds.appworld.interpreter import find_interpreter

TASKS = ("alarms-01_1", "alarms-01_2", "alarms-01_3", "alarms-04_1", "alarms-04_2", "notes-01_1")
PICKY = """
    if models.end.supervisor.Task.first().answer == '"poison"':
        raise ValueError("the expected value is 4711")
    effect ="""


@dataclass
class Strict:
    engine: AppWorldEngine
    sandboxed: bool
    files: dict

    @property
    def hasty(self):
        """The same workers, for a step that is meant to run out of time. An ordinary one could, on a busy machine."""
        engine = copy.copy(self.engine)
        engine.settings = engine.settings.model_copy(update={"step_timeout": 2, "grace": 2})
        return engine

    def workers(self, role):
        """The warm parent comes first."""
        home = self.engine._home.with_name(role)
        found = []
        for process in psutil.Process().children(recursive=True):
            try:
                if process.name() != "bwrap" and role in process.cmdline() and Path(process.cwd()) == home:
                    found.append((process.create_time(), process.pid, process))
            except psutil.Error:
                continue
        return [process for *_, process in sorted(found)]

    def snapshot(self):
        return {path: path.is_file() and path.read_bytes() for path in self.engine.root.path.rglob("*")}


@pytest.fixture(scope="package")
def stock(interpreter, root, tmp_path_factory):
    with stock_appworld(interpreter, root, tmp_path_factory.mktemp("stock"), "--isolate") as play:
        yield play


def store_whole(root, task_id, app):
    """AppWorld lets a task hold a whole database in place of its changes to the base."""
    changes = root.data / "tasks" / task_id / "dbs" / f"{app}.jsonl"
    whole = shutil.copy(root.data / "base_dbs" / f"{app}.db", changes.with_suffix(".db"))
    with closing(sqlite3.connect(whole)) as database, database:
        for statement, parameters, many in map(json.loads, changes.read_text().splitlines()):
            (database.executemany if many else database.execute)(statement, parameters)
    changes.write_text("")


@pytest.fixture(scope="package", params=["bubblewrap", "Landlock"])
async def strict(request, interpreter, copy_root, needs, tmp_path_factory):
    """An engine with tight limits and a key around, whose root and scratch folder have awkward names."""
    if request.param == "bubblewrap":
        needs("bwrap")
    base = tmp_path_factory.mktemp("strict")
    root = copy_root(base / "ma mémoire: in memory", TASKS)
    # AppWorld looks for a .env in the folders above its own, so it is reached through a link that lies below one.
    for folder in (base, root.path):
        (folder / ".env").write_text("FROM_DOTENV=sk-dotenv")
    (base / "venv").symlink_to(interpreter.executable.parents[1])
    interpreter = find_interpreter(str(base / "venv/bin/python"))
    (root.path / "experiments" / "outputs" / "default" / "tasks" / TASKS[0]).mkdir(parents=True)
    (root.data / "tasks" / "alarms-01_2" / "ground_truth" / "evaluation.py").write_text("def evaluate(**_): 1 / 0")
    picky = root.data / "tasks" / "notes-01_1" / "ground_truth" / "evaluation.py"
    picky.write_text(picky.read_text().replace("    effect =", PICKY, 1))
    (root.data / "tasks" / "alarms-01_3" / "dbs" / "phone.jsonl").write_text("not json")
    store_whole(root, "alarms-04_2", "phone")
    (base / "tmp memory é").mkdir()

    limits = AppWorldSettings(memory_mb=200, output_chars=2000, sandbox="off" if request.param == "off" else "require")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tempfile.tempdir", os.fspath(base / "tmp memory é"))
        patch.setenv("OPENAI_API_KEY", "sk-secret")
        if request.param == "Landlock":
            patch.setenv("PATH", os.fspath(base))
        async with open_engine(root, interpreter, limits) as engine:
            assert engine.sandbox.kind == request.param
            await (await engine.open(TASKS[0])).close()
            patch.undo()
            strict = Strict(engine, request.param != "off", {})
            strict.files = strict.snapshot()
            yield strict
    assert list((base / "tmp memory é").iterdir()) == []
