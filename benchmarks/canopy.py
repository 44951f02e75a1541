"""What CANOPY does for the starter actor, over three seeds, and its ablations: python -m benchmarks.canopy

The three full runs are the real command, each timed with an empty memo. Running this again continues it.
"""

import argparse
import asyncio
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from actor_rl.trainer.curves import draw_curves
from curator.commands.actor import examine_actor, train_actor
from curator.evaluation.actors import passes_of, tgc_difference
from curator.plan.choices import Choices
from curator.plan.configs import plan_canopy, plan_exam
from curator.session.actor_setup import ActorSetup
from curator.session.session import Session
from replay.settings.loader import merge, read_toml

CONFIG = "configs/starter/actor.toml"
SEEDS = (42, 43, 44)
SHORT = 10
LEAST_GAIN, MOST_MINUTES = 0.15, 30
FULL = "full recipe"
ABLATIONS: dict[str, dict[str, Any]] = {
    "two updates per batch": {"updates": 2},
    "group of 8": {"group_size": 8},
    "group of 8, equal episodes": {"group_size": 8, "tasks_per_step": 32},
    "no KL": {"kl": 0},
    "hardest tier dropped": {"drop_hardest": True},
    "per-sequence loss": {"loss": "sequence"},
    "dense reward": {"reward": "dense"},
}


def train_in_full(folder: Path, seed: int) -> float:
    """Returns the command's minutes. One that was interrupted starts over, since its time would mean nothing."""
    out, memo, record = folder / f"full-{seed}", folder / f"memo-{seed}.sqlite", folder / f"minutes-{seed}.txt"
    if not record.exists():
        for leftover in (out / "checkpoint.pt", *folder.glob(f"{memo.name}*")):
            leftover.unlink(missing_ok=True)
        command = [sys.executable, "-m", "curator", "actor", "train", CONFIG, "--seed", str(seed), "--out", str(out)]
        began = time.monotonic()
        subprocess.run([*command, "--set", f"engine.memo={memo}", "--set", f"train.keep_steps=[{SHORT}]"], check=True)
        record.write_text(f"{(time.monotonic() - began) / 60:.1f}")
    return float(record.read_text())


async def study(folder: Path, seed: int) -> dict[str, Any]:
    """By arm, its metrics, its Dev figures and its Dev episodes."""
    recipe = merge(read_toml(Path(CONFIG)), {"seed": seed, "engine": {"memo": str(folder / f"memo-{seed}.sqlite")}})
    full, arms = folder / f"full-{seed}", {}
    async with ActorSetup(plan_canopy(Choices.of(recipe))).engine() as engine:

        async def examine(name: str, actor: str | Path, lines: list[Any], *, enlarged: bool = False) -> None:
            table = recipe | {"out": str(full)} | ({} if enlarged else {"eval": {}})
            chosen = Choices.of(table, CONFIG) + Choices.of_call(None, {"actor.name": str(actor)}, None)
            figures, played = await examine_actor(plan_exam(chosen), Session(engine=engine))
            arms[name] = {"lines": lines, "figures": figures, "played": played[: figures["tasks"] * figures["k"]]}
            print(f"seed {seed}, {name}: Dev TGC {figures['tgc']:.1%}", file=sys.stderr)

        lines = [json.loads(line) for line in (full / "metrics.jsonl").read_text().splitlines()]
        await examine("before", recipe["actor"]["name"], [], enlarged=True)
        await examine("after", full / "final", lines, enlarged=True)
        await examine(FULL, full / "steps" / str(SHORT), lines[:SHORT])
        for name, change in ABLATIONS.items():
            out = folder / f"{name}-{seed}".replace(",", "").replace(" ", "-")
            table = merge(recipe, {"out": str(out), "train": {"steps": SHORT, **change}})
            await examine(
                name, out / "final", await train_actor(plan_canopy(Choices.of(table, CONFIG)), Session(engine=engine))
            )
    return arms


def public(figures: dict[str, Any]) -> dict[str, Any]:
    """Without the paths of this study's own folders."""
    kept = {key: value for key, value in figures.items() if key not in ("actor", "run", "note", "format")}
    return kept | ({"enlarged": public(kept["enlarged"])} if kept.get("enlarged") else {})


def mean_curve(runs: list[list[dict[str, Any]]]) -> list[dict[str, float]]:
    keys = ("step", "reward", "mixed", "entropy", "kl", "clip_fraction", "ppo_kl")
    return [{key: statistics.fmean(line[key] for line in lines) for key in keys} for lines in zip(*runs, strict=True)]


def write_results(out: Path, minutes: dict[int, float], studies: dict[int, dict[str, Any]]) -> dict[str, Any]:
    tasks = ActorSetup(plan_canopy(Choices.of(read_toml(Path(CONFIG))))).tasks

    def passes(arm: str, seeds: Any = studies) -> Any:
        return passes_of(trajectory for seed in seeds for trajectory in studies[seed][arm]["played"])

    curves = {arm: mean_curve([own[arm]["lines"] for own in studies.values()]) for arm in (FULL, *ABLATIONS)}
    results = {
        "format": 1,
        "before": public(next(iter(studies.values()))["before"]["figures"]),
        "after": {
            str(seed): {
                "minutes": minutes[seed],
                "gain": tgc_difference(passes("after", [seed]), passes("before", [seed]), tasks),
                **public(own["after"]["figures"]),
            }
            for seed, own in studies.items()
        },
        "ablation_steps": SHORT,
        "ablations": {
            arm: {
                "episodes": sum(line["episodes"] for line in next(iter(studies.values()))[arm]["lines"]),
                "tgc_by_seed": {str(seed): own[arm]["figures"]["tgc"] for seed, own in studies.items()},
                "tgc": statistics.fmean(own[arm]["figures"]["tgc"] for own in studies.values()),
                "against_full": tgc_difference(passes(arm), passes(FULL), tasks),
                "curve": curves[arm],
            }
            for arm in curves
        },
    }
    out.mkdir(parents=True, exist_ok=True)
    (out / "canopy.json").write_text(json.dumps(results, indent=1) + "\n")
    full = {f"seed {seed}": own["after"]["lines"] for seed, own in studies.items()}
    for seed, own in studies.items():
        (out / f"metrics-{seed}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in own["after"]["lines"]))
    (out / "curves.png").write_bytes(draw_curves(full, ("reward", "mixed", "entropy", "kl")))
    (out / "ablations.png").write_bytes(draw_curves(curves, ("reward", "mixed", "entropy", "clip_fraction")))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/canopy"), help="where the runs are kept")
    parser.add_argument("--out", type=Path, default=Path("results/actor"))
    arguments = parser.parse_args()
    folder = arguments.work.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    minutes = {seed: train_in_full(folder, seed) for seed in SEEDS}
    results = write_results(arguments.out, minutes, {seed: asyncio.run(study(folder, seed)) for seed in SEEDS})
    for seed, own in results["after"].items():
        print(f"seed {seed}: Dev TGC {own['tgc']:.1%}, {own['gain']['tgc']:+.1%} in {own['minutes']} minutes")
    for arm, own in sorted(results["ablations"].items(), key=lambda item: item[1]["tgc"]):
        print(f"{arm}: {own['tgc']:.1%}, {own['against_full']['tgc']:+.1%} against the full recipe")
    if any(own["gain"]["tgc"] < LEAST_GAIN or own["minutes"] > MOST_MINUTES for own in results["after"].values()):
        raise SystemExit(f"a seed gained less than {LEAST_GAIN:.0%}, or took more than {MOST_MINUTES} minutes")


if __name__ == "__main__":
    main()
