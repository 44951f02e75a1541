"""Times a repair, or several hints at one step, on both sides, and checks that they agree."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import psutil

from benchmarks.engine.workload import Workload
from benchmarks.rig import ScriptedActor, Stock, stock_appworld
from curator.evaluation.sweep import sweep
from replay.branching.replayer import Replayer
from replay.branching.scheduling import together
from replay.branching.utility import SEEDS
from replay.progress import Progress
from replay.records import Branch, Repair
from replay.settings.engines import AppWorldSettings
from replay.settings.schema import ActorSettings, PlaySettings
from replay.store.run import Run, write_run
from replay.worlds.appworld.engine import AppWorldEngine, open_engine
from replay.worlds.appworld.interpreter import Interpreter
from replay.worlds.appworld.root import Root

_SETTINGS = PlaySettings(actor=ActorSettings(max_turns=1000))


@dataclass(frozen=True)
class Sides:
    stock: Stock
    engine: AppWorldEngine
    run: Run

    async def race(self, workload: Workload, hints: int = 1) -> tuple[float, float]:
        """Seconds for stock, which plays six branches for each hint, and for the engine."""
        task_id, prefix, numbers = workload.task.id, workload.prefix(), range(1, hints + 1)
        branches = [workload.branch(seed, side) for hint in numbers for side in (hint, 0) for seed in SEEDS]
        start = time.perf_counter()
        expected = [self.stock(task_id, prefix, steps) for steps in branches]
        stock_seconds = time.perf_counter() - start

        replayer, trajectory = self._replayer(workload), workload.trajectory(expected[0]["outputs"])
        repairs = [Repair(step_id=workload.prefix_steps, repair_hint=f"Hint {hint}.") for hint in numbers]
        before, start = _descendants(), time.perf_counter()
        replays = await together(replayer.score(trajectory, repair) for repair in repairs)
        await _players_gone(_descendants() - before)
        engine_seconds = time.perf_counter() - start

        played = [branch for replay in replays for branch in (*replay.hints, *replay.bases)]
        for branch, steps, reference in zip(played, branches, expected, strict=True):
            _check(branch, steps, reference)
        return stock_seconds, engine_seconds

    async def sweep(self, workload: Workload) -> tuple[float, float]:
        """Seconds on each side for a hint's six branches from every step of the prefix."""
        task_id, prefix, hint = workload.task.id, workload.prefix(), "Hint 1."
        keys = list(product(range(len(prefix)), SEEDS, (0, 1)))
        trajectory = workload.trajectory(self.stock(task_id, prefix, [])["outputs"])
        branches = [workload.branch(seed, side, step_id) for step_id, seed, side in keys]
        start = time.perf_counter()
        expected = [self.stock(task_id, prefix[: key[0]], steps) for key, steps in zip(keys, branches, strict=True)]
        stock_seconds = time.perf_counter() - start

        replayer, before, start = self._replayer(workload), _descendants(), time.perf_counter()
        await sweep(replayer, trajectory, hint, SEEDS, Progress())
        await _players_gone(_descendants() - before)
        engine_seconds = time.perf_counter() - start

        for (step_id, seed, side), steps, reference in zip(keys, branches, expected, strict=True):
            _check(await replayer.branch(trajectory, step_id, seed, hint if side else None), steps, reference)
        return stock_seconds, engine_seconds

    async def ready(self, workload: Workload) -> tuple[float, float]:
        """Seconds until a branch can take its first step. The engine's include the exit of the fork before it."""
        task_id, forks = workload.task.id, 2 * len(SEEDS)
        start = time.perf_counter()
        outputs = self.stock(task_id, workload.prefix(), [], hold=True)["outputs"]
        stock_seconds = time.perf_counter() - start
        checkpoint, start = await self.engine.open(task_id, workload.trajectory(outputs).steps), time.perf_counter()
        for _ in range(forks):
            await (await checkpoint.fork()).close()
        engine_seconds = (time.perf_counter() - start) / forks
        await checkpoint.close()
        return stock_seconds, engine_seconds

    def _replayer(self, workload: Workload) -> Replayer:
        return Replayer(self.engine, ScriptedActor(workload.act), _SETTINGS, self.run, "instant")


@asynccontextmanager
async def open_sides(interpreter: Interpreter, root: Root, folder: Path) -> AsyncIterator[Sides]:
    folder.mkdir()
    with one_core():
        async with open_engine(root, interpreter, AppWorldSettings()) as engine:
            with stock_appworld(interpreter, root, folder) as stock, write_run(folder / "run") as run:
                run.bind("instant", {}, {})
                yield Sides(stock, engine, run)


@contextmanager
def one_core() -> Iterator[None]:
    """This process, and those that it starts meanwhile, stay on one core."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def _descendants() -> set[psutil.Process]:
    return set(psutil.Process().children(recursive=True))


async def _players_gone(started: set[psutil.Process]) -> None:
    """A fork's exit is the engine's cost too. A verifier stays."""
    for process in started:
        with suppress(psutil.NoSuchProcess):
            while "judge" not in process.cmdline() and process.is_running():
                await asyncio.sleep(0.001)


def _check(branch: Branch, steps: list[str], reference: dict) -> None:
    """Without drift, the prefix too gave stock's outputs."""
    found = [(step.code, step.output) for step in branch.steps], branch.verdict and branch.verdict.model_dump()
    wanted = list(zip(steps, reference["outputs"][-len(steps) :], strict=True)), reference["verdict"]
    if found != wanted or branch.drift or (branch.ending == "completed") != reference["completed"]:
        raise SystemExit(f"the engine and stock AppWorld disagree:\n{branch}\n{wanted}")
    if failed := [output for output in reference["outputs"] if output.startswith("Execution failed")]:
        raise SystemExit(f"the workload fails on {branch.trajectory_id}: {failed[0]}")
