"""A task's scenario is the first letter of its id."""

from types import SimpleNamespace

import pytest

from replay.errors import BadInput
from replay.worlds.splits import training_tasks, uses_of_tasks

IDS = ["a1", "a2", "b1", "c1", "d1"]


def world(**groups):
    splits = {name: members.split() for name, members in groups.items()} | {"all": IDS}
    return SimpleNamespace(
        task_ids=lambda: set(IDS), splits=lambda: splits, scenario=lambda task_id: task_id[0], select=splits.get
    )


@pytest.mark.parametrize(
    ("groups", "trained"),
    [
        ({}, "a1 a2 b1 c1 d1"),
        ({"Train": "a1 a2", "val": "b1", "blind": "c1"}, "a1 a2 d1"),
        ({"fit": "b1", "validation": "c1", "train": "b1 c1", "train_hard": "d1"}, "a1 a2 b1"),
        ({"dev": "a1"}, "b1 c1 d1"),
        ({"train": "a1 a2 b1", "dev": "c1", "hard": "a1 c1"}, "a1 a2 b1 d1"),
        ({"train": "a1 a2", "dev": "b1", "dev_and_train": "a1 a2 b1", "everything": "a1 a2 b1 c1"}, "a1 a2 c1 d1"),
        ({"train": "a1 a2", "a": "a1 a2", "dev": "b1", "b": "b1"}, "a1 a2 c1 d1"),
    ],
)
def test_only_train_fit_and_tasks_with_no_split_are_trained_on(groups, trained):
    assert training_tasks(world(**groups), "all") == trained.split()


@pytest.mark.parametrize(
    "groups",
    [
        {"train": "a1", "blind": "a2"},
        {"fit": "a1", "validation": "a2"},
        {"train": "a1 a2 b1", "test": "a1 a2"},
        {"train": "a1 a2", "test": "a1 a2"},
        {"train": "a1 a2 b1", "blind": "a1 c1"},
    ],
)
def test_a_scenario_on_both_sides_is_an_error(groups):
    with pytest.raises(BadInput, match="the scenario a has tasks in both"):
        uses_of_tasks(world(**groups))


def test_a_held_out_selection_is_refused_unless_the_user_insists():
    with pytest.raises(BadInput, match="every task of eval is held out"):
        training_tasks(world(eval="b1"), "eval")
    assert training_tasks(world(eval="b1"), "eval", include_held_out=True) == ["b1"]
