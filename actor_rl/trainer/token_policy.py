"""A language model as a policy over the tokens that it sampled."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from actor_rl.models.adapters import Mount
from actor_rl.models.architecture import head_logits, shortcuts
from actor_rl.models.token_tree import TokenTree
from actor_rl.models.tree_attention import tree_inputs, tree_limit
from actor_rl.trainer.token_traces import Tokens

_CHUNK_LOGITS = 2**27


def computes_in_bfloat16(device: torch.device) -> bool:
    """Always on a GPU; elsewhere under `accelerate launch --mixed_precision bf16`."""
    return device.type == "cuda" or os.environ.get("ACCELERATE_MIXED_PRECISION") == "bf16"


@contextmanager
def scoring(model: PreTrainedModel) -> Iterator[None]:
    """Layers are checkpointed only in training mode. Dropout, which that mode turns on, is zero: see `trainable`."""
    model.train(torch.is_grad_enabled())
    try:
        # The cache would keep a second copy of every weight.
        half, kind = computes_in_bfloat16(model.device), "cuda" if model.device.type == "cuda" else "cpu"
        with torch.autocast(kind, torch.bfloat16, enabled=half, cache_enabled=False):
            yield
    finally:
        model.eval()


def final_states(model: PreTrainedModel, **inputs: Any) -> torch.Tensor:
    """For `token_logprobs`: the decoder's output, or the logits where the head cannot be run apart from it."""
    apart = shortcuts(model).separate_head
    output = (model.get_decoder() if apart else model)(**inputs, use_cache=False)
    states: torch.Tensor = output.last_hidden_state if apart else output.logits
    return states


def token_logprobs(
    model: PreTrainedModel, hidden: torch.Tensor, tokens: torch.Tensor, temperature: float = 1.0
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's log-probability and entropy, from the final state before it. Logits are computed in chunks."""
    apart = shortcuts(model).separate_head

    def score(states: torch.Tensor, chosen: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        logprobs = ((head_logits(model, states) if apart else states).float() / temperature).log_softmax(1)
        return logprobs.gather(1, chosen[:, None])[:, 0], -(logprobs.detach().exp() * logprobs.detach()).sum(1)

    rows = max(1, _CHUNK_LOGITS // model.config.get_text_config().vocab_size)
    if len(tokens) <= rows:
        return score(hidden, tokens)
    chunks = zip(hidden.split(rows), tokens.split(rows), strict=True)
    logprobs, entropy = zip(*(checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks), strict=True)
    return torch.cat(logprobs), torch.cat(entropy)


@dataclass(frozen=True)
class TokenPolicy:
    live: Mount
    reference: Mount
    temperature: float
    """The one that the tokens were sampled at."""

    @cached_property
    def tree_limit(self) -> float:
        with self.live() as model:
            return tree_limit(model)

    def score(self, samples: Sequence[Tokens], *, reference: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
        with (self.reference if reference else self.live)() as model:
            fits = tree_limit(model) >= max(sample.length for sample in samples)
            with scoring(model):
                states = (_states_in_tree if fits and len(samples) > 1 else _states_in_rows)(model, samples)
                chosen = [sample.ids[action] for sample in samples for action in sample.actions]
                return token_logprobs(model, states, torch.tensor(chosen, device=model.device), self.temperature)


def _states_in_tree(model: PreTrainedModel, samples: Sequence[Tokens]) -> torch.Tensor:
    """The final state before each action. A prefix that samples share is read once."""
    tree, before = TokenTree([sample.ids for sample in samples]), []
    for sample in samples:
        places = tree.places(sample.ids)
        before += [places[action - 1] for action in sample.actions]
    states = final_states(model, **tree_inputs(model, tree))[0]
    return states.index_select(0, torch.tensor(before, device=model.device))


def _states_in_rows(model: PreTrainedModel, samples: Sequence[Tokens]) -> torch.Tensor:
    """Padding comes last, where a causal model never looks, so it needs no mask."""
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(sample.ids) for sample in samples], batch_first=True)
    places = [(row, action - 1) for row, sample in enumerate(samples) for action in sample.actions]
    rows, columns = torch.tensor(places, device=model.device).T
    return final_states(model, input_ids=ids.to(model.device))[rows, columns]
