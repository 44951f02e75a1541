"""A copy of a root whose base databases are as large as the official ones."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from replay.worlds.appworld.root import Root

_UNPADDED = {"admin", "api_docs", "supervisor"}
"""Their tables describe the world itself, and are read whole."""
_VALUES = {"JSON": "'[]'", "DATETIME": "'2022-01-01 00:00:00.000000'", "BOOLEAN": "0", "INTEGER": "-n", "FLOAT": "n"}


def padded_root(root: Root, rows: int, folder: Path) -> Root:
    """The rows are spread evenly over the apps' tables, those that the workload and its verifier read included.

    Their ids, and those that they refer to, are negative: they belong to nobody, and a task's ids stay as they are.
    """
    data = folder / "data"
    shutil.copytree(root.data / "base_dbs", data / "base_dbs")
    for part in ("api_docs", "datasets", "tasks"):
        (data / part).symlink_to(root.data / part)
    files = sorted(file for file in (data / "base_dbs").glob("*.db") if file.stem not in _UNPADDED)
    tables = [(file, table) for file in files for table in _tables(file)]
    for place, (file, table) in enumerate(tables):
        _fill(file, table, len(range(place, rows, len(tables))))
    return Root(folder)


def _tables(file: Path) -> list[str]:
    with closing(sqlite3.connect(file)) as database:
        names = database.execute("SELECT name FROM sqlite_master WHERE type = 'table' ORDER BY name").fetchall()
    return [name for (name,) in names if "_fts" not in name and not name.startswith("sqlite_")]


def _fill(file: Path, table: str, rows: int) -> None:
    with closing(sqlite3.connect(file)) as database, database:
        columns = database.execute("SELECT name, type FROM pragma_table_info(?)", [table]).fetchall()
        values = ", ".join(_VALUES.get(kind, f"'padding of {name} ' || n") for name, kind in columns)
        numbers = "WITH RECURSIVE numbers(n) AS (SELECT ? UNION ALL SELECT n - 1 FROM numbers WHERE n > 1)"
        database.execute(f'INSERT INTO "{table}" {numbers} SELECT {values} FROM numbers', [rows])
