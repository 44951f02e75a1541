"""Stock AppWorld, through its public API only: the reference for the engine's tests and its benchmark.

Run it with AppWorld's interpreter, in a folder that holds `data`. It reads one JSON request per line, plays that
episode from its start, and answers with one JSON line.

With --isolate each episode gets a process in which no world was ever opened, as a test of equality needs.
Without it one process plays them all, which is the fastest that stock AppWorld can go.
"""

import json
import os
import sys
from typing import Any

from appworld import AppWorld
from appworld.apps import build_main_app


def now() -> float:
    """The usual clocks are frozen inside a world."""
    return os.times().elapsed


def episode(request: dict[str, Any]) -> dict[str, Any]:
    start = now()
    with AppWorld(request["task_id"], experiment_name="stock") as world:
        outputs = [world.execute(code) for code in request["prefix"]]
        ready = now() - start
        done = False
        for code in request["steps"]:
            outputs.append(world.execute(code))
            done = world.task_completed()
        tests = world.evaluate()
    verdict = {"passed": tests.success, "score": tests.pass_count / tests.num_tests}
    return {"outputs": outputs, "verdict": verdict, "completed": done, "ready": ready}


def main() -> None:
    isolate = "--isolate" in sys.argv
    build_main_app()
    print("{}", flush=True)
    for line in sys.stdin:
        if isolate and (pid := os.fork()):
            if os.waitpid(pid, 0)[1]:
                print("null", flush=True)
            continue
        print(json.dumps(episode(json.loads(line))), flush=True)
        if isolate:
            os._exit(0)


if __name__ == "__main__":
    main()
