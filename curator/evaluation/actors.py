"""Figures from an actor's episodes, for `curator actor eval` and `curator actor plan`.

TGC is the share of tasks that it passes, and SGC the share of scenarios in which it passes every task.
"""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from actor_rl.coverage import coverage, estimate_pass_rates, smallest_group
from actor_rl.goal_completion import SCORES, Passes, tally_scenarios
from actor_rl.recipe import CanopyConfig
from curator.evaluation.intervals import Estimate, draw_scenarios
from curator.evaluation.metrics import Metric
from curator.repair.repeats import count_repeats
from replay.errors import Fatal
from replay.protocols import TaskSet
from replay.records import Trajectory

Figures = dict[str, Any]
GROUP_SIZES = (4, 8, 16, 32, 64)


def passes_of(trajectories: Iterable[Trajectory]) -> Passes:
    passes = defaultdict(list)
    for trajectory in trajectories:
        passes[trajectory.task_id].append(trajectory.verdict.passed if trajectory.verdict else None)
    return dict(passes)


def by_tier(passes: Passes, tiers: Mapping[str, int]) -> dict[str, Passes]:
    found = sorted({tiers[task_id] for task_id in passes})
    return {str(tier): {task: own for task, own in passes.items() if tiers[task] == tier} for tier in found}


def _estimate(passes: Passes, scenario: Callable[[str], str]) -> Estimate:
    tallies = np.array(tally_scenarios(passes, scenario), dtype=np.float64)[:, None]
    return Estimate(tallies, draw_scenarios(len(tallies)))


def scores_of(passes: Passes, scenario: Callable[[str], str]) -> Figures:
    estimate = _estimate(passes, scenario)
    known = {key: index for index, key in enumerate(SCORES) if estimate.counted[index]}
    return {
        **{key: float(estimate.values[known[key]]) if key in known else None for key in SCORES},
        "intervals": {key: estimate.interval(index, Metric(key, key)) for key, index in known.items()},
        "tasks": len(passes),
        "quarantined": sum(list(episodes).count(None) for episodes in passes.values()),
    }


def completion_scores(passes: Passes, tasks: TaskSet) -> Figures:
    tiers = by_tier(passes, {task_id: tasks.difficulty(task_id) for task_id in passes})
    by_difficulty = {tier: scores_of(own, tasks.scenario) for tier, own in tiers.items()}
    return scores_of(passes, tasks.scenario) | {"by_difficulty": by_difficulty}


def tgc_difference(passes: Passes, other: Passes, scenario: Callable[[str], str]) -> Figures:
    """The TGC of `passes` minus that of `other`, with an interval. Both must cover the same tasks."""
    ours, theirs = _estimate(passes, scenario), _estimate(other, scenario)
    interval = ours.interval_of_difference(theirs, 0, Metric("tgc", "TGC"))
    return {"tgc": float(ours.values[0] - theirs.values[0]), "interval": interval}


def _observed_rates(passes: Mapping[str, Sequence[bool]]) -> dict[str, float]:
    return {task_id: statistics.fmean(episodes) for task_id, episodes in passes.items()}


def plan_training(pilot: list[Trajectory], tiers: Mapping[str, int], config: CanopyConfig) -> Figures:
    """From pilot episodes, the smallest group size that mostly holds both a pass and a fail, and what it would cost."""
    judged = [trajectory for trajectory in pilot if trajectory.verdict]
    if not judged:
        raise Fatal(f"no episode of the pilot was judged. The first fault: {pilot[0].fault}")
    passes, train, target = passes_of(judged), config.train, config.plan.coverage
    tier_passes = by_tier(passes, tiers)
    repeats = count_repeats(judged)
    # An actor that only repeats itself has no rare pass that the pilot could have missed.
    estimate = _observed_rates if 0 < repeats == len(judged) - len(passes) else estimate_pass_rates
    tier_rates = {
        tier: estimate({task: list(map(bool, episodes)) for task, episodes in own.items()})
        for tier, own in tier_passes.items()
    }
    rates = {task_id: rate for own in tier_rates.values() for task_id, rate in own.items()}
    written = statistics.fmean(sum(step.tokens for step in trajectory.steps) for trajectory in judged)
    length = statistics.fmean(sum(step.prompt_tokens + step.tokens for step in t.steps[-1:]) for t in judged)

    def describe(own: Mapping[str, float]) -> Figures:
        values = list(own.values())
        return {
            "tasks": len(own),
            "pass_rate": statistics.fmean(values),
            "never_passed": sum(not any(passes[task_id]) for task_id in own),
            "psig": {str(size): coverage(values, size) for size in sorted({*GROUP_SIZES, train.group_size})},
            "group_size": smallest_group(values, target),
        }

    def cost(size: int) -> Figures:
        episodes = size * (min(train.tasks_per_step, len(tiers)) or len(tiers))
        total = episodes * train.steps
        tokens = {"sampled_tokens": round(total * written), "trained_tokens": round(total * length)}
        return {"group_size": size, "episodes_per_step": episodes, "episodes": total, **tokens}

    overall = describe(rates)
    return overall | {
        "quarantined": len(pilot) - len(judged),
        "repeats": repeats,
        "coverage": target,
        "tiers": {tier: describe(own) for tier, own in tier_rates.items()},
        "cost": overall["group_size"] and cost(overall["group_size"]),
        "configured_cost": cost(train.group_size),
        "pass_rates": rates,
    }


def percent(value: float | None, interval: tuple[float, float] | None = None) -> str:
    if value is None:
        return "none"
    return f"{100 * value:z.1f}" + (f" [{100 * interval[0]:.1f}, {100 * interval[1]:.1f}]" if interval else "")
