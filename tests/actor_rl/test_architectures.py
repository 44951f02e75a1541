"""Sampling, training log-probabilities, the selector and LoRA equal plain transformers on each architecture."""

import asyncio
import math

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from actor_rl.distributed.learners import LearnersSpec, PolicySpec, assemble
from actor_rl.models import tree_attention
from actor_rl.models.adapters import AdapterSet, whole
from actor_rl.models.architecture import shortcuts
from actor_rl.models.files import find_weights
from actor_rl.models.loader import context_length, load_base, load_model, load_outline
from actor_rl.models.lora_targets import default_targets
from actor_rl.recipe import Lora, PolicyGradient
from actor_rl.samplers import plain_decoder
from actor_rl.samplers.in_process import InProcessSampler
from actor_rl.trainer.micro_batches import Experience
from actor_rl.trainer.token_policy import TokenPolicy
from actor_rl.trainer.token_traces import Tokens
from actor_rl.trainer.trainable import every_weight, one_adapter
from curator.curators import selector
from curator.curators.selector import Choice, SelectorPolicy, StepOptions, score_options
from replay.errors import BadInput, Fatal
from replay.settings.schema import ModelSettings
from tests.actor_rl.samplers.test_sampler import converse, reference_logprobs
from tests.actor_rl.tiny_models import MATRIX, save_tiny, shake

CPU = ModelSettings(device="cpu", temperature=0.7)
# No shortcut knows Falcon-H1's multiplier or its state, nor BLOOM's ALiBi.
OUTSIDE = {
    "falcon_h1": {
        **{"lm_head_multiplier": 0.3, "mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8},
        **{"mamba_d_state": 8, "mamba_chunk_size": 8},
    },
    "bloom": {},
}
OPTIONS = StepOptions(tuple(range(20, 60)), ((5, 6, 1), (5, 7, 1), (5, 7, 8, 1)))
IDS = tuple(range(100, 140))


@pytest.fixture(scope="module", params=[*MATRIX, *OUTSIDE])
def weights(request, tmp_path_factory):
    kind = request.param
    return find_weights(save_tiny(kind, tmp_path_factory.mktemp(kind), **OUTSIDE.get(kind, {})))


@pytest.fixture(scope="module")
def plain(weights):
    return AutoModelForCausalLM.from_pretrained(weights.folder)


def logprobs_of(model, prompt, answer, temperature=1.0):
    logits = model(input_ids=torch.tensor([[*prompt, *answer]]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(1)[range(len(answer)), answer]


def option_scores(model, options=OPTIONS):
    return torch.stack([logprobs_of(model, options.prompt, option).sum() for option in options.options])


async def test_sampling(weights, plain, monkeypatch):
    monkeypatch.setattr(plain_decoder, "_ROUND_TOKENS", 4)
    sampler = InProcessSampler(*load_model(weights, CPU), CPU)
    together = await asyncio.gather(*(converse(sampler, seed, turns=2, max_tokens=5 + seed) for seed in range(3)))
    for reply in (reply for replies in together for reply in replies):
        assert reply.logprobs == pytest.approx(reference_logprobs(plain, reply, 0.7), abs=1e-3)
    alone = await converse(sampler, 1, turns=2, max_tokens=6)
    assert [reply.token_ids for reply in alone] == [reply.token_ids for reply in together[1]]
    assert context_length(weights, CPU) == 4096


def test_training_logprobs(weights, plain):
    model, samples = load_base(weights, CPU), [Tokens(IDS, tuple(range(30, 40))), Tokens(IDS[:9], (7, 8))]
    scored, _ = TokenPolicy(whole(model), whole(model), 0.7).score(samples)
    expected = torch.cat([logprobs_of(plain, IDS[:30], IDS[30:], 0.7), logprobs_of(plain, IDS[:7], IDS[7:9], 0.7)])
    assert scored.tolist() == pytest.approx(expected.tolist(), abs=1e-3)
    assert shortcuts(model).separate_head == (model.config.model_type != "falcon_h1")


@pytest.mark.parametrize("length", [4, 30], ids=["inside a window", "beyond it"])
def test_samples_that_share_a_prefix_get_their_own_logprobs_and_gradients(weights, plain, length, monkeypatch):
    monkeypatch.setattr(tree_attention, "_ROWS", 2)
    own = every_weight(load_base(weights, CPU), PolicyGradient(gradient_checkpointing=True))
    answers = [(5, 6, 7), (5, 6, 8, 9), (5, 6), (4,), (5, 6, 7)]
    samples = [Tokens(IDS[:length] + one, tuple(range(length, length + len(one)))) for one in answers]
    scored, _ = (policy := TokenPolicy(own.live, own.reference, 0.7)).score(samples)
    expected = torch.cat([logprobs_of(plain, IDS[:length], one, 0.7) for one in answers])
    assert scored.tolist() == pytest.approx(expected.tolist(), abs=1e-3)
    ours, theirs = (
        torch.autograd.grad(s.sum(), p[0]) for s, p in ((scored, own.parameters), (expected, [*plain.parameters()]))
    )
    assert (ours[0] - theirs[0]).norm() <= 1e-3 * theirs[0].norm()
    if plain.config.model_type in ("llama", "qwen3", "granite", *OUTSIDE):
        assert policy.tree_limit == (0 if plain.config.model_type in OUTSIDE else math.inf)


@pytest.mark.parametrize("square", [2048, 4], ids=["short", "long"])
@pytest.mark.parametrize("length", [8, 40], ids=["inside a window", "beyond it"])
def test_the_selector(weights, plain, square, length, monkeypatch):
    monkeypatch.setattr(selector, "_SQUARE_MASK_TOKENS", square)
    model, options = load_base(weights, CPU), StepOptions(OPTIONS.prompt[:length], OPTIONS.options)
    with torch.no_grad():
        assert score_options(model, options).tolist() == pytest.approx(option_scores(plain, options).tolist(), abs=1e-3)
        assert torch.allclose(logprobs_of(model, IDS[:9], IDS[9:]), logprobs_of(plain, IDS[:9], IDS[9:]), atol=1e-4)


def test_a_lora_adapts_every_layer_and_has_the_scores_and_gradients_of_peft(weights, tmp_path, monkeypatch):
    monkeypatch.setattr(selector, "_SQUARE_MASK_TOKENS", 4)
    settings = PolicyGradient(gradient_checkpointing=True)
    own = one_adapter(AdapterSet(load_base(weights, CPU)), "it", weights, Lora(r=2, lora_dropout=0), settings)
    shake(own.parameters)
    own.save(tmp_path)
    names = list(load_file(tmp_path / "adapter_model.safetensors"))
    assert all(any(f".{layer}." in name and "att" in name for name in names) for layer in (0, 1))

    theirs = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(weights.folder), tmp_path, is_trainable=True
    ).eval()
    expected = option_scores(theirs).log_softmax(0)[1] + logprobs_of(theirs, IDS[:30], IDS[30:], 0.7).sum()
    expected.backward()
    ours = SelectorPolicy(own.live, own.reference).score([Choice(OPTIONS, (1,), (0.0,))])[0].sum()
    ours = ours + TokenPolicy(own.live, own.reference, 0.7).score([Tokens(IDS, tuple(range(30, 40)))])[0].sum()
    ours.backward()
    assert ours.item() == pytest.approx(expected.item(), abs=1e-3)
    for mine, other in zip(own.parameters, [p for p in theirs.parameters() if p.requires_grad], strict=True):
        assert (mine.grad - other.grad).norm() <= 1e-2 * other.grad.norm() + 1e-5
    loaded, _ = load_model(find_weights(str(tmp_path)), CPU)
    assert option_scores(loaded).tolist() == pytest.approx(option_scores(theirs).tolist(), abs=1e-3)


def test_weights_that_are_sent_from_memory_are_those_that_would_be_written(weights, tmp_path):
    own = every_weight(load_base(weights, CPU), PolicyGradient())
    own.publish(tmp_path)
    torch.testing.assert_close(own.checkpoint(), load_file(tmp_path / "model.safetensors"), atol=0, rtol=0)


def test_a_qwen3_keeps_the_targets_that_stored_trainings_list():
    usual = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    assert default_targets(load_outline(find_weights("adapters/base"))) == usual


def test_an_adapter_is_loaded_under_either_name_or_refused(tmp_path):
    weights = find_weights(save_tiny("qwen3_5", tmp_path / "base"))
    own = one_adapter(AdapterSet(load_base(weights, CPU)), "it", weights, Lora(r=2), PolicyGradient())
    shake(own.parameters)
    own.save(folder := tmp_path / "adapter")
    path = folder / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file({name.replace(".layers.", ".language_model.layers."): t for name, t in tensors.items()}, path)
    with own.live() as trained:
        assert torch.equal(option_scores(load_model(find_weights(str(folder)), CPU)[0]), option_scores(trained))
    save_file({name.replace(".layers.", ".blocks."): tensor for name, tensor in tensors.items()}, path)
    with pytest.raises(BadInput, match="does not fit its base"):
        load_model(find_weights(str(folder)), CPU)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_the_selectors_memory_is_linear_in_the_prompt(tmp_path):
    model, largest = load_base(find_weights(save_tiny("qwen3", tmp_path)), CPU), []
    for length in (2100, 4000):
        with torch.no_grad(), LargestTensor() as watch:
            score_options(model, StepOptions((7,) * length, OPTIONS.options))
        largest.append(watch.elements / length)
    assert largest[1] <= largest[0] < 100


def test_samples_that_are_off_the_policy_stop_a_training_in_one_process():
    policy = PolicySpec(find_weights("adapters/actor"), lambda *mounts: TokenPolicy(*mounts, 1.0))
    with assemble(LearnersSpec({"it": policy}, CPU, PolicyGradient())) as learners, pytest.raises(Fatal, match="gap"):
        learners.by_name["it"].learn([Experience([Tokens(IDS, (38, 39), (0.0, 0.0))], 1.0)], 1)
