from contextlib import nullcontext

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from curator.training.scoring import RepairScorer, Trial
from curator.training.sorting import Sorter
from replay.branching.utility import exceeds
from replay.protocols import Task
from replay.records import Branch, Message, Repair, Step, Trajectory, Verdict

SORTER = Sorter(seed=0, meaningful=0.5, most=1)
FAILURE = Trajectory(
    id="t",
    task_id="task",
    actor="a",
    messages=[Message(role="user", content="Do it.")],
    steps=[Step(reply="", code="x", output="")] * 3,
    verdict=Verdict(passed=False, score=0),
)


class Table:
    """A replayer whose branches have the scores that `score` gives for a step, a seed and a hint."""

    def __init__(self, score):
        self.score, self.played, self.engine = score, [], self

    def task(self, task_id):
        return Task(task_id, "")

    def checkpoint(self, trajectory, step_id):
        return nullcontext()

    async def branch(self, trajectory, step_id, seed, hint):
        self.played.append((step_id, seed, hint))
        q = self.score(step_id, seed, hint)
        ended = {"fault": "lost", "verdict": None} if q is None else {"verdict": Verdict(passed=q == 1, score=q)}
        return Branch(trajectory_id="t", identity="i", step_id=step_id, seed=seed, hint=hint, steps=[], **ended)


async def sort(score, hints, **options):
    scorer = RepairScorer(table := Table(score), **options)
    repairs = [Repair(step_id=step_id, repair_hint=hint) for step_id, hint in hints]
    return await SORTER.sort(Trial(scorer, FAILURE), repairs), table.played, scorer.faults


async def test_stopping_early_finds_the_same_labels_with_fewer_branches():
    arguments = (lambda step_id, seed, hint: int(hint == "Good.")), [(1, "Bad."), (1, "Good."), (2, "Late.")]
    (full, every, _), (quick, few, _) = await sort(*arguments), await sort(*arguments, early_stop=True)
    assert quick.examples == full.examples and quick.preferences == full.preferences
    assert [pair.rejected.repair_hint for pair in quick.preferences] == ["Bad.", "Late."]
    # The good repair needs five branches, and then two fresh pairs. Each rival needs a pair, but one shares its BASE.
    assert (len(every), len(few)) == (21, 12) and len(set(few)) == len(few)


async def test_one_baseline_labels_a_failure_that_rewinding_alone_would_mend():
    arguments = (lambda step_id, seed, hint: int(hint != "Bad.")), [(1, "Good."), (1, "Bad.")]
    assert (await sort(*arguments))[0].examples == []
    found, played, _ = await sort(*arguments, baseline="failure")
    assert [(e.repair.repair_hint, e.utility) for e in found.examples] == [("Good.", 1.25)]
    assert [pair.rejected.repair_hint for pair in found.preferences] == ["Bad."] and all(key[2] for key in played)


@pytest.mark.parametrize("early_stop", [False, True])
async def test_a_lost_branch_makes_a_repair_neither_an_example_nor_a_rival(early_stop):
    score = {"Good.": 1, "Lost.": None, None: 0}.get
    found, _, faults = await sort(lambda *key: score(key[2]), [(1, "Lost."), (1, "Good.")], early_stop=early_stop)
    assert (len(found.examples), found.preferences, faults) == (1, [], ["lost"])


async def test_grpo_scores_a_repair_whose_first_hint_fails_on_that_seed_alone():
    table = Table(lambda step_id, seed, hint: int(hint == "Good."))
    scorer = RepairScorer(table, early_stop=True)
    assert await scorer.reward(FAILURE, Repair(step_id=1, repair_hint="Bad."), [1, 2, 3]) == 0
    assert table.played == [(1, 1, "Bad."), (1, 1, None)]
    assert await scorer.reward(FAILURE, Repair(step_id=1, repair_hint="Good."), [1, 2, 3]) == 1.25


@settings(max_examples=150)
@given(st.lists(st.sampled_from([0, 0.5, 1]), min_size=6, max_size=6), st.sampled_from([0, 0.5]))
async def test_a_decision_is_the_one_that_every_branch_would_give(scores, threshold):
    repair = Repair(step_id=1, repair_hint="Try.")
    quick, full = (Trial(RepairScorer(Table(lambda _, s, hint: scores[2 * s + bool(hint)])), FAILURE) for _ in "ab")
    whole = await full.score(repair, range(3))
    assert await quick.decide(repair, range(3), threshold) == exceeds(whole.reward, threshold)


async def test_with_one_seed_a_repair_is_still_confirmed_under_another():
    sorter, repair = Sorter(seed=0, meaningful=0.5, most=1, count=1), Repair(step_id=1, repair_hint="Good.")
    steady, lucky = Table(lambda _, seed, hint: bool(hint)), Table(lambda _, s, hint: bool(hint) and s in sorter.seeds)
    found = [await sorter.sort(Trial(RepairScorer(own, early_stop=True), FAILURE), [repair]) for own in (steady, lucky)]
    assert [len(own.examples) for own in found] == [1, 0] and len(steady.played) == 4
