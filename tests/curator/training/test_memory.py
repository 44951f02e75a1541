"""By default, only a small model keeps its activations."""

import pytest

from actor_rl.models.files import find_weights
from actor_rl.models.loader import load_base, load_tokenizer
from actor_rl.models.memory import Footprint
from actor_rl.recipe import PolicyGradient
from actor_rl.trainer.ranks import Ranks
from actor_rl.trainer.trainable import every_weight
from curator.curators.protocol import CuratorSettings
from curator.training.recipes import SftConfig
from curator.training.trl_trainers import sft_trainer
from tests.actor_rl.tiny_models import save_tiny

CPU = CuratorSettings(device="cpu", threads=1)


def passes_through_a_layer(model, train):
    seen = []
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: seen.append(1))
    train()
    return len(seen)


@pytest.mark.parametrize(("width", "chosen", "passes"), [(48, None, 1), (110_000, None, 2), (110_000, False, 1)])
def test_both_trainers_and_the_doctor_agree_on_what_is_computed_again(width, chosen, passes, tmp_path):
    weights = find_weights(save_tiny("llama", tmp_path / "model", intermediate_size=width))
    model = load_base(weights, CPU)
    every_weight(model, PolicyGradient(gradient_checkpointing=chosen))
    ids = model.dummy_inputs["input_ids"]
    assert passes_through_a_layer(model, lambda: model.train()(ids, labels=ids).loss.backward()) == passes

    model = load_base(weights, CPU)
    config = SftConfig(out=str(tmp_path), labels="", curator=CPU, epochs=1, gradient_checkpointing=chosen)
    trainer = sft_trainer(config, model, load_tokenizer(weights), [{"input_ids": [5, 6, 7]}], Ranks())
    assert passes_through_a_layer(model, trainer.train) == passes

    size = Footprint(weights, CPU)
    assert size.training(None, 99, checkpointing=chosen) == size.training(None, 99, checkpointing=passes == 2)
