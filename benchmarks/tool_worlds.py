"""1,000 BFCL branches against 1,000 AppWorld branches, with an instant actor. See docs/reference/benchmarks.md."""

import argparse
import ast
import asyncio
import itertools
import json
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.engine.workload import Workload, fresh_tasks
from benchmarks.rig import ScriptedActor
from curator.worlds import STARTER, find_tasks
from replay.branching.replayer import Replayer
from replay.episode import derive_seed
from replay.progress import Progress
from replay.protocols import Action, Engine, Reply, Request
from replay.records import Call, Repair, Trajectory
from replay.settings.engines import AppWorldSettings, EngineSettings
from replay.settings.schema import ActorSettings, PlaySettings
from replay.store.run import write_run

TARGET, MEMORY_GROWTH = 10, 1.1
BRANCHES_PER_REPAIR = 6


class Solver:
    """Makes a BFCL task's reference calls, a turn's in one step. Under half of the seeds, it leaves the last out."""

    def __init__(self, truth: list[list[str]]) -> None:
        self._turns = [[*map(_as_call, turn)] for turn in truth]

    async def reply(self, request: Request) -> Reply:
        turn = sum(message.role == "assistant" and not message.tool_calls for message in request.messages)
        done = request.messages[-1].role == "tool" or (turn == len(self._turns) - 1 and request.seed % 2)
        return Reply("Done.", 10) if done else Reply("", 10, calls=self._turns[turn])


def _as_call(text: str) -> Call:
    node = ast.parse(text, mode="eval").body
    return Call(name=node.func.id, arguments={own.arg: ast.literal_eval(own.value) for own in node.keywords})


def _replayer(engine: Engine, actor, run, **actor_settings) -> Replayer:
    run.bind("instant", {}, {})
    return Replayer(engine, actor, PlaySettings(actor=ActorSettings(**actor_settings)), run, "instant")


async def _timed(replayer: Replayer, trajectory: Trajectory, step_id: int, hint: str) -> float:
    began = time.perf_counter()
    replay = await replayer.score(trajectory, Repair(step_id=step_id, repair_hint=hint))
    if replay.fault:
        raise SystemExit(replay.fault)
    return time.perf_counter() - began


async def bfcl_repairs(folder: Path, count: int) -> tuple[float, list[float]]:
    """The seconds that they took, and the memory after each. Each goes back to the last turn of another task."""
    tasks, seconds, memory = find_tasks(EngineSettings(world="bfcl")), 0.0, []
    async with tasks.open() as engine:
        with write_run(folder) as run:
            for task_id in sorted(tasks.task_ids(), key=derive_seed)[:count]:
                actor = Solver(tasks.for_worker(task_id)["ground_truth"])
                replayer = _replayer(engine, actor, run, action_format="tools", prompt="prompts/actor/tools_v1.txt")
                trajectory = run.find((await replayer.collect([task_id], 1, Progress()))[0])
                last_turn = max((index + 1 for index, step in enumerate(trajectory.steps) if step.followup), default=0)
                seconds += await _timed(replayer, trajectory, last_turn, "Go on.")
                memory.append(_megabytes())
    return seconds, memory


async def appworld_repairs(folder: Path, count: int) -> float:
    """The engine benchmark's repair: a prefix of 20 steps, and branches of two."""
    seconds = 0.0
    async with find_tasks(AppWorldSettings(root=STARTER)).open() as engine:
        with write_run(folder) as run:
            for number, task in enumerate(itertools.islice(itertools.cycle(fresh_tasks()), count)):
                workload, world = Workload(task), await engine.open(task.id)
                outputs = [(await world.execute(Action(code))).output for code in [*workload.prefix(), "pass"]]
                await world.close()
                trajectory = workload.trajectory(outputs).model_copy(update={"id": f"{task.id}-{number}"})
                replayer = _replayer(engine, ScriptedActor(workload.act), run)
                seconds += await _timed(replayer, trajectory, workload.prefix_steps, "Hint 1.")
    return seconds


def _megabytes() -> float:
    """Of this process and the warm worker. Those of episodes that have just ended are left out."""
    driver = psutil.Process()
    return sum(own.memory_info().rss for own in (driver, *driver.children())) / 2**20


async def main(branches: int, out: Path | None) -> None:
    repairs = -(-branches // BRANCHES_PER_REPAIR)
    with tempfile.TemporaryDirectory() as scratch:
        bfcl, memory = await bfcl_repairs(Path(scratch, "bfcl"), repairs)
        appworld = await appworld_repairs(Path(scratch, "appworld"), repairs)
    early, late = memory[len(memory) // 10], memory[-1]
    figures = {"branches": repairs * BRANCHES_PER_REPAIR, "bfcl_seconds": bfcl, "appworld_seconds": appworld}
    figures |= {"ratio": appworld / bfcl, "megabytes_at_a_tenth": early, "megabytes_at_the_end": late}
    text = json.dumps({"format": 1} | {key: round(value, 1) for key, value in figures.items()}, indent=2)
    print(text)
    if out:
        out.write_text(text + "\n")
    if appworld / bfcl < TARGET or late > MEMORY_GROWTH * early:
        raise SystemExit(f"missed: BFCL must be {TARGET} times as fast, and memory must stay flat")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--branches", type=int, default=1000)
    parser.add_argument("--out", type=Path)
    asyncio.run(main(**vars(parser.parse_args())))
