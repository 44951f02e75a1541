import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from actor_rl.models.token_tree import TokenTree, distinct_tokens
from actor_rl.recipe import PolicyGradient
from actor_rl.trainer.micro_batches import Experience, updates_of
from actor_rl.trainer.token_policy import TokenPolicy
from actor_rl.trainer.token_traces import Tokens
from tests.actor_rl.trainer.test_policy_gradient import learner_for

SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=9).map(tuple), min_size=1, max_size=12)


def micro_batches(sequences, budget, limit=math.inf):
    batch = [Experience([Tokens(ids, (1,))], number) for number, ids in enumerate(sequences)]
    (update,) = updates_of(batch, PolicyGradient(micro_batch_tokens=budget), limit)
    return [[one.sample.ids for one in micro_batch] for micro_batch in update]


@given(SEQUENCES)
def test_each_prefix_stands_once_and_each_sequence_can_be_read_back(sequences):
    tree = TokenTree(sequences)
    prefixes = {ids[:end] for ids in sequences for end in range(1, len(ids) + 1)}
    assert len(tree.ids) == sum(tree.sizes) == distinct_tokens(sequences) == len(prefixes)
    for ids in sequences:
        assert [(tree.positions[place], tree.ids[place]) for place in tree.places(ids)] == list(enumerate(ids))


@given(SEQUENCES, st.integers(1, 30), st.sampled_from([0, 5, math.inf]))
def test_micro_batches_lose_nothing_and_keep_to_their_budget(sequences, budget, limit):
    parts = micro_batches(sequences, budget, limit)
    assert sorted(ids for part in parts for ids in part) == sorted(sequences)
    for part in parts:
        longest = max(map(len, part))
        assert len(part) == 1 or (distinct_tokens(part) if longest <= limit else len(part) * longest) <= budget


def test_a_group_is_not_parted_to_fill_a_micro_batch():
    groups = [[(prompt,) * 10 + (answer,) * 2 for answer in range(5, 9)] for prompt in range(3)]
    assert micro_batches([ids for answers in zip(*groups, strict=True) for ids in answers], 30) == groups


def test_memory_follows_the_distinct_tokens():
    """Sixteen answers to a long prompt keep little more for the backward pass than two do."""
    _, own, _ = learner_for(lora=True)
    prompt, kept = tuple(number % 40 for number in range(1500)), []
    for count in (2, 16):
        storages = {}

        def note(tensor, storages=storages):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        samples = [Tokens((*prompt, answer, 1, 2), (1500, 1501, 1502)) for answer in range(count)]
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            TokenPolicy(own.live, own.reference, 1.0).score(samples)
        kept.append(sum(storages.values()))
    assert kept[1] < 1.1 * kept[0]
