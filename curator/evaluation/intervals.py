"""95% intervals from a bootstrap over scenarios.

A percentile interval is too narrow with the 13 to 19 scenarios of a Dev split. So the bootstrap gives only
the variance, and the interval is built from it for the number of scenarios that the rows are effectively in.
"""

from collections.abc import Sequence

import numpy as np
import scipy  # Its submodules load on first use.

from curator.evaluation.metrics import Array, Metric, macro, ratios

Interval = tuple[float, float]
RESAMPLES = 2000
_TAIL = 0.025


def draw_scenarios(scenarios: int, seed: int = 0) -> Array:
    """[resample, scenario]: how often each scenario was drawn. One such draw serves every actor and system."""
    rng = np.random.default_rng(seed)
    return rng.multinomial(scenarios, np.full(scenarios, 1 / scenarios), RESAMPLES).astype(np.float64)


class Estimate:
    """The macro metrics of `tallies`, which are [scenario, actor, metric, numerator or denominator].

    `others` are the tallies of further training seeds. The metrics are then the mean over the seeds, and the intervals
    also cover how much the seeds differ. `trials` are, for each metric, how many of the trials repeat no other.
    """

    def __init__(self, tallies: Array, draws: Array, others: Sequence[Array] = (), trials: Array | None = None) -> None:
        each = [tallies, *others]
        self._by_seed = np.stack([macro(ratios(own.sum(0))) for own in each])
        self.values = self._by_seed.mean(0)
        self.resampled = np.mean([macro(ratios(np.tensordot(draws, own, 1))) for own in each], 0)
        counted = np.mean(each, 0)[..., 1]
        self.counted = counted.sum((0, 1))
        self._trials = self.counted if trials is None else trials
        # Each scenario's weight in each metric, from which comes Kish's effective number of scenarios.
        weights = (counted / np.maximum(counted.sum(0), 1)).sum(1)
        self.scenarios = weights.sum(0) ** 2 / np.maximum((weights**2).sum(0), 1e-300)

    def interval(self, index: int, metric: Metric) -> Interval | None:
        """For a rate, Korn and Graubard's interval, which keeps its coverage near 0 and 1."""
        value, scenarios = float(self.values[index]), float(self.scenarios[index])
        reach = _reach(self.resampled[:, index], scenarios, [self._by_seed[:, index]])
        if reach is None or np.isnan(value):
            return None
        if metric.lowest < 0:
            return _around(value, reach, scenarios, metric.lowest, metric.highest)
        # How many independent trials would be as uncertain. Where no scenario differs, each counts as one.
        size = scenarios
        if reach > 1e-12:
            size = min(float(self._trials[index]), value * (1 - value) * (scipy.special.ndtri(1 - _TAIL) / reach) ** 2)
        hits, misses = size * value, size * (1 - value)
        low = float(scipy.special.betaincinv(hits, misses + 1, _TAIL)) if hits > 0 else 0.0
        return low, float(scipy.special.betaincinv(hits + 1, misses, 1 - _TAIL)) if misses > 0 else 1.0

    def interval_of_difference(self, other: "Estimate", index: int, metric: Metric) -> Interval | None:
        """Both must come from the same draws, which is what pairs them."""
        difference, widest = float(self.values[index] - other.values[index]), metric.highest - metric.lowest
        scenarios = float(min(self.scenarios[index], other.scenarios[index]))
        by_seed = [own._by_seed[:, index] for own in (self, other)]
        reach = _reach(self.resampled[:, index] - other.resampled[:, index], scenarios, by_seed)
        if reach is None or np.isnan(difference):
            return None
        return _around(difference, reach, scenarios, -widest, widest)


def mean_interval(values: Sequence[tuple[str, float]], metric: Metric) -> Interval | None:
    """For the plain mean of some values, each given with its scenario."""
    if not values:
        return None
    scenarios, places = np.unique([scenario for scenario, _ in values], return_inverse=True)
    sums = np.stack([np.bincount(places, [value for _, value in values]), np.bincount(places)], -1).astype(float)
    return Estimate(sums[:, None, None], draw_scenarios(len(scenarios))).interval(0, metric)


def chance_of(gains: Sequence[int]) -> float:
    """The exact one-sided p of a sign-flip test, given each scenario's wins less its losses."""
    chances = np.ones(1)  # Of each total of the gains that are positive, if a coin gives each its sign.
    for size in (abs(gain) for gain in gains if gain):
        chances = np.convolve(chances, [0.5, *[0] * (size - 1), 0.5])
    return float(chances[sum(gain for gain in gains if gain > 0) :].sum())


def _around(value: float, reach: float, scenarios: float, lowest: float, highest: float) -> Interval:
    """Scenarios that all show the same effect give no variance, which is no certainty.

    The interval then allows for the opposite effect in as large a share of scenarios as could have been missed. So
    it leaves out zero when a sign test would, from six scenarios on.
    """
    if reach < 1e-12:
        reach = 2 * abs(value) * (1 - _TAIL ** (1 / scenarios))
    return max(value - reach, lowest), min(value + reach, highest)


def _reach(resampled: Array, scenarios: float, by_seed: Sequence[Array]) -> float | None:
    """Half the width of a t interval. With fewer than two scenarios, nothing can be said."""
    if scenarios < 2 - 1e-9 or np.isnan(resampled).all():
        return None
    parts = [(np.nanvar(resampled) * scenarios / (scenarios - 1), scenarios - 1)]
    parts += [(np.var(own, ddof=1) / len(own), len(own) - 1) for own in by_seed if len(own) > 1]
    if not (variance := sum(own for own, _ in parts)):
        return 0.0
    # Welch and Satterthwaite's degrees of freedom for a sum of variances.
    freedom = 1 / sum((own / variance) ** 2 / degrees for own, degrees in parts)
    return float(scipy.special.stdtrit(freedom, 1 - _TAIL) * np.sqrt(variance))
