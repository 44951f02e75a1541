"""Figures from an actor's episodes, for `curator actor eval` and `curator actor plan`.

TGC is the share of tasks that it passes, and SGC the share of scenarios in which it passes every task.
"""

import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from actor_rl.coverage import coverage, estimate_pass_rates, smallest_group
from actor_rl.goal_completion import SCORES, Passes, tally_scenarios
from actor_rl.recipe import CanopyConfig
from curator.evaluation.intervals import Estimate, draw_scenarios
from curator.evaluation.metrics import Metric
from curator.repair.repeats import count_repeats
from replay.branching.utility import exceeds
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


def _by_tier(passes: Passes, tiers: Mapping[str, int]) -> dict[str, Passes]:
    found = sorted({tiers[task_id] for task_id in passes})
    return {str(tier): {task: own for task, own in passes.items() if tiers[task] == tier} for tier in found}


def _estimate(passes: Passes, tasks: TaskSet) -> Estimate:
    tallies = np.array(tally_scenarios(passes, tasks.scenario), dtype=np.float64)[:, None]
    return Estimate(tallies, draw_scenarios(len(tallies)))


def _scores(passes: Passes, tasks: TaskSet) -> Figures:
    estimate = _estimate(passes, tasks)
    known = {key: index for index, key in enumerate(SCORES) if estimate.counted[index]}
    return {
        **{key: float(estimate.values[known[key]]) if key in known else None for key in SCORES},
        "intervals": {key: estimate.interval(index, Metric(key, key)) for key, index in known.items()},
        "tasks": len(passes),
        "quarantined": _count_quarantined(passes),
    }


def _count_quarantined(passes: Passes) -> int:
    return sum(list(episodes).count(None) for episodes in passes.values())


def completion_scores(passes: Passes, tasks: TaskSet) -> Figures:
    tiers = _by_tier(passes, {task_id: tasks.difficulty(task_id) for task_id in passes})
    return _scores(passes, tasks) | {"by_difficulty": {tier: _scores(own, tasks) for tier, own in tiers.items()}}


def tgc_difference(passes: Passes, other: Passes, tasks: TaskSet) -> Figures:
    """The TGC of `passes` minus that of `other`, with an interval. Both must cover the same tasks."""
    ours, theirs = _estimate(passes, tasks), _estimate(other, tasks)
    interval = ours.interval_of_difference(theirs, 0, Metric("tgc", "TGC"))
    return {"tgc": float(ours.values[0] - theirs.values[0]), "interval": interval}


def compare_passes(first: Passes, second: Passes, tasks: TaskSet) -> Figures:
    """`second` against `first`, whose episodes pair up. A pair counts only if both of its episodes were judged."""
    pairs = {
        task: [pair for pair in zip(own, second[task], strict=True) if None not in pair] for task, own in first.items()
    }
    a, b = ({task: [pair[side] for pair in own] for task, own in pairs.items() if own} for side in (0, 1))
    if not a:
        raise Fatal("no task was judged for both actors, so they cannot be compared. Run the command again.")

    def figures(chosen: Collection[str]) -> Figures:
        before, after = ({task: side[task] for task in chosen if task in side} for side in (a, b))
        scores = {"a": _scores(before, tasks), "b": _scores(after, tasks)}
        for side, passes in zip("ab", (first, second), strict=True):
            scores[side]["quarantined"] = _count_quarantined({task: passes[task] for task in chosen})
        return scores | {"difference": tgc_difference(after, before, tasks)}

    counts = {task: {"a": a[task].count(True), "b": b[task].count(True), "episodes": len(a[task])} for task in a}
    losses = sorted((own["a"] - own["b"], task) for task, own in counts.items())
    tiers = _by_tier(first, {task: tasks.difficulty(task) for task in first})
    overall = figures(first)
    low, high = overall["difference"]["interval"] or (0, 0)
    return overall | {
        "better": "b" if exceeds(low, 0) else "a" if exceeds(-high, 0) else None,
        "by_difficulty": {tier: figures(own) for tier, own in tiers.items() if own.keys() & a.keys()},
        "changed": [{"task_id": task, **counts[task]} for loss, task in losses if loss],
        "unpaired": sum(len(first[task]) - len(own) for task, own in pairs.items()),
    }


def _observed_rates(passes: Mapping[str, Sequence[bool]]) -> dict[str, float]:
    return {task_id: statistics.fmean(episodes) for task_id, episodes in passes.items()}


def plan_training(pilot: list[Trajectory], tiers: Mapping[str, int], config: CanopyConfig) -> Figures:
    """From pilot episodes, the smallest group size that mostly holds both a pass and a fail, and what it would cost."""
    judged = [trajectory for trajectory in pilot if trajectory.verdict]
    if not judged:
        raise Fatal(f"no episode of the pilot was judged. The first fault: {pilot[0].fault}")
    passes, train, target = passes_of(judged), config.train, config.plan.coverage
    tier_passes = _by_tier(passes, tiers)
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
