"""Repair-guided RL on the starter actor."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from actor_rl.trainer.policy_gradient import Learner, hint_weights
from benchmarks.rig import serve_chat
from curator.commands.actor import train_actor
from curator.curators.plugins import OwnCurator
from curator.starter.teacher import ScriptedTeacher
from replay.errors import BadInput, Fault
from replay.files import bundled
from replay.records import Repair

TASKS = {"train.tasks": "notes-06_1,notes-08_1,alarms-12_1,alarms-12_2", "train.min_difficulty": 0}
TASKS |= {"include_held_out": True}  # alarms-12 is a validation scenario.
SMALL = TASKS | {"train.tasks_per_step": 4, "train.group_size": 2, "train.steps": 1, "guide.branches": 3}


def test_a_tokens_weight_is_its_importance_ratio_from_the_floor_to_1():
    unhinted, hinted = torch.tensor([0.9, 0.6, 0.01]).log(), torch.tensor([0.3, 0.8, 0.9]).log()
    assert hint_weights(unhinted, hinted, torch.tensor(0.5)).tolist() == pytest.approx([1, 0.75, 0.5])


async def test_the_actor_learns_from_hinted_branches_without_the_hint_or_the_prefix(job, tmp_path, monkeypatch):
    batches, learn = [], Learner.learn
    monkeypatch.setattr(Learner, "learn", lambda self, own, step: batches.append(own) or learn(self, own, step))
    (line,) = await train_actor(*job("guided", tmp_path / "a", **SMALL), OwnCurator(ScriptedTeacher(0)))
    (plain,) = await train_actor(
        *job("starved", tmp_path / "b", **{k: v for k, v in SMALL.items() if "guide" not in k})
    )
    guided, unguided = batches

    assert guided[:8] == unguided and line["reward"] == plain["reward"] and "guided_failures" not in plain
    assert line["guided_rescued"] > 0 and line["logprob_gap"] < 1e-4
    assert line["tokens_total"] > plain["tokens_total"] == plain["action_tokens"]
    decode = AutoTokenizer.from_pretrained(bundled("adapters/actor")).decode
    parts = [part for experience in guided[8:] for part in experience.parts]
    assert not any("Guidance" in decode(part.ids) for part in parts)
    assert all(decode(part.ids[: part.actions[0]]).count("assistant") > 1 for part in parts)
    assert any(own.floor is not None and own.advantage > 0 for own in guided[8:])


async def test_a_resumed_guided_run_equals_an_unbroken_one(job, metrics, stop_at, tmp_path):
    chosen = SMALL | {"train.steps": 2, "train.tasks_per_step": 2}
    await train_actor(*job("guided", tmp_path / "a", **chosen))
    with pytest.raises(stop_at.Stopped):
        await train_actor(*job("guided", tmp_path / "b", stop_at(1), **chosen))
    first, second = await train_actor(*job("guided", tmp_path / "b", **chosen))
    # A hinted token is weighed by the sampler's probability, whose last bits depend on what shared its batch.
    torch.testing.assert_close(
        *(load_file(tmp_path / own / "final/model.safetensors") for own in "ab"), atol=1e-4, rtol=0
    )
    assert second["tokens_total"] == first["tokens"] + second["tokens"] == metrics(tmp_path / "a")[-1]["tokens_total"]
    with pytest.raises(BadInput, match=r"guide\.branches was 3"):
        await train_actor(*job("guided", tmp_path / "b", **chosen | {"guide.branches": 2}))


async def test_a_training_goes_on_with_its_guide_at_another_address_only_if_that_has_moved(job, tmp_path):
    def train(url, moved_from=""):
        guide = {"guide.curator.name": "c", "guide.curator.url": url, "guide.curator.moved_from": moved_from}
        small = {"train.tasks": "notes-06_1", "train.tasks_per_step": 1, "actor.max_turns": 1}
        return train_actor(*job("guided", tmp_path, **SMALL | small | guide))

    with serve_chat(lambda request: "No repair.") as first, serve_chat(lambda request: "No repair.") as second:
        await train(first)
        with pytest.raises(BadInput, match=f"moved_from={first}"):
            await train(second)
        await train(second, moved_from=first)
        assert len(await train(second)) == 1


async def test_a_curator_that_is_down_is_counted_and_not_scored(job, tmp_path):
    class Down:
        def propose(self, trajectory, draw=0) -> Repair:
            raise Fault("no route")

    (line,) = await train_actor(*job("guided", tmp_path, **SMALL), OwnCurator(Down()))
    assert line["quarantined"] == line["guided_failures"] > 0 and "no route" in line["fault"]
