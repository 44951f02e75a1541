"""Where in its file each record lies. The index is itself on disk, so that a run's memory does not grow with it."""

import json
import sqlite3
from collections.abc import Hashable
from typing import Any

from replay.errors import Fatal

Span = tuple[int, int]
_CACHE_KIB = 512


class Spans:
    """A key is text, or a tuple of texts, integers and None. Keys stay in the order in which they first came."""

    def __init__(self) -> None:
        # With no name, SQLite makes a temporary file once its cache is full, and nothing is left of it after a kill.
        self._index = sqlite3.connect("", check_same_thread=False)
        self.whole = True
        """False after an error, on which SQLite may drop all that it holds."""
        self._count = 0
        self._run(f"PRAGMA cache_size = -{_CACHE_KIB}")
        self._run("CREATE TABLE spans (key TEXT UNIQUE, start INTEGER, end INTEGER)")

    def __len__(self) -> int:
        return self._count

    def get(self, key: Hashable) -> Span | None:
        return next(iter(self._run("SELECT start, end FROM spans WHERE key = ?", json.dumps(key))), None)

    def put(self, key: Hashable, span: Span) -> None:
        self._count += self.get(key) is None
        replacing = "ON CONFLICT (key) DO UPDATE SET start = excluded.start, end = excluded.end"
        self._run(f"INSERT INTO spans VALUES (?, ?, ?) {replacing}", json.dumps(key), *span)

    def values(self) -> list[Span]:
        return self._run("SELECT start, end FROM spans ORDER BY rowid")

    def close(self) -> None:
        self._index.close()

    def _run(self, statement: str, *values: str | int) -> list[Any]:
        try:
            return self._index.execute(statement, values).fetchall()
        except sqlite3.OperationalError as error:
            self.whole = False
            raise Fatal(
                f"cannot keep a run's index in the temporary folder: {error}. Finished work is kept: "
                "make room there, or set TMPDIR, and run the same command again."
            ) from error
