"""Replay under abuse must give the rows of an undisturbed run, and leave nothing: python -m benchmarks.soak

Both runs are the real command, against a chat server on loopback. In the disturbed one, a tenth of the requests
fail, a worker is killed every second or so, and the driver is killed about once a minute.
"""

import argparse
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import orjson
import psutil

from benchmarks.rig import Raw, completion, leftovers, serve_chat, sloppy_solver, workers_under
from curator.starter.program import solution
from curator.starter.tasks import StarterTask, starter_tasks

FAILURES = (Raw(500), Raw(429, headers={"Retry-After": "1"}), Raw(0), Raw(200, "<html>"), completion(""))
FLAT = 1.15
"""How far the last third of a run may lie above its first, in memory and in descriptors."""


@dataclass
class Soak:
    folder: Path
    driver_seconds: float
    disturbed: bool = False
    events: Counter[str] = field(default_factory=Counter)
    rng: random.Random = field(default_factory=lambda: random.Random(0))

    def start(self, *arguments: object) -> psutil.Popen:
        command = [sys.executable, "-m", "curator", *map(str, arguments)]
        return psutil.Popen(command, env=os.environ | {"TMPDIR": str(self.folder / "tmp")}, stdout=subprocess.DEVNULL)

    def repair(self, run: str, url: str) -> list[dict[str, float]]:
        """Run `curator repair` until it is done. Returns a sample of its footprint per second of replaying."""
        samples, branches = [], self.folder / run / "branches.jsonl"
        while True:
            driver = self.start("repair", self.folder / run, "--curator", "sloppy", "--curator-url", url)
            size, doom = branches.stat().st_size, time.monotonic() + self.driver_seconds * self.rng.uniform(0.7, 1.3)
            while driver.poll() is None and not (self.disturbed and time.monotonic() > doom):
                time.sleep(1)
                # Only while branches finish: a kill each second would never let a warm parent start.
                before, size = size, branches.stat().st_size
                if size > before:
                    with suppress(psutil.Error):
                        samples.append(self.tend(driver))
            if driver.poll() is None:
                driver.kill()
                self.events["drivers killed"] += 1
            status = driver.wait()
            self.events["leaked processes and files"] += len(leftovers(self.folder / "tmp"))
            if status == 0:
                return samples
            if status != -9:
                raise SystemExit(f"curator repair ended with status {status}")

    def tend(self, driver: psutil.Process) -> dict[str, float]:
        workers, megabytes = [], 0.0
        for process in workers_under(self.folder / "tmp"):
            with suppress(psutil.Error):
                if process.name() != "bwrap" and {"player", "judge"} & set(process.cmdline()):
                    workers.append(process)
        for worker in workers:
            with suppress(OSError, StopIteration):
                lines = Path(f"/proc/{worker.pid}/smaps_rollup").read_text().splitlines()
                megabytes += next(int(line.split()[1]) for line in lines if line.startswith("Pss:")) / 1024
        if self.disturbed and workers:
            self.rng.choice(workers).kill()
            self.events["workers killed"] += 1
        return {"driver_mb": driver.memory_info().rss / 2**20, "workers_mb": megabytes, "descriptors": driver.num_fds()}

    def records(self, run: str, name: str) -> list[bytes]:
        return sorted((self.folder / run / f"{name}.jsonl").read_bytes().splitlines())


def program(task: StarterTask) -> list[str]:
    """Short, but its output and verdict show a lost variable, a lost random state or a repeated write."""
    login, *_, finish = solution(task)
    write = 'made = apis.phone.create_alarm(access_token=token, time="01:00")["alarm_id"]\nprint(made, random.random())'
    undo = f"apis.phone.delete_alarm(access_token=token, alarm_id=made)\nanswer = {task.answer(task.scenario.right)!r}"
    return [login, write, undo, finish]


def thirds(samples: list[dict[str, float]]) -> dict[str, list[float]]:
    third = max(1, len(samples) // 3)
    parts = samples[:third], samples[-third:]
    return {key: [round(statistics.median(sample[key] for sample in part)) for part in parts] for key in samples[0]}


def soak(folder: Path, branches: int, driver_seconds: float) -> dict[str, Any]:
    tasks = [task for task in starter_tasks(0) if task.id.startswith(("alarms-01", "alarms-02", "alarms-03"))]
    rig, solver = Soak(folder, driver_seconds), sloppy_solver(tasks, program)
    (folder / "tmp").mkdir()

    def answer(request: dict[str, Any]) -> str | Raw:
        rig.events["requests"] += rig.disturbed
        if rig.disturbed and rig.rng.random() < 0.1:
            rig.events["requests failed"] += 1
            return rig.rng.choice(FAILURES)
        return solver(request)

    with serve_chat(answer) as url:
        # Four episodes in five fail, and each failure gives six branches.
        episodes = int(1.03 * branches / (6 * 0.8 * len(tasks))) + 1
        actor = ["--actor", "sloppy", "--actor-url", url, "--appworld-root", "starter"]
        ids = ",".join(task.id for task in tasks)
        if rig.start("collect", "--tasks", ids, "--episodes", episodes, "--out", folder / "calm", *actor).wait():
            raise SystemExit("curator collect failed")
        shutil.copytree(folder / "calm", folder / "rough")
        rig.disturbed = True
        rough = rig.repair("rough", url)
        rig.disturbed = False
        calm = rig.repair("calm", url)
    return {
        "format": 1,
        "branches": len(rig.records("rough", "branches")),
        "rows": len(rig.records("rough", "rows")),
        **{f"{name}_equal": rig.records("calm", name) == rig.records("rough", name) for name in ("rows", "branches")},
        **{event.replace(" ", "_"): count for event, count in rig.events.items()},
        "first_and_last_third": {"undisturbed": thirds(calm), "disturbed": thirds(rough)},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--branches", type=int, default=5000)
    parser.add_argument("--driver-seconds", type=float, default=70, help="how long a driver lives, on average")
    parser.add_argument("--out", type=Path, help="where to write the figures, as JSON")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        figures = soak(Path(folder).resolve(), arguments.branches, arguments.driver_seconds)
    text = orjson.dumps(figures, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)
    sys.stdout.write(text.decode())
    if arguments.out:
        arguments.out.write_bytes(text)

    footprints = [ends for run in figures["first_and_last_third"].values() for ends in run.values()]
    checks = {
        "too few branches": figures["branches"] < arguments.branches,
        "the records differ": not (figures["rows_equal"] and figures["branches_equal"]),
        "something leaked": figures["leaked_processes_and_files"] > 0,
        "the footprint grew": any(last > FLAT * first for first, last in footprints),
    }
    if failed := [problem for problem, found in checks.items() if found]:
        raise SystemExit("; ".join(failed))


if __name__ == "__main__":
    main()
