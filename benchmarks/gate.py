"""How often `curator compare --fail-if-worse` fails, by how far the agent has fallen: python -m benchmarks.gate

The gate's rule is the command's own. The agents are simulated. docs/reference/results.md has the method.
"""

import random
from typing import NamedTuple

from benchmarks.study import write_results
from curator.evaluation.comparison import weigh_change

RESULTS = "results/actor/gate.json"
TASKS, COMPARISONS, POWER = 50, 2000, 0.8
_BETA = (1.4, 0.6)
"""A scenario's chance of passing is drawn from this. Its mean is 70%, and many scenarios nearly always pass."""
_MEAN = _BETA[0] / sum(_BETA)


class Suite(NamedTuple):
    old_episodes: int
    new_episodes: int
    tasks_per_scenario: int = 1
    repeats: bool = False
    """Whether all of a scenario's episodes in a run are one episode, as at temperature 0. The two runs still differ."""


SUITES = [Suite(1, 1), Suite(4, 4), Suite(1, 4), Suite(4, 4, 5), Suite(4, 4, repeats=True)]


def gate_fails(suite: Suite, fall: float, seed: int) -> bool:
    """Every task loses the same share of its passes, so that the pass rate is expected to drop by `fall`."""
    rng = random.Random(seed)
    scenarios = {str(task): str(task // suite.tasks_per_scenario) for task in range(TASKS)}
    chances = {name: rng.betavariate(*_BETA) for name in dict.fromkeys(scenarios.values())}

    def play(episodes: int, kept: float) -> dict[str, list[bool]]:
        luck = {name: rng.random() for name in chances}
        return {
            task: [(luck[name] if suite.repeats else rng.random()) < kept * chances[name] for _ in range(episodes)]
            for task, name in scenarios.items()
        }

    old, new = play(suite.old_episodes, 1), play(suite.new_episodes, 1 - fall / _MEAN)
    return bool(weigh_change(old, new, scenarios.__getitem__)["fallen"])


def share_failed(suite: Suite, points: int, comparisons: int) -> float:
    return sum(gate_fails(suite, points / 100, seed) for seed in range(comparisons)) / comparisons


def measure(suite: Suite) -> dict[str, float]:
    """The smallest fall, in whole points, that is caught often enough is found by bisection."""
    missed, caught = 0, 32
    while caught - missed > 1:
        points = (missed + caught) // 2
        missed, caught = (missed, points) if share_failed(suite, points, COMPARISONS) >= POWER else (points, caught)
    return {
        "unchanged agents failed": share_failed(suite, 0, COMPARISONS),
        "points": caught,
        "caught": share_failed(suite, caught, COMPARISONS),
    }


if __name__ == "__main__":
    figures = []
    for suite in SUITES:
        figures.append({"tasks": TASKS, **suite._asdict(), **measure(suite)})
        print(figures[-1], flush=True)
    write_results(RESULTS, "simulation", figures)
