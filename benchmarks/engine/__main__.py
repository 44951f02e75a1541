"""The engine beside stock AppWorld, in one run: python -m benchmarks.engine"""

import argparse
import asyncio
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from benchmarks.engine import memory
from benchmarks.engine.padding import padded_root
from benchmarks.engine.timing import open_sides
from benchmarks.engine.workload import Workload, fresh_tasks
from benchmarks.figures import Figure, Growth, conclude
from curator.starter.root import starter_root
from replay.worlds.appworld.interpreter import Interpreter, find_interpreter
from replay.worlds.appworld.root import Root


@dataclass(frozen=True)
class Race:
    """The longer ones take a `share` of the rounds, and at least one."""

    name: str
    target: float | None = None
    share: float = 1
    hints: int = 1
    prefix_steps: int = 20
    branch_steps: int = 2
    weighed: bool = False
    """Whether its memory is measured too."""


RACES = {
    0: [
        Race("repair", 7, weighed=True),
        Race("eight_hints", 20, share=0.3, hints=8),
        Race("ten_step_branches", share=0.3, branch_steps=10),
        Race("repair_200_steps", share=0.1, prefix_steps=200, weighed=True),
    ],
    30_000: [Race("repair_30k_rows", share=0.5, weighed=True)],
    300_000: [
        Race("repair_300k_rows", 3, weighed=True),
        Race("eight_hints_300k_rows", 6, share=0.2, hints=8),
        Race("ten_step_branches_300k_rows", share=0.3, branch_steps=10),
    ],
}
"""By the number of rows that the base databases are padded with."""
TENFOLD = {"rows": ("repair_30k_rows", "repair_300k_rows"), "steps": ("repair", "repair_200_steps")}
READY_TARGET = 25
SWEEP_TARGET, SWEEP_SHARE = 15, 0.2
GROUP_TARGET, GROUP_SHARE = 10, 0.2


async def measure(interpreter: Interpreter, rounds: int, folder: Path) -> AsyncIterator[tuple[str, Figure | Growth]]:
    starter = Root(starter_root(interpreter))
    times: dict[str, Figure] = {}
    sizes: dict[str, Figure] = {}
    for rows, races in RACES.items():
        root, tasks = padded_root(starter, rows, folder / f"root-{rows}") if rows else starter, fresh_tasks()
        async with open_sides(interpreter, root, folder / f"sides-{rows}") as sides:
            await sides.race(Workload(next(tasks)))  # It warms both sides up.
            for race in races:
                chosen = islice(tasks, max(1, round(rounds * race.share)))
                workloads = [Workload(task, race.prefix_steps, race.branch_steps) for task in chosen]
                times[race.name] = Figure.of([await sides.race(w, race.hints) for w in workloads], "s", race.target)
                yield race.name, times[race.name]
                if race.weighed:
                    workload = Workload(next(tasks), race.prefix_steps)
                    sizes[race.name] = Figure.of([await memory.at_checkpoint(sides, workload)], "MB")
            if not rows:
                chosen = islice(tasks, max(1, round(rounds * SWEEP_SHARE)))
                yield "sweep", Figure.of([await sides.sweep(Workload(task)) for task in chosen], "s", SWEEP_TARGET)
                pairs = [await sides.ready(Workload(task)) for task in islice(fresh_tasks(), rounds)]
                yield "branch_ready", Figure.of(pairs, "s", READY_TARGET)

    for name, (small, large) in TENFOLD.items():
        yield f"time_at_ten_times_the_{name}", Growth.of(times[small], times[large])
        yield f"memory_at_ten_times_the_{name}", Growth.of(sizes[small], sizes[large])

    workloads = [Workload(task) for task in islice(fresh_tasks(), max(1, round(rounds * GROUP_SHARE)))]
    pairs = await memory.groups(interpreter, starter, workloads, folder / "group")
    yield "group_memory", Figure.of(pairs, "MB", GROUP_TARGET)


async def report(interpreter: Interpreter, rounds: int) -> dict[str, Figure | Growth]:
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        async for name, figure in measure(interpreter, rounds, Path(folder)):
            figures[name] = figure
            note = f"; stock holds one episode, the engine {memory.GROUP}" if name.startswith("memory_") else ""
            print(f"{name}: {figure}{note}", flush=True)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10, choices=range(1, 21), metavar="N", help="1 to 20")
    parser.add_argument("--out", type=Path, help="where to write the figures, as JSON")
    parser.add_argument("--appworld-python", default="", metavar="EXE", help="for both sides")
    arguments = parser.parse_args()
    figures = asyncio.run(report(find_interpreter(arguments.appworld_python), arguments.rounds))
    conclude(figures, arguments.rounds, arguments.out)


if __name__ == "__main__":
    main()
