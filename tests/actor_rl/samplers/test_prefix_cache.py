import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from actor_rl.models.files import find_weights
from actor_rl.models.loader import load_model
from actor_rl.models.tree_attention import tree_limit
from actor_rl.samplers import batch_decoder, cached_attention, prefix_cache
from actor_rl.samplers.batch_decoder import Generation, advance
from actor_rl.samplers.prefix_cache import PrefixCache
from replay.settings.schema import ModelSettings
from tests.actor_rl.tiny_models import save_tiny

SETTINGS = ModelSettings(device="cpu", temperature=1)


def tokens_below(segment):
    return sum(len(child.ids) + tokens_below(child) for child in segment.children.values())


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8), min_size=1, max_size=12), st.integers(0, 20))
def test_each_prefix_stands_once_and_the_rest_stays_within_the_bound(sequences, bound):
    cache, ends = PrefixCache(bound), []
    for ids in sequences:
        ends.append(cache.store(ids, torch.tensor(ids).cumsum(0).view(1, 1, 1, -1, 1)))
        cache.keep(ends[-1:])
    for ids, path in zip(sequences, [end.path() for end in ends], strict=True):
        assert [token for segment in path for token in segment.ids] == ids
        assert torch.cat([segment.states.flatten() for segment in path]).equal(torch.tensor(ids).cumsum(0))
    prefixes = {tuple(ids[: n + 1]) for ids in sequences for n in range(len(ids))}
    assert tokens_below(root := cache.reach([])) == len(prefixes)
    del ends, path
    assert tokens_below(root) <= bound
    assert len(sequences[-1]) > bound or cache.reach(sequences[-1]).is_read


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
@pytest.mark.parametrize("runs", [1, 3, 100])
def test_tokens_that_are_read_in_place_give_the_logprobs_of_a_plain_pass(kind, runs, tmp_path, monkeypatch):
    monkeypatch.setattr(cached_attention, "_LEAST_RUN_BYTES", 1)
    monkeypatch.setattr(cached_attention, "_MOST_RUNS", runs)
    monkeypatch.setattr(prefix_cache, "SEGMENT_TOKENS", 7)
    monkeypatch.setattr(batch_decoder, "_PREFILL_TOKENS", 10)
    model, _ = load_model(find_weights(save_tiny(kind, tmp_path)), SETTINGS)
    assert tree_limit(model)
    trunk = list(range(10, 30))
    prompts = [trunk, trunk, [*trunk, *range(40, 60)], [*trunk, *range(40, 50), 3], trunk[:9], [4], [5] * 30]
    batch = [Generation(list(ids), 2 + n * n, random.Random(n)) for n, ids in enumerate(prompts)]
    cache = PrefixCache(0)
    for _ in range(2):
        advance(model, cache, batch, SETTINGS, (), 20)
    for prompt, generation in zip(prompts, batch, strict=True):
        answer = generation.ids[len(prompt) :]
        logprobs = model(torch.tensor([generation.ids])).logits[0, len(prompt) - 1 : -1].log_softmax(1)
        assert len(answer) == generation.max_tokens
        assert generation.logprobs == pytest.approx(logprobs[range(len(answer)), answer].tolist(), abs=1e-4)
