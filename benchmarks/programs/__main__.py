"""What the gateway costs, and whether faults change a program's rows. See docs/reference/benchmarks.md."""

import argparse
import json
import os
import random
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import chdir, suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.rig import Raw, completion, serve_chat
from replay.store.run import read_run

COMMAND = [sys.executable, "-S", "clerk.py"]
MOST_ADDED_MS, MOST_SLOWDOWN = 10, 1.5
HINT, BRANCHES_PER_REPAIR, MOST_TRIES = "Say that you found it.", 6, 20


def reader(pages: int) -> Callable[[dict[str, Any]], Raw | str]:
    """It reads `pages` pages. Whether it then finds anything depends on the hint and on the seed."""

    def answer(request: dict[str, Any]) -> Raw | str:
        if request["model"] == "curator":
            return json.dumps({"step_id": pages - 1, "repair_hint": HINT})
        read = sum(message["role"] == "tool" for message in request["messages"])
        if read < pages:
            call = {"id": f"call_{read}", "type": "function", "function": {"name": "read", "arguments": "{}"}}
            return completion(None, "tool_calls", tool_calls=[call])
        return "Found." if HINT in json.dumps(request["messages"]) and request["seed"] % 3 else "Nothing."

    return answer


def start(*arguments: object) -> subprocess.Popen[str]:
    command = [sys.executable, "-m", "curator", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def finish(command: subprocess.Popen[str], allowed: tuple[int, ...] = (0,)) -> int:
    said = command.communicate()[1]
    if command.returncode not in allowed:
        raise SystemExit(said)
    return command.returncode


def collect(name: str, url: str, count: int, *flags: object, **task: object) -> None:
    tasks = ({"id": f"t{number}", "instruction": f"Find entry {number}."} | task for number in range(count))
    Path(f"{name}.jsonl").write_text("".join(json.dumps(task) + "\n" for task in tasks))
    program = ["--agent", shlex.join(COMMAND), "--tasks-file", f"{name}.jsonl", "--outside", "separate"]
    finish(start("collect", *program, "--actor-url", url, "--out", name, *flags))


def added_per_call(rounds: int) -> dict[str, float]:
    """The program's own median over a conversation of 50 calls, straight to the server and through the gateway."""
    with serve_chat(reader(49)) as url:
        environment = os.environ | {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "none"}
        task = json.dumps({"instruction": "Find entry 0.", "timed": True}).encode()
        lines = [subprocess.check_output(COMMAND, input=task, env=environment) for _ in range(rounds)]
        collect("timed", url, rounds, "--concurrency", 1, timed=True)
    with read_run(Path("timed")) as run:
        through = 1000 * statistics.median(float(trajectory.verdict.reason) for trajectory in run.trajectories)
    straight = 1000 * statistics.median(float(json.loads(line)["reason"]) for line in lines)
    return {
        "straight_ms": round(straight, 2),
        "through_ms": round(through, 2),
        "added_ms": round(through - straight, 2),
    }


def seconds_of(count: int, calls: int, wait: float) -> float:
    """From when all the programs have started, and made their first call, to the last reply."""
    started, answer, times = threading.Barrier(count), reader(calls - 1), []

    def slow(request: dict[str, Any]) -> Raw | str:
        if len(request["messages"]) == 1:
            started.wait(300)
        times.append(time.perf_counter())
        time.sleep(wait)
        return answer(request)

    with serve_chat(slow) as url:
        collect(f"crowd{count}", url, count, "--concurrency", count)
    return max(times) + wait - min(times)


def kill_one(chance: random.Random) -> bool:
    """One of our programs, or the keeper of one."""
    with suppress(psutil.Error, IndexError):
        victim = chance.choice(psutil.Process().children(recursive=True))
        if victim.cmdline()[-1:] == COMMAND[-1:]:
            victim.kill()
            return True
    return False


def soak(branches: int) -> dict[str, object]:
    """The same failures are repaired twice: in peace, and with killed programs and failing requests."""
    answer, chance, faults, failing = reader(3), random.Random(0), Counter[str](), threading.Event()
    from_prefix = []

    def flaky(request: dict[str, Any]) -> Raw | str:
        if request["model"] != "curator" and sum(message["role"] == "tool" for message in request["messages"]) < 2:
            from_prefix.append(request)
        if failing.is_set() and chance.random() < 0.1:
            faults["killed"] += kill_one(chance)
        if failing.is_set() and chance.random() < 0.1:
            faults["failed_requests"] += 1
            return chance.choice([Raw(0), Raw(429), Raw(500), Raw(200, "{")])
        return answer(request)

    with serve_chat(flaky) as url:
        collect("calm", url, -(-branches // BRANCHES_PER_REPAIR))
        shutil.copytree("calm", "disturbed")
        from_prefix.clear()
        curator = ("--curator", "curator", "--curator-url", url)
        finish(start("repair", "calm", *curator))
        failing.set()
        for _ in range(MOST_TRIES):
            faults["commands"] += 1
            if finish(start("repair", "disturbed", *curator), allowed=(0, 3)) == 0:
                break

    def stored(run: str) -> list[list[str]]:
        return [sorted(Path(run, name).read_text().splitlines()) for name in ("rows.jsonl", "branches.jsonl")]

    here = str(Path.cwd())
    left = [own for own in psutil.process_iter(["cwd"]) if own.info["cwd"] == here and own.pid != os.getpid()]
    found = {"branches": len(stored("calm")[1]), "same": stored("calm") == stored("disturbed"), **faults}
    return found | {"requests_from_a_prefix": len(from_prefix), "processes_left": len(left)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=64)
    parser.add_argument("--branches", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--out", type=Path)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        shutil.copy(Path(__file__).with_name("clerk.py"), folder)
        print("A call:", call := added_per_call(given.rounds), flush=True)
        one, many = (seconds_of(count, calls=5, wait=2) for count in (1, given.programs))
        crowd = {"programs": given.programs, "one_s": round(one, 2), "all_s": round(many, 2)}
        print("A crowd:", crowd := crowd | {"ratio": round(many / one, 2)}, flush=True)
        print("Faults:", faults := soak(given.branches))
    if given.out:
        given.out.write_text(json.dumps({"format": 1, "call": call, "crowd": crowd, "soak": faults}, indent=2) + "\n")
    targets = {
        "a call": call["added_ms"] < MOST_ADDED_MS,
        "a crowd": crowd["ratio"] < MOST_SLOWDOWN,
        "a prefix": not faults["requests_from_a_prefix"],
        "faults": faults["same"] and faults.get("killed") and not faults["processes_left"],
    }
    if missed := [name for name, met in targets.items() if not met]:
        raise SystemExit(f"targets missed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
