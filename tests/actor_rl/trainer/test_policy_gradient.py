import copy
import math
import random

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import Qwen3Config, Qwen3ForCausalLM

from actor_rl.models.adapters import AdapterSet
from actor_rl.models.files import Weights
from actor_rl.recipe import Lora, PolicyGradient
from actor_rl.trainer import token_policy
from actor_rl.trainer.micro_batches import Experience
from actor_rl.trainer.parking import Parking
from actor_rl.trainer.policy_gradient import Learner, k3
from actor_rl.trainer.token_policy import TokenPolicy
from actor_rl.trainer.token_traces import Tokens
from actor_rl.trainer.trainable import every_weight, one_adapter
from replay.errors import Fatal

TEMPERATURE = 0.7
torch.set_num_threads(1)


def tokens(rng):
    """They begin alike, for more or fewer tokens."""
    ids = (*range(rng.randint(0, 12)), *(rng.randrange(40) for _ in range(rng.randint(6, 18))))
    actions = tuple(sorted(rng.sample(range(2, len(ids)), rng.randint(1, len(ids) // 2))))
    return Tokens(ids, actions, (0.0,) * len(actions))


@pytest.fixture
def batch():
    """With an episode that occurs twice, one in two parts, and one with no advantage."""
    rng = random.Random(0)
    single = [Experience([tokens(rng)], advantage) for advantage in (1.3, -0.4, 0.0, -0.9, 0.6, 2.0)]
    return [*single, single[0], Experience([tokens(rng), tokens(rng)], -1.1)]


@pytest.fixture
def gradients():
    """The gradient at each optimizer step."""
    seen = []
    hook = register_optimizer_step_pre_hook(
        lambda optimizer, *_: seen.append(torch.cat([p.grad.flatten() for p in optimizer.param_groups[0]["params"]]))
    )
    yield seen
    hook.remove()


def learner_for(*, lora=False, **chosen):
    """A model with dropout, whose policy has already moved away from its reference."""
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = Qwen3ForCausalLM(
        Qwen3Config(vocab_size=40, num_hidden_layers=2, head_dim=8, attention_dropout=0.3, **shape)
    )
    start, settings = copy.deepcopy(model.eval()), PolicyGradient(temperature=TEMPERATURE, max_grad_norm=1e9, **chosen)
    whole = Weights("base", None, None, None)
    own = one_adapter(AdapterSet(model), "actor", whole, Lora(r=2), settings) if lora else every_weight(model, settings)
    for parameter in own.parameters:
        parameter.data += 0.1 * torch.randn_like(parameter)
    return Learner(TokenPolicy(own.live, own.reference, TEMPERATURE), own.parameters, settings), own, start


def plain_gradient(own, start, batch, kl, pooled):
    """REINFORCE and k3, a token at a time."""
    episodes = []
    with own.live() as model:
        for experience in batch:
            episodes.append([])
            for part in experience.parts:
                ours, theirs = (
                    (m(torch.tensor([part.ids])).logits[0] / TEMPERATURE).log_softmax(1) for m in (model, start)
                )
                for place in part.actions:
                    logprob = ours[place - 1, part.ids[place]]
                    d = theirs[place - 1, part.ids[place]].detach() - logprob
                    episodes[-1].append(-experience.advantage * logprob + kl * (d.exp() - d - 1))
    if pooled:
        loss = sum(map(sum, episodes)) / sum(map(len, episodes))
    else:
        loss = sum(sum(terms) / len(terms) for terms in episodes) / len(episodes)
    return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, own.parameters)])


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(
    "chosen",
    [
        {"micro_batch_tokens": 1},
        {"micro_batch_tokens": 70},
        {"micro_batch_tokens": 10_000},
        {"gradient_checkpointing": True},
        {"loss": "sequence", "micro_batch_tokens": 70},
        {"kl": 0.0},
    ],
    ids=str,
)
def test_one_step_on_the_plain_gradient(batch, gradients, lora, chosen):
    chosen = {"kl": 0.5} | chosen
    learner, own, start = learner_for(lora=lora, **chosen)
    expected = plain_gradient(own, start, batch, chosen["kl"], "loss" not in chosen)
    learner.learn(batch, 1)
    assert len(gradients) == 1 and expected.norm() > 0.01
    torch.testing.assert_close(gradients[0], expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("loss", ["token", "sequence"])
def test_a_batch_that_is_gathered_in_parts_gives_the_same_step(batch, gradients, loss):
    whole, (learner, *_) = learner_for(kl=0.5, loss=loss)[0].learn(batch, 1), learner_for(kl=0.5, loss=loss)
    for part in (batch[5:], [], [Experience([], 1.0), batch[0]], batch[1:5]):
        learner.gather(part)
    assert len(gradients) == 1 and learner.learn((), 1) == pytest.approx(whole, rel=1e-4)
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-4)
    assert learner.learn((), 2)["updates"] == 0


@pytest.mark.parametrize("gathered", [False, True])
def test_without_kl_an_episode_with_no_advantage_is_not_scored(batch, gradients, gathered):
    learner, tied = learner_for(kl=0)[0], [Experience(own.parts, 0.0) for own in batch]

    def learn(*parts):
        for part in parts if gathered else ():
            learner.gather(part)
        return learner.learn(() if gathered else [own for part in parts for own in part], 1)

    assert learn(tied)["updates"] == 0 and not gradients
    assert learn(batch[:1], tied)["action_tokens"] == len(batch[0].parts[0].actions)
    learner_for(kl=1e-12)[0].learn([batch[0], *tied], 1)
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-4)


def test_a_parked_training_holds_no_memory_and_goes_on_as_it_would_have(batch):
    (unbroken, *_), (learner, own, _) = learner_for(kl=0.5), learner_for(kl=0.5)
    with own.live() as live, own.reference() as fixed:
        learner._parking = Parking([live, fixed], torch.device("cpu"))
    for step in (1, 2):
        assert learner.learn(batch, step) == unbroken.learn(batch, step)
        learner.park()
        moments = [state[key] for state in learner.optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]
        held = sum(tensor.untyped_storage().nbytes() for tensor in (*live.parameters(), *fixed.parameters(), *moments))
        learner.restore()
        assert held == 0


def test_logits_in_chunks_give_the_same_gradient(batch, gradients, monkeypatch):
    whole = learner_for()[0].learn(batch, 1)
    monkeypatch.setattr(token_policy, "_CHUNK_LOGITS", 3 * 40)
    assert learner_for()[0].learn(batch, 1) == pytest.approx(whole, rel=1e-4)
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


def test_prompt_and_observation_tokens_carry_no_loss(batch):
    learner, own, _ = learner_for(kl=0.5)
    pulled = []

    def watch(_, __, hidden):
        if hidden.requires_grad:
            hidden.register_hook(lambda gradient: pulled.extend(gradient[0].any(1).nonzero()[:, 0].tolist()))

    with own.live() as model:
        model.model.norm.register_forward_hook(watch)
    learner.learn(batch[:1], 1)
    assert pulled == [place - 1 for place in batch[0].parts[0].actions]


def test_only_a_second_update_leaves_the_sampled_policy(batch, gradients):
    once = learner_for(learning_rate=0.05)[0].learn(batch, 1)
    assert (once["clip_fraction"], once["ppo_kl"], len(gradients)) == (0, 0, 1)
    twice = learner_for(learning_rate=0.05, updates=2)[0].learn(batch, 1)
    assert twice["clip_fraction"] > 0.01 and abs(twice["ppo_kl"]) > 0.001 and len(gradients) == 3
    assert once["kl"] > 0 and 0 < once["entropy"] < math.log(40) and once["logprob_gap"] > 1


def test_an_empty_batch_takes_no_step_and_a_broken_gradient_none_either(batch, gradients):
    learner, own, _ = learner_for()
    assert learner.learn([], 1)["updates"] == 0
    own.parameters[-1].data[0] = math.nan
    with pytest.raises(Fatal, match="step 7 is not finite"):
        learner.learn(batch, 7)
    assert not gradients


def test_k3():
    assert k3(torch.tensor([0.5, 0.2]).log(), torch.tensor([0.25, 0.2]).log()).tolist() == pytest.approx(
        [0.193147, 0], abs=1e-6
    )


def test_32000_tokens_make_no_whole_logits_matrix():
    """At Qwen3-8B's width and vocabulary. On the meta device, tensors have shapes and no values."""

    class Largest(TorchDispatchMode):
        logits = 0

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            if isinstance(result, torch.Tensor) and 151_936 in result.shape and 4096 not in result.shape:
                self.logits = max(self.logits, result.numel())
            return result

    with torch.device("meta"):
        model = Qwen3ForCausalLM(Qwen3Config(vocab_size=151_936, hidden_size=4096, num_hidden_layers=1))
        hidden, chosen = torch.empty(32_000, 4096, requires_grad=True), torch.empty(32_000, dtype=torch.long)
    kept = []
    with (
        Largest() as seen,
        torch.autograd.graph.saved_tensors_hooks(lambda own: kept.append(own) or own, lambda own: own),
    ):
        token_policy.token_logprobs(model, hidden, chosen, TEMPERATURE)[0].sum().backward()
    assert 0 < seen.logits < 32_000 * 151_936 / 30 and hidden.grad is not None
    assert not [own for own in kept if 151_936 in own.shape], "the backward pass computes each chunk again"
