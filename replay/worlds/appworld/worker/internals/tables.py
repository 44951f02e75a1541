"""A task's databases: their base, loaded once for all forks, and the changes that an episode makes."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from appworld.apps import get_all_apps
from appworld.collections.api_docs import ApiDocCollection
from appworld.collections.models import ModelCollection
from pydantic import BaseModel

from .layout import APPS, LACKING, TESTED, databases, imports

START, END = "task_input", "task_output"
_BASE = "data/base_dbs"
_LARGEST = 2**29
"""SQLite lets a deserialized database grow to twice this."""
_LARGEST_PAGE = 2**16


class Base:
    """The base databases in memory. A fork takes them for its task, where AppWorld would copy them from disk."""

    def __init__(self, side: str) -> None:
        self._side = side
        self._engines = {app: engine for app in APPS if TESTED and (engine := _load(app, side))}

    def adopt(self, task_id: str, *, undoably: bool = False) -> bool:
        """Apply the task's own changes, and put the result in AppWorld's cache. It loads what it misses there.
        Returns whether it will miss nothing."""
        folder = databases.get_db_home_path(storage_type="disk", type=START, task_id=task_id)
        files = {app: databases.db_home_to_app_path(folder, app, format="auto") for app in self._engines}
        files = {app: file for app, file in files.items() if file.endswith(".jsonl")}
        for app, file in files.items():
            engine, path = self._engines[app], f"{home(task_id, self._side)}/{app}.db"
            # A record finds its database again by this name.
            engine.url = engine.url.set(database=f"file:{path.removeprefix(':memory:')}")
            database = engine.raw_connection().connection
            if undoably:
                hold_open(engine)
                database = SimpleNamespace(execute=database.execute, executemany=database.executemany, commit=_nothing)
            tracker = databases.DBChangesTracker(engine).start()
            tracker.add_changes(databases.apply_db_changes(database, file))
            databases.CachedDBHandler.set(path, engine, tracker)
        return len(files) == len(APPS)

    def release(self, task_id: str) -> None:
        """Take back what `adopt` did undoably, and all that was written since."""
        for app in self._engines:
            engine, tracker = databases.CachedDBHandler.cache.pop(f"{home(task_id, self._side)}/{app}.db")
            tracker.stop()
            engine.raw_connection().connection.execute("ROLLBACK")
            imports.import_models_module(app).SQLModel.db.engine = None
        databases.ModelHashHandler.reset()

    def warm(self) -> None:
        """Prepare each model's direct reads, and the ORM's read by id, which an update makes."""
        for app in self._engines:
            with self._selected(app) as models:
                for model in models.models():
                    model.by_id(0)
                    model.by_id(0.0)

    def rehearse(self, app: str, setup: str, work: Callable[[], object]) -> None:
        """Run the SQL `setup` and then `work` on an app's database, and put it back as it was."""
        if app in self._engines:
            database = self._engines[app].raw_connection().connection
            saved = database.serialize()
            # A rehearsal that fails on some root's data only leaves its forks slower.
            with self._selected(app), suppress(Exception):
                database.executescript(setup)
                work()
            database.rollback()
            database.deserialize(saved)

    @contextmanager
    def _selected(self, app: str) -> Iterator[Any]:
        models = imports.import_models_module(app).SQLModel
        models.db.set(self._engines[app], None)
        yield models
        models.db.engine = None  # Otherwise it would miss the engine's new name and tracker.


def _load(app: str, side: str) -> Any:
    """Deserialized, a database is one block that a query only reads. As pages, a scan would copy it into the fork."""
    file = Path(_BASE, f"{app}.db")
    engine = databases.get_db_engine(f":memory:{side}/{app}.db")
    with suppress(OSError, sqlite3.Error, *LACKING):
        if file.stat().st_size <= _LARGEST:
            target = engine.raw_connection().connection
            with closing(sqlite3.connect(file)) as source:
                image = source.serialize()
            # A fork that outgrows the block may have to copy it. SQLite reads the true size from the header.
            target.deserialize(image + bytes(_LARGEST_PAGE * (1 + len(image) // 16 // _LARGEST_PAGE)))
            target.execute("SELECT count(*) FROM sqlite_master").fetchall()
            return engine
    return None


def hold_open(engine: Any) -> None:
    """Begin a transaction that no session ends. Undoing it takes as long as its changes, whatever the tables' size."""
    engine.dialect.do_commit = engine.dialect.do_rollback = _nothing
    if not (database := engine.raw_connection().connection).in_transaction:
        database.execute("BEGIN")


def _nothing(*_: object) -> None:
    pass


def warm_models() -> None:
    """Fill the caches that opening any task fills."""
    if TESTED:
        # To say that a class is no model, `abc` asks each of a thousand models, and each remembers the answer.
        type(BaseModel).__subclasscheck__ = type.__subclasscheck__  # type: ignore[assignment, method-assign]
        from .records import read_directly

        read_directly()
    with suppress(*LACKING):
        ApiDocCollection.load(load_apps=tuple(get_all_apps(skip_admin=True)), include_response_schemas=True)
    if not TESTED:
        ModelCollection.load(":memory:warm", _BASE, load_apps=APPS)
        forget_databases()
    for app in APPS:
        with suppress(*LACKING):
            for model in imports.import_models_module(app).SQLModel.models():
                model.properties()


def forget_databases() -> None:
    databases.CachedDBHandler.reset()
    # A connection to a file must not cross a fork.
    for app in () if TESTED else APPS:
        databases.get_direct_cached_sqlite3_connection(f"{_BASE}/{app}.db").close()
    databases.get_direct_cached_sqlite3_connection.cache_clear()


@cache
def home(task_id: str, side: str = END) -> str:
    return str(databases.get_db_home_path(storage_type="memory", type=side, task_id=task_id))


def engine_of(task_id: str, app: str) -> Any:
    return databases.CachedDBHandler.get(f"{home(task_id)}/{app}.db")[0]


def connection(task_id: str, app: str) -> sqlite3.Connection:
    found: sqlite3.Connection = engine_of(task_id, app).raw_connection().connection
    return found


def changes(task_id: str, app: str) -> list[Any]:
    """The SQL that has changed an app's database since the base, as (statement, parameters, many)."""
    _, tracker = databases.CachedDBHandler.get(f"{home(task_id)}/{app}.db")
    found: list[Any] = tracker.changes
    return found


def model_hashes(task_id: str) -> Any:
    """Without these, the verifier sees no model as changed, and tests for collateral damage pass."""
    return databases.ModelHashHandler.data[home(task_id)]
