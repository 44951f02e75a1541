"""What each task may be used for: training, choosing, or neither."""

import logging
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Literal

from replay.errors import BadInput
from replay.protocols import TaskSet

log = logging.getLogger(__name__)

Use = Literal["training", "validation", "held out"]
TRAINED_ON = "Only train, fit and tasks with no split are trained on."
INSIST = "To learn from the others all the same, set include_held_out=true."

_USES: dict[str, Use] = {"train": "training", "fit": "training", "validation": "validation"}
_STRICTEST_FIRST: tuple[Use, ...] = ("held out", "validation", "training")
_USUAL_NAME = re.compile(
    r"(train(ing)?|fit|dev(elopment)?|test(ing)?|val(id(ation)?)?|eval(uation)?|h[eo]ld[-_ ]?out)([-_ .][^/]*|\d*)"
)


def use_of(split: str | None) -> Use | None:
    """None if `split` names no split, as `all` does not."""
    name = (split or "").strip().casefold()
    return None if name in ("", "all") else _USES.get(name, "held out")


def sounds_like_a_split(name: str) -> bool:
    """For a name that may also be that of a data set or of a category."""
    return bool(_USUAL_NAME.fullmatch(name.strip().casefold()))


def uses_of_tasks(tasks: TaskSet) -> dict[str, Use]:
    """By task id. Raises `BadInput` if a scenario is in a training split and in another."""
    return settle_uses(splits_of(tasks), tasks.task_ids(), tasks.scenario)


def splits_of(tasks: TaskSet) -> dict[str, set[str]]:
    """The world's named groups, less those that only select tasks of its splits: unions, categories, repositories."""
    known = tasks.task_ids()
    groups = {name: known.intersection(members) for name, members in tasks.splits().items() if use_of(name)}
    training = {task_id for name in groups if use_of(name) == "training" for task_id in groups[name]}
    learned = {task_id for name in groups if use_of(name) != "held out" for task_id in groups[name]}
    doubtful = {name for name in groups if use_of(name) == "held out" and not learned.isdisjoint(groups[name])}
    placed = {task_id for name in groups.keys() - doubtful for task_id in groups[name]}

    def only_selects(name: str) -> bool:
        members = groups[name]
        if tasks.scenario(min(members)) == name:
            return True
        is_union = bool(training) and members > training
        if sounds_like_a_split(name) and not name.casefold().startswith(("train", "fit")):
            return is_union and members <= placed  # A `test` that overlaps `train` is a mistake, not a category.
        return is_union or members <= placed

    return {name: members for name, members in groups.items() if not (name in doubtful and only_selects(name))}


def settle_uses(
    splits: Mapping[str, Collection[str]], task_ids: Iterable[str], scenario_of: Callable[[str], str]
) -> dict[str, Use]:
    """A task gets the strictest use of any task of its scenario."""
    # A training split may be a union that includes validation, as the starter kit's `train` is.
    choosing = {task_id for name in splits if use_of(name) == "validation" for task_id in splits[name]}
    strictest: dict[str, tuple[Use, str]] = {}
    for use in _STRICTEST_FIRST:
        for name in (name for name in splits if use_of(name) == use):
            for task_id in sorted(set(splits[name]) - (choosing if use == "training" else set())):
                first_use, first = strictest.setdefault(scenario := scenario_of(task_id), (use, name))
                if use == "training" and first_use != use:
                    raise BadInput(
                        f"the scenario {scenario} has tasks in both {name} and {first}, so {first} would not be "
                        "held out. Keep each scenario in one split."
                    )
    return {task_id: strictest.get(scenario_of(task_id), ("training", ""))[0] for task_id in task_ids}


def untrainable_tasks(tasks: TaskSet) -> set[str]:
    return {task_id for task_id, use in uses_of_tasks(tasks).items() if use != "training"}


def training_tasks(tasks: TaskSet, selection: str, *, include_held_out: bool = False) -> list[str]:
    """Those of `selection` that may be trained on."""
    selected = tasks.select(selection)
    if include_held_out:
        return selected
    untrainable = untrainable_tasks(tasks)
    kept = [task_id for task_id in selected if task_id not in untrainable]
    if not kept:
        raise BadInput(f"every task of {selection[:80]} is held out, or is for validation. {TRAINED_ON} {INSIST}")
    if len(kept) < len(selected):
        log.info(
            "Left out: %d task(s) that are held out or for validation (include_held_out).", len(selected) - len(kept)
        )
    return kept
