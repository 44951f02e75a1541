"""What a curator does for RL that starves: python -m benchmarks.guided [--tune]

Running this again continues it. docs/reference/results.md has the method.
"""

import asyncio
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from actor_rl.trainer.metrics_log import Metrics
from benchmarks.study import SEEDS, Study, arguments, open_study, read_results, tgc, write_results
from curator.commands.actor import train_actor
from curator.plan.configs import plan_canopy
from curator.plan.resolver import STARTER_ACTOR
from curator.training.recipes import ActorConfig
from replay.files import digest

RESULTS, PLOT = "results/actor/guided.json", Path("results/actor/guided.png")
Changes = dict[str, object]
ARMS: dict[str, tuple[str, Changes]] = {
    "starved": ("starved", {}),
    "guided": ("guided", {}),
    "no hint": ("guided", {"guide.hint": False}),
    "larger groups": ("starved", {"train.group_size": 8}),
}


class Tuning(NamedTuple):
    episodes_per_step: int
    updates: int
    learning_rate: float


GRID = [Tuning(*batch, rate) for batch in ((8, 1), (8, 2), (16, 2)) for rate in (3e-4, 6e-4, 1.2e-3)]
TUNING_SEEDS = (1, 2)


def chosen(arm: str) -> Tuning:
    """The best of the grid on validation."""
    best = max((own for own in read_results(RESULTS)["on validation"] if own["arm"] == arm), key=lambda own: own["tgc"])
    return Tuning(*(best[key] for key in Tuning._fields))


def tuned(study: Study, arm: str, tuning: Tuning) -> Changes:
    """Every tuning plays as many episodes as the arm's config does."""
    config, own = ARMS[arm]
    train = study.job(config).chosen.read(ActorConfig).train
    group = study.job(config, **own).chosen.read(ActorConfig).train.group_size
    return {
        "train.steps": train.steps * train.tasks_per_step * train.group_size // tuning.episodes_per_step,
        "train.tasks_per_step": tuning.episodes_per_step // group,
        "train.updates": tuning.updates,
        "train.learning_rate": tuning.learning_rate,
    }


async def train(study: Study, arm: str, seed: int, tuning: Tuning) -> tuple[Path, list[Metrics]]:
    config, own = ARMS[arm]
    changes = own | tuned(study, arm, tuning) | {"seed": seed}
    settings = study.job(config, **changes).chosen.read(ActorConfig)
    out = study.work / digest(settings.model_dump(mode="json", include={"seed", "train", "guide"}))[:8]
    steps = settings.train.steps
    kept = {"train.keep_steps": [steps // 2], "train.checkpoint_steps": steps}
    return out, await train_actor(plan_canopy(study.choices(config, out=str(out), **changes | kept)), study.session)


async def tune(study: Study) -> None:
    tried = []
    for arm in ARMS:
        for tuning in GRID:
            runs = [await train(study, arm, seed, tuning) for seed in TUNING_SEEDS]
            scores = [tgc(await study.passes(out / "final", "validation")) for out, _ in runs]
            tokens = [lines[-1]["tokens_total"] for _, lines in runs]
            tried.append({"arm": arm, **tuning._asdict(), "tokens_total": tokens, "tgc": statistics.fmean(scores)})
            print(tried[-1], flush=True)
    write_results(RESULTS, "on validation", tried)


async def measure(study: Study) -> dict[str, Any]:
    before = [await study.passes(STARTER_ACTOR, "dev", seed=seed) for seed in SEEDS]
    arms, after = dict[str, Any](), {}
    for arm in ARMS:
        runs, after[arm] = [], []
        for seed, start in zip(SEEDS, before, strict=True):
            out, lines = await train(study, arm, seed, chosen(arm))
            half = len(lines) // 2
            middle, end = [await study.passes(out / own, "dev", seed=seed) for own in (f"steps/{half}", "final")]
            after[arm].append(end)
            runs.append(
                {
                    "seed": seed,
                    "all_fail_at_first": statistics.fmean(line["all_fail"] for line in lines[:5]),
                    "minutes": round(sum(line["seconds"] for line in lines) / 60, 1),
                    "tokens_total": [0, lines[half - 1]["tokens_total"], lines[-1]["tokens_total"]],
                    "tgc": [tgc(start), tgc(middle), tgc(end)],
                }
            )
            print(arm, runs[-1], flush=True)
        arms[arm] = {"runs": runs, "against before": study.compare(before, after[arm])}
        arms[arm] |= {"against starved": study.compare(after["starved"], after[arm])} if arm != "starved" else {}
        write_results(RESULTS, "on Dev", arms)
    return arms


def plot(arms: dict[str, Any]) -> None:
    figure = Figure(figsize=(6.5, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="tokens that actor and curator generated (thousands)", ylabel="Dev TGC (%)")
    for number, (arm, own) in enumerate(arms.items()):
        curves = [([n / 1000 for n in run["tokens_total"]], [100 * n for n in run["tgc"]]) for run in own["runs"]]
        means = ([*map(statistics.fmean, zip(*side, strict=True))] for side in zip(*curves, strict=True))
        axes.plot(*means, "o-", color=f"C{number}", label=arm)
        for curve in curves:
            axes.plot(*curve, ".", color=f"C{number}", alpha=0.4)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, title="mean, and each seed")
    figure.savefig(PLOT, dpi=100, metadata={"Software": None})


async def main() -> None:
    given = arguments(__doc__, "guided")
    async with open_study(given.work) as study:
        await tune(study) if given.tune else plot(await measure(study))


if __name__ == "__main__":
    asyncio.run(main())
