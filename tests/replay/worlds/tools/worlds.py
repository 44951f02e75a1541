"""Worlds for the tests. `Counter` is sound, and each of the others has one oddity."""

import asyncio
import os
import random
import sqlite3
import subprocess
import sys
import tempfile
import time
import uuid
from enum import Enum
from pathlib import Path

import curator


class Unit(Enum):
    ONE = "one"
    TEN = "ten"


class Counter:
    @staticmethod
    def tasks():
        return [
            {"id": "to_2", "instruction": "Count to 2.", "system": "Be exact.", "goal": 2, "split": "dev"},
            {"id": "to_3", "instruction": ["Count to 1.", "Now to 3."], "goal": 3, "scenario": "twice"},
        ]

    def __init__(self, task):
        self.goal, self.count = task["goal"], 0

    @curator.tool
    def add(self, amount: int, unit: Unit = Unit.ONE) -> dict:
        """Add to the count."""
        print("A tool may print.")
        self.count += amount * (10 if unit is Unit.TEN else 1)
        return {"count": self.count}

    def check(self, reply):
        return self.count == self.goal


class Unruly(Counter):
    @curator.tool
    def do(self, what: str) -> str:
        """Misbehave."""
        return str(
            {
                "raise": lambda: 1 / 0,
                "exit": sys.exit,
                "die": lambda: os._exit(1),
                "sleep": lambda: time.sleep(60),
                "hang": lambda: pow(7, 10**10),
                "grow": lambda: bytearray(2**31),
                "run": lambda: subprocess.run(["false"]).returncode,
                "spoil": lambda: delattr(self, "count"),
            }[what]()
        )


class InSqlite(Counter):
    def __init__(self, task):
        self.goal, self.database = task["goal"], sqlite3.connect(":memory:")
        self.database.execute("CREATE TABLE added (amount)")

    @curator.tool
    async def add(self, amount: int) -> dict:
        """Add to the count."""
        self.database.execute("INSERT INTO added VALUES (?)", [amount])
        return {"count": self.count}

    @property
    def count(self):
        return self.database.execute("SELECT coalesce(sum(amount), 0) FROM added").fetchone()[0]


class InFolder(Counter):
    def __init__(self, task):
        self.goal, self.file = task["goal"], os.path.join(tempfile.mkdtemp(), "count")  # noqa: PTH118
        Path(self.file).write_text("0")

    @curator.tool
    def add(self, amount: int) -> dict:
        """Add to the count."""
        Path(self.file).write_text(str(self.count + amount))
        return {"count": self.count}

    @property
    def count(self):
        return int(Path(self.file).read_text())


class InLaterFile(InFolder):
    """Its file does not exist before the first call."""

    def __init__(self, task):
        self.goal, self.name = task["goal"], Path(tempfile.mkdtemp()).name

    @property
    def file(self):
        return Path(tempfile.gettempdir(), self.name, "count")

    @property
    def count(self):
        return int(self.file.read_text()) if self.file.exists() else 0


class UnderLaterName(InLaterFile):
    """Until the first call it has only chosen a name, which copies of it would share."""

    def __init__(self, task):
        self.goal, self.name = task["goal"], uuid.uuid4().hex

    @property
    def file(self):
        return Path(tempfile.gettempdir(), self.name)


class Slow(Counter):
    @curator.tool
    async def add_when_told(self) -> None:
        """Wait for `tell`, and add."""
        self.told = asyncio.Event()
        await self.told.wait()
        self.count += 1

    @curator.tool
    async def tell(self) -> int:
        """Let a waiting call go on."""
        self.told.set()
        await asyncio.sleep(0)
        return self.count


class Unseeded(Counter):
    @curator.tool
    def roll(self) -> float:
        """Draw a number."""
        return random.random()


class Careless(Counter):
    def check(self, reply):
        return {"": False, "sum": 0.7 + 0.2 + 0.1, "percent": 100, "list": [7], "none": None, "penalty": -1}[reply]


class OnTheClass(Counter):
    added = []

    def __init__(self, task):
        self.goal = task["goal"]

    @curator.tool
    def add(self, amount: int) -> str:
        """Add to the count."""
        self.added.append(amount)
        return "added"

    def check(self, reply):
        return sum(self.added) == self.goal + 10


class InOneFile(Counter):
    @curator.tool
    def note(self) -> None:
        """Write a note."""
        Path(tempfile.gettempdir(), "notes").write_text("noted")


class Random(Counter):
    @curator.tool
    def add(self, amount: int) -> str:
        """Add to the count."""
        self.count += amount
        return f"{uuid.uuid4().int % 10**9} in stock"


class Lenient(Counter):
    def check(self, reply):
        return self.count <= self.goal


class Graded(Counter):
    def check(self, reply):
        return 0.5 * (self.count == self.goal) + 0.5 * (reply == "Done.")


class BrokenCheck(Counter):
    def check(self, reply):
        return None


class BrokenInit(Counter):
    def __init__(self, task):
        self.goal = task["target"]


class Untyped(Counter):
    @curator.tool
    def guess(self, value):
        return value


class NoSchema(Counter):
    @curator.tool
    def attach(self, database: sqlite3.Connection) -> None:
        """Attach a database."""


class Twins(Counter):
    @staticmethod
    def tasks():
        return [{"id": 1, "instruction": "Go.", "goal": 1}] * 2


class InTwoSplits(Counter):
    @staticmethod
    def tasks():
        return [{"id": s, "instruction": "Go.", "goal": 1, "scenario": "one", "split": s} for s in ("train", "dev")]


class NoInstruction(Counter):
    @staticmethod
    def tasks():
        return [{"id": "a"}]


class Restless(Counter):
    @staticmethod
    def tasks():
        return [{"id": "a", "instruction": str(uuid.uuid4()), "goal": 1}]
