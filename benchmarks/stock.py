"""Stock AppWorld, unmodified: the reference for the engine's tests and its benchmark.

Run it with AppWorld's interpreter, in a folder that holds `data`. It reads one JSON request per line, plays that
episode from its start, and answers with one JSON line.

With --isolate each episode gets a process in which no world was ever opened, as a test of equality needs.
Without it one process plays them all, which is the fastest that stock AppWorld can go. A request with "hold" is
answered unjudged, and its world stays open until the next request.
"""

import gc
import json
import os
import sys
from contextlib import ExitStack
from typing import Any

from appworld import AppWorld
from appworld.api_docs import prepare_api_docs
from appworld.apps import build_main_app, get_all_apps


def episode(request: dict[str, Any], held: ExitStack) -> dict[str, Any]:
    held.close()
    world = held.enter_context(AppWorld(request["task_id"], experiment_name="stock"))
    outputs = [world.execute(code) for code in request["prefix"]]
    done = False
    for code in request["steps"]:
        outputs.append(world.execute(code))
        done = world.task_completed()
    if request["hold"]:
        return {"outputs": outputs}
    tests = world.evaluate()
    held.close()
    verdict = {"passed": tests.success, "score": tests.pass_count / tests.num_tests}
    return {"outputs": outputs, "verdict": verdict, "completed": done}


def main() -> None:
    isolate, held = "--isolate" in sys.argv, ExitStack()
    build_main_app()
    if isolate:
        # Each fork would otherwise generate the docs again, and search the whole heap for garbage.
        for app in get_all_apps():
            prepare_api_docs(app, include_private_apis=True)
        gc.freeze()
    print("{}", flush=True)
    for line in sys.stdin:
        if isolate and (pid := os.fork()):
            if os.waitpid(pid, 0)[1]:
                print("null", flush=True)
            continue
        print(json.dumps(episode(json.loads(line), held)), flush=True)
        if isolate:
            os._exit(0)


if __name__ == "__main__":
    main()
