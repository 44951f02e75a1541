"""How often the report's 95% intervals hold the truth, in simulation: python -m benchmarks.coverage"""

import argparse
from collections import defaultdict

import numpy as np

from curator.evaluation.intervals import Estimate, draw_scenarios
from curator.evaluation.metrics import METRICS, Array, macro, ratios

ROWS_PER_ACTOR = (7.0, 5.0, 3.0)


def simulate(rng: np.random.Generator, scenarios: int) -> Array:
    """Tallies of two systems, as [system, scenario, actor, metric, 2].

    Scenarios differ in size about tenfold. Each has its own difficulty and its own benefit from each system's
    hints, which all its rows share across actors. The systems share BASE, and a row's seeds share its luck.
    """
    sizes = rng.poisson(rng.lognormal(0, 0.6, (scenarios, 1)) * ROWS_PER_ACTOR)
    sizes[:, 0] += 1
    scenario, actor = (np.repeat(index.ravel(), sizes.ravel()) for index in np.indices(sizes.shape))
    ease = rng.normal(-1.5, 1.0, scenarios)[scenario] + 0.4 * actor + rng.normal(0, 0.8, len(actor))
    common = rng.normal(0, 0.6, scenarios)

    def passes(logits: Array) -> Array:
        return (rng.random((len(logits), 3)) < 1 / (1 + np.exp(-logits[:, None]))).sum(1).astype(float)

    base, tallies = passes(ease), np.zeros((2, scenarios, len(ROWS_PER_ACTOR), len(METRICS), 2))
    for system, benefit in enumerate((0.3, 1.5)):
        hint = passes(ease + (benefit + common + rng.normal(0, 0.5, scenarios))[scenario])
        u = 1.125 * (hint - base) / 3
        numerators = np.stack([hint > 0, base > 0, hint, u, u < 0], 1)
        np.add.at(tallies[system, ..., 0], (scenario, actor), numerators)
        np.add.at(tallies[system, ..., 1], (scenario, actor), [1, 1, 3, 1, 1])
    return tallies


def coverage(trials: int, seed: int = 0) -> dict[str, dict[str, float]]:
    """By quantity, the share of trials that our interval covers, and that a plain percentile interval does."""
    rng = np.random.default_rng(seed)
    truth = macro(ratios(simulate(rng, 100_000).sum(1)))
    draws = {count: draw_scenarios(count) for count in range(13, 20)}
    hits: dict[str, list[tuple[bool, bool]]] = defaultdict(list)

    def score(name: str, true: float, interval: tuple[float, float] | None, resampled: Array) -> None:
        low, high = np.percentile(resampled, [2.5, 97.5])
        hits[name].append((interval is not None and interval[0] <= true <= interval[1], low <= true <= high))

    for _ in range(trials):
        count = int(rng.integers(13, 20))
        weak, strong = (Estimate(tallies, draws[count]) for tallies in simulate(rng, count))
        for index, metric in enumerate(METRICS):
            score(metric.title, truth[1, index], strong.interval(index, metric), strong.resampled[:, index])
            if metric.key != "base_at_3":  # BASE is shared, so this difference is always zero.
                interval = strong.interval_of_difference(weak, index, metric)
                gaps = strong.resampled[:, index] - weak.resampled[:, index]
                score(f"difference in {metric.title}", truth[1, index] - truth[0, index], interval, gaps)
    return {name: dict(zip(("ours", "percentile"), np.mean(found, 0), strict=True)) for name, found in hits.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    for name, shares in coverage(parser.parse_args().trials).items():
        print(f"{name:28} ours {shares['ours']:.1%}   percentile {shares['percentile']:.1%}")


if __name__ == "__main__":
    main()
