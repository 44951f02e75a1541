"""A training step of the starter actor, beside the first release's: python -m benchmarks.canopy_step

Both sides are the real command, in turn, with the same seed. They must give the same rewards and losses.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.figures import Figure, conclude

RELEASE = "95a4759"
STEPS = 3
"""The first is not timed, since it waits for the workers to start."""
TARGETS = {"step": 1.5, "step_with_a_memo": None}
HERE = Path(__file__).parents[1]


def train(source: Path, *, memo: bool) -> list[dict[str, Any]]:
    """With the code in `source`. A memo starts empty."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "curator", "actor", "train", "configs/starter/actor.toml"]
        command += ["--out", f"{folder}/out", "--set", f"train.steps={STEPS}"]
        command += ["--set", f"engine.memo={folder}/memo.sqlite" if memo else "engine.memo="]
        environment = os.environ | {"PYTHONPATH": str(source)}
        done = subprocess.run(command, cwd=source, env=environment, capture_output=True, check=False)
        if done.returncode:
            raise SystemExit(done.stderr.decode())
        return [json.loads(line) for line in Path(folder, "out", "metrics.jsonl").read_text().splitlines()]


def race(release: Path, rounds: int, *, memo: bool) -> list[tuple[float, float]]:
    pairs = []
    for number in range(rounds):
        lines = {source: train(source, memo=memo) for source in (release, HERE)[:: -1 if number % 2 else 1]}
        for old, new in zip(lines[release][1:], lines[HERE][1:], strict=True):
            if any(old[key] != new[key] for key in ("reward", "action_tokens", "loss")):
                raise SystemExit(f"the release and this version disagree:\n{old}\n{new}")
            pairs.append((old["seconds"], new["seconds"]))
            print({key: new[key] for key in ("step", "seconds", "learner_idle", "sampler_idle")}, flush=True)
    return pairs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--out", type=Path, help="where to write the figures, as JSON")
    arguments, figures = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as release:
        archive = subprocess.run(["git", "archive", RELEASE], cwd=HERE, stdout=subprocess.PIPE, check=True).stdout
        subprocess.run(["tar", "-x", "-C", release], input=archive, check=True)
        subprocess.run([sys.executable, "-m", "compileall", "-q", release], check=True)
        for name, target in TARGETS.items():
            figures[name] = Figure.of(race(Path(release), arguments.rounds, memo="memo" in name), "s", target)
            print(f"{name}: {figures[name]}", flush=True)
    conclude(figures, arguments.rounds, arguments.out)


if __name__ == "__main__":
    main()
