"""The engine beside stock AppWorld, in one run and on one core: python -m benchmarks.engine"""

import argparse
import asyncio
import os
import statistics
import tempfile
import time
from pathlib import Path

import orjson

from benchmarks.rig import ScriptedActor, fenced, stock_appworld
from curator.starter.program import solution
from curator.starter.root import starter_root
from curator.starter.tasks import StarterTask, starter_tasks
from replay.protocols import Request
from replay.records import Message, Repair, Step, Trajectory
from replay.replayer import Replayer
from replay.run import write_run
from replay.settings import PlaySettings
from replay.worlds.appworld.engine import open_engine
from replay.worlds.appworld.interpreter import find_interpreter
from replay.worlds.appworld.root import Root

PREFIX_STEPS = 20
TARGETS = {"branch_ready": 25.0, "repair": 2.5}


def prefix_of(task: StarterTask) -> list[str]:
    """A login, then one API call per step: a write for every four reads."""
    write = 'print(apis.phone.create_alarm(access_token=token, time="07:{:02}", label="Bench"))'
    read = "print(apis.phone.show_alarms(access_token=token, page_index={} % 2))"
    return [solution(task)[0], *((read if step % 5 else write).format(step) for step in range(1, PREFIX_STEPS))]


def branch_of(mark: int) -> list[str]:
    """Each branch ends in a state of its own, so that no verdict can be reused."""
    write = f'print(apis.phone.create_alarm(access_token=token, time="08:00", label="Branch {mark}"))'
    return [write, f"apis.supervisor.complete_task(answer={mark})"]


def instant(request: Request) -> str:
    hinted = any("Guidance:" in message.content for message in request.messages)
    return branch_of(2 * request.seed + hinted)[len(request.messages) // 2 - PREFIX_STEPS]


async def measure(rounds: int, folder: Path) -> dict[str, dict[str, list[float]]]:
    interpreter = find_interpreter()
    root, settings = Root(starter_root(interpreter)), PlaySettings()
    # A new task each round, so that the engine pays for opening it and its verifier, as one repair does.
    tasks = [task for task in starter_tasks(0) if task.id.startswith("alarms")][: rounds + 1]
    seconds: dict[str, dict[str, list[float]]] = {name: {"stock": [], "engine": []} for name in TARGETS}
    with stock_appworld(interpreter, root, folder) as stock, write_run(folder / "run") as run:
        run.bind("instant", {}, {})
        async with open_engine(root, interpreter, settings.engine) as engine:
            replayer = Replayer(engine, ScriptedActor(instant), settings, run, "instant")
            for task in tasks:
                prefix, start = prefix_of(task), time.perf_counter()
                played = [stock(task.id, prefix, branch_of(mark)) for mark in range(6)]
                seconds["repair"]["stock"].append(time.perf_counter() - start)
                seconds["branch_ready"]["stock"].append(statistics.mean(one["ready"] for one in played))

                recorded = zip([*prefix, *branch_of(0)], played[0]["outputs"], strict=True)
                steps = [Step(reply=fenced(code), code=code, output=output) for code, output in recorded]
                opening = [Message(role="user", content=task.instruction)]
                trajectory = Trajectory(
                    id=task.id, task_id=task.id, actor="", messages=opening, steps=steps, verdict=None
                )
                start = time.perf_counter()
                replay = await replayer.score(trajectory, Repair(step_id=PREFIX_STEPS, repair_hint="Go on."))
                seconds["repair"]["engine"].append(time.perf_counter() - start)
                for branch in (*replay.hints, *replay.bases):
                    if branch.drift or len(branch.steps) != 2 or branch.verdict.model_dump() != played[0]["verdict"]:
                        raise SystemExit(f"the engine and stock AppWorld disagree on {task.id}: {branch}")

                checkpoint, start = await engine.open(task.id, steps[:PREFIX_STEPS]), time.perf_counter()
                for _ in range(6):
                    await (await checkpoint.fork()).close()
                seconds["branch_ready"]["engine"].append((time.perf_counter() - start) / 6)
                await checkpoint.close()
    # The first round warms both sides up.
    return {name: {side: times[1:] for side, times in sides.items()} for name, sides in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10, choices=range(1, 39), metavar="N")
    parser.add_argument("--out", type=Path, help="where to write the figures, as JSON")
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory() as folder:
        seconds = asyncio.run(measure(arguments.rounds, Path(folder)))

    figures = {}
    for name, sides in seconds.items():
        ratios = [theirs / ours for theirs, ours in zip(sides["stock"], sides["engine"], strict=True)]
        figures[name] = {
            **{f"{side}_ms": round(1000 * statistics.median(times), 1) for side, times in sides.items()},
            **{
                key: round(pick(ratios), 2) for key, pick in (("ratio", statistics.median), ("low", min), ("high", max))
            },
            "target": TARGETS[name],
        }
        line = "stock {stock_ms} ms, engine {engine_ms} ms: {ratio}x ({low} to {high}), target {target}x"
        print(f"{name}: {line.format(**figures[name])}")
    if arguments.out:
        record = {"format": 1, "rounds": arguments.rounds, **figures}
        arguments.out.write_bytes(orjson.dumps(record, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))
    if any(figure["ratio"] < figure["target"] for figure in figures.values()):
        raise SystemExit("a target was missed")


if __name__ == "__main__":
    main()
