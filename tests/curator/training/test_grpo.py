import pytest
import torch
from safetensors.torch import load_file

from curator.commands.train_curator import train_by_grpo
from curator.curators.from_settings import find_curator
from curator.curators.protocol import APPWORLD_PROMPTS
from curator.curators.provenance import read_provenance
from replay.branching.scheduling import CheckTally
from replay.errors import BadInput, CheckFault, Fatal
from replay.files import bundled

SMALL = {"steps": 2, "failures_per_step": 4, "group_size": 4, "steps_per_failure": 3, "hints_per_step": 2}


@pytest.fixture
def train(job, labels, tmp_path):
    async def run(arm, name="out", progress=None, **chosen):
        table = {"labels": str(labels), "train": SMALL | {"warmup_steps": 0} | chosen}
        return await train_by_grpo(*job(f"grpo-{arm}", tmp_path / name, progress, **table))

    return run


def same_weights(one, other):
    first, second = (load_file(folder / "adapter_model.safetensors") for folder in (one, other))
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def moved(folder):
    return not same_weights(folder, bundled(read_provenance(folder).parent))


@pytest.mark.parametrize(("arm", "roles"), [("r6-sft", ["joint"]), ("r2-sft", ["selector", "decoder"])])
async def test_a_gated_group_moves_no_weight(train, tmp_path, arm, roles):
    """No utility is above 1.25, so every group is gated. Weight decay would show an optimizer step."""
    (line,) = await train(arm, steps=1, meaningful=1.25, weight_decay=0.1)
    assert line["gated"] == 1 and line["reward"] is not None
    assert not any(moved(tmp_path / "out/final" / role) for role in roles)
    (line,) = await train(arm, "open", steps=1, meaningful=1.25, weight_decay=0.1, gate=False)
    assert line["gated"] == 0 and all(moved(tmp_path / "open/final" / role) for role in roles)


async def test_the_reference_is_the_parent_and_a_resumed_run_equals_an_unbroken_one(train, stop_at, tmp_path):
    """The selector is sure of most steps, so it takes many draws for it to have something to learn."""
    chosen = {"gate": False, "failures_per_step": 99, "steps_per_failure": 6}
    first, second = await train("r2-dpo", "a", **chosen)
    for suffix in ("", "/selector"):
        assert first[f"kl{suffix}"] == 0 < second[f"kl{suffix}"], "the parent, and neither the base nor the policy"
        assert second[f"clip_fraction{suffix}"] == second[f"ppo_kl{suffix}"] == 0
        assert second[f"logprob_gap{suffix}"] < 1e-4
    with pytest.raises(stop_at.Stopped):
        await train("r2-dpo", "b", stop_at(1), **chosen)
    await train("r2-dpo", "b", **chosen)
    assert all(
        same_weights(tmp_path / "a/final" / role, tmp_path / "b/final" / role) for role in ("selector", "decoder")
    )
    trained = find_curator({"name": str(tmp_path / "b/final")}, APPWORLD_PROMPTS)
    assert (trained.system, trained.parent) == ("GRPO R2-DPO", "Factorized SFT + DPO decoder")


async def test_the_labels_actor_cannot_be_changed(job, labels, tmp_path):
    with pytest.raises(BadInput, match=r"actor\.temperature was 0\.6"):
        await train_by_grpo(*job("grpo", tmp_path, labels=str(labels), **{"actor.temperature": 1}))


async def test_training_stops_before_an_update_if_the_check_often_raises(train, tmp_path, monkeypatch):
    add = CheckTally.add
    monkeypatch.setattr(CheckTally, "add", lambda tally, _: add(tally, CheckFault("NameError: totl")))
    with pytest.raises(Fatal, match=r"more than 5%.*totl"):
        await train("r6-sft", steps=1, failures_per_step=1)
    assert not (tmp_path / "out/checkpoint.pt").exists()
