"""Two versions of an agent, paired by task: how much better the new one is, and whether chance explains that."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from statistics import fmean

from actor_rl.goal_completion import Passes
from curator.evaluation.actors import Figures, by_tier, scores_of, tgc_difference
from curator.evaluation.intervals import chance_of
from replay.branching.utility import exceeds

CLEAR = 0.04
"""A change is clear if an unchanged agent shows one as large, in that direction, no more often than this."""
FEWEST_SCENARIOS = 5
"""With n scenarios that changed, the chance is at least 2 ** -n. So no change is clear in fewer than five."""
COLLAPSE = 0.5
"""A fall of more than this fails the gate, however few the tasks are."""

Judged = Mapping[str, list[bool]]
"""By task, whether each episode that has a verdict passed."""


def compare_passes(
    old: Passes, new: Passes, scenario: Callable[[str], str], tiers: Mapping[str, int] | None = None
) -> Figures:
    """On the tasks that both have a verdict for. In the figures, `a` is the old one and `b` the new one."""
    task_ids = sorted(task for task in old if _judged(old, task) and _judged(new, task))
    a, b = ({task: _judged(side, task) for task in task_ids} for side in (old, new))

    def figures(chosen: Collection[str]) -> Figures:
        before, after = ({task: side[task] for task in chosen} for side in (a, b))
        scores = {"a": scores_of(before, scenario), "b": scores_of(after, scenario)}
        return scores | {"difference": tgc_difference(after, before, scenario)}

    nothing = {"tgc": None, "tasks": 0}
    overall = figures(task_ids) if task_ids else {"a": nothing, "b": nothing, "difference": None}
    change = {task: fmean(b[task]) - fmean(a[task]) for task in task_ids}
    moved = sorted((task for task in task_ids if change[task]), key=lambda task: -change[task])
    return overall | {
        **weigh_change(a, b, scenario),
        "fixed": [task for task in task_ids if all(b[task]) and not all(a[task])],
        "regressed": sorted((task for task in task_ids if change[task] < 0), key=change.__getitem__),
        "still_failing": [task for task in task_ids if not all(b[task]) and change[task] >= 0],
        "changed": [_counts(task, a[task], b[task]) for task in moved],
        "by_difficulty": {tier: figures(own) for tier, own in by_tier(a, tiers).items()} if tiers else {},
        "unpaired": sum(len(old[task]) - min(len(_judged(old, task)), len(_judged(new, task))) for task in old),
    }


def weigh_change(old: Judged, new: Judged, scenario: Callable[[str], str]) -> Figures:
    """A sign-flip test: which is clearly `better`, if either, and whether the new one has `fallen` for the gate.

    A scenario's episodes are alike, and may be one episode repeated, so it gives one value: its wins less its losses.
    Both sides give equally many episodes of a task, since only then is an unchanged agent as likely to gain as to lose.
    """
    gains = Counter[str]()
    for task in old:
        gains[scenario(task)] += sum(after - before for before, after in zip(old[task], new[task], strict=False))
    chance = {"worse": chance_of([-gain for gain in gains.values()]), "better": chance_of([*gains.values()])}
    change = fmean([fmean(new[task]) - fmean(old[task]) for task in old] or [0])
    is_worse = change < 0 and chance["worse"] <= CLEAR
    is_better = change > 0 and chance["better"] <= CLEAR
    return {
        "scenarios": len(gains),
        "chance": chance,
        "better": "a" if is_worse else "b" if is_better else None,
        "fallen": is_worse or exceeds(-change, COLLAPSE),
    }


def _judged(passes: Passes, task_id: str) -> list[bool]:
    return [passed for passed in passes.get(task_id, ()) if passed is not None]


def _counts(task_id: str, old: list[bool], new: list[bool]) -> Figures:
    counts = {"task_id": task_id, "a": sum(old), "b": sum(new), "episodes": len(new)}
    return counts if len(old) == len(new) else counts | {"a_episodes": len(old)}
