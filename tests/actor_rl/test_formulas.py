import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from actor_rl.advantages import group_advantages
from actor_rl.canopy import Rollout, experiences
from actor_rl.coverage import estimate_pass_rates, signal_probability, smallest_group
from actor_rl.goal_completion import tally_scenarios
from actor_rl.trainer.loop import batch_of
from replay.records import Verdict, scenario_of


def rollout(passed, score):
    return Rollout([], Verdict(passed=passed, score=score))


def test_advantages_use_the_sample_deviation():
    assert group_advantages([1, 0, 0, 0]) == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)
    assert group_advantages([1, 1]) == [0, 0] and group_advantages([1, None]) == [0, None]


@given(st.lists(st.booleans(), max_size=9), st.integers(0, 9))
def test_a_quarantined_episode_changes_no_advantage(passes, place):
    group = [rollout(passed, 0.5) for passed in passes]
    assert experiences([*group[:place], Rollout([], None), *group[place:]]) == experiences(group)


def test_only_the_dense_reward_sees_partial_credit():
    group = [rollout(False, score) for score in (0.25, 0.5, 0.75)]
    assert [one.advantage for one in experiences(group)] == [0, 0, 0]
    assert [one.advantage for one in experiences(group, dense=True)] == pytest.approx([-1, 0, 1], abs=1e-4)


def test_signal_and_the_group_that_gives_it():
    assert [signal_probability(0.05, n) for n in (8, 32)] == pytest.approx([0.33658, 0.80629], abs=1e-5)
    assert smallest_group([0.05], 0.8) == 32 and smallest_group([0.5], 0.75) == 3
    assert smallest_group([0.5, 0, 1], 0.4) is None
    assert estimate_pass_rates({"a": [True] * 3, "b": [False] * 3}) == {"a": 0.875, "b": 0.125}
    assert estimate_pass_rates({"a": [False] * 3}) == {"a": 0}


def test_task_and_scenario_completion():
    passes = {"a_1": [True, True], "a_2": [True, False], "b_1": [True, False], "b_2": [False, True]}
    passes |= {"c_1": [None, False], "c_2": [True, None], "d_1": [None, None]}
    assert np.array(tally_scenarios(passes, scenario_of)).sum(0).tolist() == [[3.5, 6], [0.5, 2], [5, 6], [2, 3]]


def test_an_epoch_has_each_task_once():
    seen = [item for step in range(1, 8) for item in batch_of(range(7), 2, 0, step)]
    assert sorted(seen[:7]) == sorted(seen[7:]) == list(range(7)) and seen[:7] != seen[7:]
    assert sorted(batch_of(range(7), 0, 0, 3)) == sorted(batch_of(range(7), 99, 0, 3)) == list(range(7))


@pytest.mark.parametrize("count", [24, 26])
def test_batches_are_of_one_kind_and_the_kinds_take_turns(count):
    def batches(kinds):
        return [batch_of(range(count), 4, 0, step, kinds) for step in range(1, 14)]

    assert batches([0] * count) == batches(range(count)) == batches(())
    own = batches([item % 2 for item in range(count)])
    seen, kinds = [item for batch in own for item in batch], [{item % 2 for item in batch} for batch in own]
    assert sorted(seen[:count]) == sorted(seen[count : 2 * count]) == list(range(count))
    assert kinds.count({0, 1}) <= (3 if count % 4 else 0) and {0} in kinds[:4] and {1} in kinds[:4]
