import pytest
import torch
from trl.trainer.utils import add_fused_lm_head

from actor_rl.models.files import find_weights
from actor_rl.models.loader import load_base
from curator.curators.protocol import CuratorSettings
from curator.training.answer_head import score_answers_only
from tests.actor_rl.tiny_models import MATRIX, save_tiny


def scored(model, ids, labels):
    """With the gradient, and how many positions of a row reached the output layer."""
    model.zero_grad()
    found, reached = {}, []
    with model.base_model.register_forward_hook(lambda module, inputs, output: reached.append(output)):
        found |= model(input_ids=ids, labels=labels, fused_lm_head=True)
    found["loss"].backward()
    return found | {"gradient": model.get_input_embeddings().weight.grad}, reached[0].last_hidden_state.shape[1]


@pytest.mark.parametrize("kind", MATRIX)
def test_leaving_out_the_prompts_changes_no_score_and_no_gradient(kind, tmp_path):
    model = load_base(find_weights(save_tiny(kind, tmp_path)), CuratorSettings(device="cpu"))
    add_fused_lm_head(model, outputs=("log_probs", "entropy", "is_top1"))
    labels = (ids := torch.arange(10, 34).view(2, 12)).clone()
    labels[0, :9] = labels[1, :7] = labels[1, 10:] = -100
    whole, all_positions = scored(model, ids, labels)
    score_answers_only(model)
    part, positions = scored(model, ids, labels)
    torch.testing.assert_close(part, whole)
    assert (all_positions, positions) == (12, 6)
