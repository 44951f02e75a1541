import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from actor_rl.samplers.few_rows import weights_on_the_left


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="only MKL's builds take the other way")
@pytest.mark.parametrize(("shape", "swapped"), [((1, 1), False), ((5, 1), True), ((2, 8), True), ((1, 300), False)])
def test_a_wide_model_gives_the_same_logits_with_its_weights_on_the_left(shape, swapped):
    torch.manual_seed(0)
    sizes = {"hidden_size": 512, "intermediate_size": 600, "num_hidden_layers": 1, "num_attention_heads": 8}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=300, mlp_bias=True, **sizes)).eval()
    torch.nn.init.normal_(model.model.layers[0].mlp.up_proj.bias)
    ids = torch.randint(300, shape)
    with torch.inference_mode():
        expected = model(ids).logits
        with torch.profiler.profile() as profile, weights_on_the_left(model):
            logits = model(ids).logits
    assert any("mkldnn" in event.name for event in profile.events()) == swapped
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
