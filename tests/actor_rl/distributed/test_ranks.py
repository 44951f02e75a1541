import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from actor_rl.recipe import PolicyGradient
from actor_rl.trainer.micro_batches import Experience, deal, updates_of
from actor_rl.trainer.token_traces import Tokens

WAYS = ["ddp", "fsdp", "offload"]


@pytest.fixture(scope="module")
def found(tmp_path_factory, launcher):
    out = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, Path(__file__).with_name("on_ranks.py"), out]
    launcher.spawn(command)
    return torch.load(out / "found.pt")


def moment(state):
    return torch.cat([own["exp_avg"].flatten() for own in state["optimizer"]["state"].values()])


def assert_same(together, alone):
    for ours, theirs in zip(together, alone, strict=True):
        assert ours["metrics"] == pytest.approx(theirs["metrics"], rel=2e-3, abs=1e-5)
        assert (moment(ours) - moment(theirs)).norm() < 1e-3 * moment(theirs).norm()
        torch.testing.assert_close(ours["parameters"], theirs["parameters"], atol=2e-3, rtol=0)


@pytest.mark.parametrize("case", ["full", "checkpointed and clipped", "lora", "selector"])
@pytest.mark.parametrize("way", WAYS)
def test_two_ranks_give_the_gradient_of_one(found, way, case):
    together, alone = found[way, case], found["alone", case]
    assert len(set(found[way, "tokens"])) == 2, "the ranks hold unequally many tokens"
    assert moment(alone[0]).norm() > 1e-3 and alone[1]["metrics"]["kl"] > 0
    torch.testing.assert_close(moment(together[0]), moment(alone[0]), atol=1e-7, rtol=1e-4)
    assert_same(together, alone)


@pytest.mark.parametrize("case", ["full", "lora"])
@pytest.mark.parametrize("way", WAYS)
def test_two_ranks_may_be_parked_and_get_a_batch_in_parts(found, way, case):
    assert_same(found[way, case, "in turns"], found["alone", case])


@pytest.mark.parametrize("way", WAYS)
def test_two_ranks_continue_from_the_checkpoint_of_one(found, way):
    assert_same(found[way, "resumed"], found["alone", "full"][1:])


@pytest.mark.parametrize("way", WAYS)
def test_bfloat16_computes_nearly_the_same_and_keeps_float32_weights(found, way):
    half, whole = found[way, "bf16"][0], found["alone", "checkpointed and clipped"][0]
    assert 1e-4 < (moment(half) - moment(whole)).norm() / moment(whole).norm() < 0.1
    assert {parameter.dtype for parameter in half["parameters"]} == {torch.float32}


@pytest.mark.parametrize("way", ["fsdp", "offload"])
def test_no_rank_holds_the_whole_model_in_float32(found, way):
    most, (together, *_) = found[way, "from bfloat16"]
    alone = found["alone", "from bfloat16"][0]
    assert 2 < most < 3, "one of the two layers is float32 at a time"
    assert (moment(together) - moment(alone)).norm() < 0.02 * moment(alone).norm()
    assert moment(together).dtype == torch.float32


def test_sharding_frees_the_whole_parameters(found):
    assert found["kept"] == 0


@given(st.lists(st.integers(2, 60), min_size=1, max_size=20), st.integers(1, 8), st.booleans())
def test_dealing_loses_and_repeats_nothing(lengths, ranks, in_step):
    batch = [Experience([Tokens((n,) * length, (1,), (0.0,))], 1.0) for n, length in enumerate(lengths)]
    (update,) = updates_of(batch, PolicyGradient(micro_batch_tokens=64))
    shares = deal(update, ranks, in_step=in_step)
    dealt = [own.sample.ids[0] for share in shares for rows in share for own in rows if own.weight or own.copies]
    assert len(shares) == ranks and sorted(dealt) == list(range(len(lengths)))
    loads = [sum(len(rows) * rows[0].sample.length for rows in share) for share in shares]
    assert len(set(map(len, shares))) == 1 if in_step else max(loads) - min(loads) <= 64
