"""What an episode costs in a user's world, here and in another checkout. See docs/reference/benchmarks.md."""

import argparse
import asyncio
import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import curator

EPISODES, ROUNDS, STEPS = 192, 3, 5
REPLY_SECONDS = 0.0, 0.25


class InMemory:
    @staticmethod
    def tasks():
        return [{"id": f"t{number}", "instruction": "Note four things."} for number in range(EPISODES + 1)]

    def __init__(self, task: dict):
        self.notes = []

    @curator.tool
    def note(self, text: str) -> None:
        """Keep a note."""
        self.notes.append(text)

    def check(self, reply: str) -> bool:
        return len(self.notes) == STEPS - 1


class InSqlite(InMemory):
    def __init__(self, task: dict):
        super().__init__(task)
        self.database = sqlite3.connect(Path(tempfile.mkdtemp(), "notes.db"))
        self.database.execute("create table notes (text)")

    @curator.tool
    def note(self, text: str) -> None:
        """Keep a note."""
        super().note(text)
        with self.database:
            self.database.execute("insert into notes values (?)", [text])


class Actor:
    name = "notes"

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    async def reply(self, request: curator.Request) -> curator.Reply | str:
        await asyncio.sleep(self._seconds)
        if sum(message.role == "tool" for message in request.messages) == STEPS - 1:
            return "Done."
        return curator.Reply("", tokens=5, calls=[curator.Call(name="note", arguments={"text": "milk"})])


def play(world: str, seconds: float) -> float:
    """Milliseconds for each episode, once the engine is warm."""
    with curator.open_run(tempfile.mkdtemp(), actor=Actor(seconds), world=f"{__file__}:{world}") as run:
        run.collect("t0")
        began = time.perf_counter()
        played = run.collect("all")
        taken = time.perf_counter() - began
    if not all(trajectory.verdict and trajectory.verdict.passed for trajectory in played):
        raise SystemExit(f"an episode of {world} did not pass")
    return 1000 * taken / EPISODES


def play_in(checkout: Path, world: str, seconds: float) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | {"PYTHONPATH": str(checkout.absolute()), "TMPDIR": scratch}
        command = [sys.executable, "-P", __file__, str(checkout), "--play", world, str(seconds)]
        return float(subprocess.check_output(command, env=environment))


def compare(other: Path) -> None:
    for world in (InMemory.__name__, InSqlite.__name__):
        for seconds in REPLY_SECONDS:
            checkouts = other, Path(__file__).parents[1]
            rounds = [[play_in(checkout, world, seconds) for checkout in checkouts] for _ in range(ROUNDS)]
            theirs, ours = map(statistics.median, zip(*rounds, strict=True))
            print(f"{world}, replies of {seconds:g} s: {ours:.1f} ms against {theirs:.1f}, {ours / theirs:.2f} times")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--play", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.play:
        print(play(given.play[0], float(given.play[1])))
    else:
        compare(given.checkout)
