"""Where the engine's time for one repair goes: python -m benchmarks.engine.profile"""

import argparse
import asyncio
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable
from itertools import islice
from pathlib import Path
from typing import TypeVar

from benchmarks.engine.padding import padded_root
from benchmarks.engine.timing import one_core
from benchmarks.engine.workload import Workload, fresh_tasks
from curator.starter.root import starter_root
from replay.branching.utility import SEEDS
from replay.protocols import Action, Engine
from replay.settings.engines import AppWorldSettings
from replay.worlds.appworld.engine import open_engine
from replay.worlds.appworld.interpreter import Interpreter, find_interpreter
from replay.worlds.appworld.root import Root

T = TypeVar("T")


async def stages(engine: Engine, workload: Workload) -> Counter[str]:
    """Seconds in each stage of a repair that is played one call at a time."""
    seconds: Counter[str] = Counter()

    async def timed(stage: str, work: Awaitable[T]) -> T:
        start = time.perf_counter()
        result = await work
        seconds[stage] += time.perf_counter() - start
        return result

    checkpoint = await timed("opening the task", engine.open(workload.task.id))
    for code in workload.prefix():
        await timed("the prefix", checkpoint.execute(Action(code)))
    for first, last in (workload.branch(seed, hint) for seed in SEEDS for hint in (0, 1)):
        branch = await timed("six forks", checkpoint.fork())
        await timed("their first steps", branch.execute(Action(first)))
        await timed("their second steps", branch.execute(Action(last)))
        await timed("their verdicts and exits", branch.judge())
    await checkpoint.close()
    return seconds


async def profile(interpreter: Interpreter, rows: int, rounds: int, folder: Path) -> list[Counter[str]]:
    root = Root(starter_root(interpreter))
    async with open_engine(
        padded_root(root, rows, folder) if rows else root, interpreter, AppWorldSettings()
    ) as engine:
        # The first round warms up.
        return [await stages(engine, Workload(task)) for task in islice(fresh_tasks(), rounds + 1)][1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=0, help="pad the base databases with this many")
    parser.add_argument("--rounds", type=int, default=10, choices=range(1, 39), metavar="N")
    parser.add_argument("--appworld-python", default="", metavar="EXE")
    arguments = parser.parse_args()
    interpreter = find_interpreter(arguments.appworld_python)
    with tempfile.TemporaryDirectory() as folder, one_core():
        rounds = asyncio.run(profile(interpreter, arguments.rows, arguments.rounds, Path(folder)))
    medians = {stage: statistics.median(seconds[stage] for seconds in rounds) for stage in rounds[0]}
    for stage, median in medians.items():
        print(f"{stage:26}{1000 * median:6.0f} ms {median / sum(medians.values()):4.0%}")


if __name__ == "__main__":
    main()
