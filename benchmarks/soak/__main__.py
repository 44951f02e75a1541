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

from benchmarks.rig import Raw, leftovers, serve_chat, workers_under
from benchmarks.soak.worlds import Part, parts

FAILURES = (Raw(500), Raw(429, headers={"Retry-After": "1"}), Raw(0), Raw(200, "<html>"))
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
                words = process.cmdline()
                if process.name() != "bwrap" and ({"player", "judge"} & set(words) or "world.json" in " ".join(words)):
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


def thirds(samples: list[dict[str, float]]) -> dict[str, list[float]]:
    third = max(1, len(samples) // 3)
    parts = samples[:third], samples[-third:]
    return {key: [round(statistics.median(sample[key] for sample in part)) for part in parts] for key in samples[0]}


def soak(part: Part, folder: Path, branches: int, driver_seconds: float) -> dict[str, Any]:
    rig = Soak(folder, driver_seconds)
    (folder / "tmp").mkdir()

    def answer(request: dict[str, Any]) -> str | Raw:
        rig.events["requests"] += rig.disturbed
        if rig.disturbed and rig.rng.random() < 0.1:
            rig.events["requests failed"] += 1
            return rig.rng.choice([*FAILURES, part.broken_reply])
        return part.model(request)

    with serve_chat(answer) as url:
        # Four episodes in five fail, and each failure gives six branches.
        episodes = int(1.03 * branches / (6 * 0.8 * len(part.task_ids))) + 1
        actor = ["--actor", "sloppy", "--actor-url", url, *part.flags]
        ids = ",".join(part.task_ids)
        if rig.start("collect", "--tasks", ids, "--episodes", episodes, "--out", folder / "calm", *actor).wait():
            raise SystemExit("curator collect failed")
        shutil.copytree(folder / "calm", folder / "rough")
        rig.disturbed = True
        rough = rig.repair("rough", url)
        rig.disturbed = False
        calm = rig.repair("calm", url)
    return {
        "branches": len(rig.records("rough", "branches")),
        "branches_without_verdict": sum(not orjson.loads(line)["verdict"] for line in rig.records("rough", "branches")),
        "rows": len(rig.records("rough", "rows")),
        **{f"{name}_equal": rig.records("calm", name) == rig.records("rough", name) for name in ("rows", "branches")},
        **{event.replace(" ", "_"): count for event, count in rig.events.items()},
        "first_and_last_third": {"undisturbed": thirds(calm), "disturbed": thirds(rough)},
    }


def problems(figures: dict[str, Any], branches: int) -> list[str]:
    footprints = [ends for run in figures["first_and_last_third"].values() for ends in run.values()]
    checks = {
        "too few branches": figures["branches"] < branches,
        "the records differ": not (figures["rows_equal"] and figures["branches_equal"]),
        "a branch has no verdict": figures["branches_without_verdict"] > 0,
        "no worker was killed": not figures.get("workers_killed"),
        "something leaked": figures["leaked_processes_and_files"] > 0,
        "the footprint grew": any(last > FLAT * first for first, last in footprints),
    }
    return [problem for problem, found in checks.items() if found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--branches", type=int, default=50_000, help="a tenth of them are in AppWorld")
    parser.add_argument("--driver-seconds", type=float, default=70, help="how long a driver lives, on average")
    parser.add_argument("--out", type=Path, help="where to write the figures, as JSON")
    arguments = parser.parse_args()
    record: dict[str, Any] = {"format": 2}
    failed = []
    for part in parts():
        branches = round(part.share * arguments.branches)
        with tempfile.TemporaryDirectory() as folder:
            record[part.name] = soak(part, Path(folder).resolve(), branches, arguments.driver_seconds)
        print(part.name, record[part.name], flush=True)
        failed += [f"{part.name}: {problem}" for problem in problems(record[part.name], branches)]
    if arguments.out:
        arguments.out.write_bytes(orjson.dumps(record, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))
    if failed:
        raise SystemExit("; ".join(failed))


if __name__ == "__main__":
    main()
