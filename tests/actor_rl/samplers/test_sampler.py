import asyncio
import copy

import pytest
import torch

from actor_rl.models.adapters import whole
from actor_rl.models.architecture import shortcuts
from actor_rl.models.files import find_weights
from actor_rl.models.loader import load_model
from actor_rl.recipe import PolicyGradient
from actor_rl.samplers.batch_decoder import sample
from actor_rl.samplers.in_process import InProcessSampler
from actor_rl.trainer.micro_batches import Experience
from actor_rl.trainer.policy_gradient import Learner
from actor_rl.trainer.token_policy import TokenPolicy
from actor_rl.trainer.token_traces import Tokens, TokenTrace
from actor_rl.trainer.trainable import every_weight
from replay.protocols import Request
from replay.records import Message
from replay.settings.schema import ActorSettings, ModelSettings


@pytest.fixture(scope="module")
def loaded():
    model, tokenizer = load_model(find_weights("adapters/actor"), ModelSettings(device="cpu"))
    shortcuts(model)  # Tests count the tokens that it reads from here on.
    return model, tokenizer


async def converse(sampler, seed, turns=3, max_tokens=12, rewrite=False):
    messages, replies = [Message(role="user", content="Task: How many notes do I have?" + " Really?" * (seed % 5))], []
    for turn in range(turns):
        replies.append(
            await sampler.reply(Request(messages, 10 * seed + turn, max_tokens, replies[-1] if replies else None))
        )
        said = "Something else." if rewrite else replies[-1].text
        messages = [
            *messages,
            Message(role="assistant", content=said),
            Message(role="user", content="1" * (1 + seed % 3)),
        ]
    return replies


def reference_logprobs(model, reply, temperature):
    ids = torch.tensor([[*reply.prompt_ids, *reply.token_ids]])
    with torch.no_grad():
        logprobs = (model(input_ids=ids).logits[0, len(reply.prompt_ids) - 1 : -1] / temperature).log_softmax(-1)
    return logprobs[range(len(reply.token_ids)), reply.token_ids].tolist()


async def test_batching_changes_no_sample(loaded):
    sampler = InProcessSampler(*loaded, ModelSettings(temperature=1.5, batch_size=5))
    together = await asyncio.gather(*(converse(sampler, seed) for seed in range(8)))
    alone = [await converse(sampler, seed) for seed in range(8)]
    ids = [[reply.token_ids for reply in replies] for replies in together]
    assert ids == [[reply.token_ids for reply in replies] for replies in alone]
    assert ids[0] != ids[5], "these two differ in nothing but their seeds at first"


@pytest.mark.parametrize("rewrite", [False, True])
async def test_cached_decoding_equals_a_plain_forward_pass(loaded, rewrite):
    """A high temperature gives replies longer than a round, and ids that their text does not tokenize back to."""
    sampler = InProcessSampler(*loaded, ModelSettings(temperature=4))
    conversations = await asyncio.gather(
        *(converse(sampler, seed, max_tokens=80, rewrite=rewrite) for seed in range(4))
    )
    replies = [reply for conversation in conversations for reply in conversation]
    assert max(reply.tokens for reply in replies) > 64
    for reply in replies:
        assert reply.logprobs == pytest.approx(reference_logprobs(loaded[0], reply, 4), abs=1e-3)
    for first, second, _ in conversations:
        seen = [*first.prompt_ids, *first.token_ids]
        assert (second.prompt_ids[: len(seen)] == seen) != rewrite


async def test_episodes_share_forward_passes_and_no_token_is_read_twice(loaded):
    model, shapes = loaded[0], []
    hook = model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: shapes.append(inputs[0].shape))
    sampler = InProcessSampler(*loaded, ModelSettings())
    last = (await converse(sampler, 0))[-1]
    assert sum(length for _, length in shapes) == last.prompt_tokens + last.tokens - 1
    await asyncio.gather(*(converse(sampler, seed, turns=1) for seed in range(5)))
    hook.remove()
    assert max(rows for rows, _ in shapes) == 5


async def test_the_context_bounds_a_reply_and_then_ends_the_episode(loaded):
    first = (await converse(InProcessSampler(*loaded, ModelSettings()), 0, turns=1))[0]
    for room, tokens in ((2, 2), (0, None)):
        sampler = InProcessSampler(*loaded, ModelSettings(context_tokens=first.prompt_tokens + room))
        reply = await sampler.reply(Request([Message(role="user", content="Task: How many notes do I have?")], 0, 50))
        assert (reply and reply.tokens) == tokens


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"temperature": 1}, [0.1, 0.2, 0.3, 0.4]),
        ({"temperature": 0.5}, [1 / 30, 4 / 30, 9 / 30, 16 / 30]),
        ({"temperature": 1, "top_k": 2}, [0, 0, 3 / 7, 4 / 7]),
        ({"temperature": 1, "top_p": 0.8}, [0, 2 / 9, 3 / 9, 4 / 9]),
        ({"temperature": 0}, [0, 0, 0, 1]),
    ],
)
def test_even_draws_give_the_intended_distribution(settings, expected):
    logits = torch.tensor([0.1, 0.2, 0.3, 0.4]).log().expand(1001, 4)
    tokens, _ = sample(logits, torch.linspace(0, 1, 1001), ModelSettings(**settings))
    shares = (torch.bincount(tokens, minlength=4) / 1001).tolist()
    assert shares == pytest.approx(expected, abs=0.002)
    assert [share == 0 for share in shares] == [share == 0 for share in expected]


async def test_equal_conversations_share_a_row_until_they_differ(loaded):
    rows, sampler = [], InProcessSampler(*loaded, ModelSettings(temperature=2))
    hook = loaded[0].get_input_embeddings().register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    conversations = await asyncio.gather(*(converse(sampler, seed, turns=1) for seed in range(0, 60, 5)))
    hook.remove()
    assert rows[:2] == [1, 1] and 1 < max(rows) <= len({tuple(reply.token_ids) for (reply,) in conversations})
    for (reply,) in conversations:
        assert reply.logprobs == pytest.approx(reference_logprobs(loaded[0], reply, 2), abs=1e-3)


FORGETFUL = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content[-3:] if m.role == 'assistant' else m.content }}<|end|>"
    "{% endfor %}<|assistant|>{% if not enable_thinking %}<think></think>{% endif %}"
)


@pytest.mark.parametrize(("keep_thinking", "parts"), [(True, 1), (False, 3)])
async def test_a_transcript_holds_the_sampled_ids_whatever_the_template_does_to_old_replies(
    loaded, keep_thinking, parts
):
    model, tokenizer = loaded[0], copy.deepcopy(loaded[1])
    tokenizer.chat_template = FORGETFUL
    settings = ActorSettings(temperature=4, thinking=False, keep_thinking=keep_thinking)
    replies, trace = await converse(InProcessSampler(model, tokenizer, settings), 0), TokenTrace()
    for turn, reply in [*enumerate(replies[:2]), *enumerate(replies)]:
        trace.add(turn, reply)

    sampled = [token for reply in replies for token in reply.token_ids]
    assert tokenizer.encode(tokenizer.decode(sampled)) != sampled, "rendering again would give other ids"
    assert len(trace.parts) == parts
    assert [part.ids[place] for part in trace.parts for place in part.actions] == sampled
    scored, _ = TokenPolicy(whole(model), whole(model), 4).score(trace.parts)
    assert scored.tolist() == pytest.approx([logprob for reply in replies for logprob in reply.logprobs], abs=1e-3)
    if keep_thinking:
        turns = (f"<think></think>{reply.text}<|end|><|user|>1<|end|><|assistant|>" for reply in replies[:2])
        assert tokenizer.decode(replies[2].prompt_ids).endswith("".join(turns) + "<think></think>")


async def test_branches_read_their_checkpoint_once(loaded):
    read, sampler = [], InProcessSampler(*loaded, ModelSettings())
    asked = [[Message(role="user", content="How many notes? " * 30 + hint)] for hint in ("", "Count them.", "Add up.")]
    hook = loaded[0].get_input_embeddings().register_forward_hook(lambda _, inputs, __: read.append(inputs[0].numel()))
    replies = await asyncio.gather(
        *(sampler.reply(Request(messages, seed, 3)) for messages in asked for seed in (1, 2))
    )
    hook.remove()
    assert sum(read) < 1.3 * replies[0].prompt_tokens
    for reply in replies:
        assert reply.logprobs == pytest.approx(reference_logprobs(loaded[0], reply, 0.6), abs=1e-3)


@pytest.fixture
def read(loaded):
    """How many tokens each forward pass read."""
    counts = []
    hook = loaded[0].get_input_embeddings().register_forward_hook(lambda _, ids, __: counts.append(ids[0].numel()))
    yield counts
    hook.remove()


def asking(text, seed=0):
    return Request([Message(role="user", content=text)], seed, 1)


@pytest.mark.parametrize(("cache_tokens", "is_remembered"), [(8192, True), (20, False)])
async def test_a_later_task_reads_only_what_is_new_if_the_cache_has_room(loaded, read, cache_tokens, is_remembered):
    sampler = InProcessSampler(*loaded, ModelSettings(cache_tokens=cache_tokens))
    length = (await sampler.reply(asking("How many notes? " * 30 + "Count."))).prompt_tokens
    await sampler.reply(asking("Something else."))
    read.clear()
    reply = await sampler.reply(asking("How many notes? " * 30 + "Add up."))
    assert sum(read) < 10 if is_remembered else sum(read) > length - 20
    assert reply.logprobs == pytest.approx(reference_logprobs(loaded[0], reply, 0.6), abs=1e-3)


async def test_a_running_episode_keeps_its_tokens_in_a_cache_with_no_room(loaded, read):
    last = (await converse(InProcessSampler(*loaded, ModelSettings(cache_tokens=0)), 0))[-1]
    assert sum(read) == last.prompt_tokens + last.tokens - 1


@pytest.mark.parametrize("change", ["update", "checkpoint"])
async def test_nothing_is_remembered_of_other_weights(loaded, change):
    model, settings = copy.deepcopy(loaded[0]), PolicyGradient(learning_rate=0.01, max_logprob_gap=1e9)
    trainable, sampler = every_weight(model, settings), InProcessSampler(model, loaded[1], ModelSettings(temperature=4))
    learner = Learner(TokenPolicy(trainable.live, trainable.reference, 4), trainable.parameters, settings)
    saved, batch = copy.deepcopy(learner.state_dict()), [Experience([Tokens((5, 6, 7), (1, 2), (-1.0, -1.0))], 1.0)]
    if change == "checkpoint":
        learner.learn(batch, 1)
    before = (await converse(sampler, 0, turns=1))[0]
    learner.learn(batch, 1) if change == "update" else learner.load_state_dict(saved)
    after = (await converse(sampler, 0, turns=1))[0]
    assert after.logprobs == pytest.approx(reference_logprobs(model, after, 4), abs=1e-3)
    assert after.logprobs != pytest.approx(before.logprobs, abs=0.01)
