"""Run as two ranks by test_ranks.py. Rank 0 saves what each way of training gave, alone and together."""

import gc
import math
import os
import random
import sys
import weakref
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers import Qwen3Config, Qwen3ForCausalLM

from actor_rl.distributed.fsdp import Sharder
from actor_rl.distributed.learners import LearnersSpec, PolicySpec, assemble
from actor_rl.models.files import find_weights
from actor_rl.recipe import Lora, PolicyGradient
from actor_rl.trainer import ranks as ranking
from actor_rl.trainer import token_policy
from actor_rl.trainer.feed import learning_thread
from actor_rl.trainer.micro_batches import Experience, deal, updates_of
from actor_rl.trainer.token_policy import TokenPolicy
from actor_rl.trainer.token_traces import Tokens
from curator.curators.selector import Choice, SelectorPolicy, StepOptions
from replay.settings.schema import ModelSettings

token_policy._CHUNK_LOGITS = 4 * 41  # So that the ranks have unequally many chunks too.
TRAIN = PolicyGradient(kl=0.5, learning_rate=0.02, max_grad_norm=1e9, micro_batch_tokens=45, max_logprob_gap=1e9)
CASES = {
    "full": (None, TRAIN),
    "checkpointed and clipped": (None, TRAIN.model_copy(update={"gradient_checkpointing": True, "max_grad_norm": 0.1})),
    "lora": (Lora(r=2), TRAIN.model_copy(update={"gradient_checkpointing": True})),
    "selector": (Lora(r=2), TRAIN),
}


def batch_for(case):
    rng = random.Random(0)
    sequences = [tuple(rng.randrange(41) for _ in range(length)) for length in (44, 30, 21, 20, 9, 8, 7)]
    sequences = [sequences[0][: len(ids) // 2] + ids[len(ids) // 2 :] for ids in sequences]  # They share prefixes.
    if case == "selector":
        all_options = [StepOptions(ids, ((1, 2, 9), (1, 3, 9), (1, 3, 4, 9))) for ids in sequences]
        samples = [Choice(options, (rng.randrange(3),), (0.0,)) for options in all_options]
    else:
        samples = [
            Tokens(ids, tuple(range(len(ids) // 3, len(ids))), (0.0,) * (len(ids) - len(ids) // 3)) for ids in sequences
        ]
    return [Experience([sample], rng.uniform(-1, 1)) for sample in samples]


def train(case, model, resume=None, *, in_turns=False, dtype="auto"):
    """Two steps, and then one that leaves a rank idle. AdamW's first moment is a tenth of the first gradient."""
    lora, settings = CASES[case]
    policy = SelectorPolicy if case == "selector" else partial(TokenPolicy, temperature=0.7)
    spec = LearnersSpec(
        {"it": PolicySpec(find_weights(model), policy)}, ModelSettings(device="cpu", dtype=dtype), settings, lora
    )
    batch, steps = batch_for(case), []
    with assemble(spec) as learners:
        learner = learners.by_name["it"]
        if resume:
            learner.load_state_dict(resume)
        for step, part in list(enumerate((batch, batch, batch[:1]), start=1))[bool(resume) :]:
            if in_turns:
                learner.park()
                learner.restore()
                with learning_thread() as thread:
                    list(thread.map(learner.gather, (part[:3], part[3:])))
            metrics = learner.learn(() if in_turns else part, step)
            torch.save({"metrics": metrics, **learner.state_dict()}, path := Path(model, "state.pt"))
            steps.append(torch.load(path))
    return steps


def whole_parameters_kept(model):
    """The most that are alive when FSDP has split a model. On a GPU, each would stay there."""
    shard, kept = Sharder.shard, []

    def watched(self, model, **options):
        before = [weakref.ref(parameter) for parameter in model.parameters()]
        root = shard(self, model, **options)
        gc.collect()
        kept.append(sum(parameter() is not None for parameter in before))
        return root

    with mock.patch.object(Sharder, "shard", watched):
        train("full", model)
    return max(kept)


def most_bytes_while_splitting(model):
    """Of whole parameters in one model that is stored in bfloat16, per parameter; and what its training gave."""
    shard, held = Sharder.shard, []

    def watched(self, model, **options):
        def split(module, **fields):
            whole = sum(own.nbytes for own in model.parameters() if not isinstance(own, DTensor))
            held.append(whole / model.num_parameters())
            return fully_shard(module, **fields)

        with mock.patch("actor_rl.distributed.fsdp.fully_shard", split):
            return shard(self, model, **options)

    with mock.patch.object(Sharder, "shard", watched):
        steps = train("full", model, dtype="bfloat16")
    return max(held), steps


def become(sharded, offload, ranks):
    ranking._joined[-1] = replace(ranks, sharded=sharded, offload=offload)
    ranking._joined[-1].follow() if ranks.rank else None


def set_precision(name, ranks):
    os.environ["ACCELERATE_MIXED_PRECISION"] = name


def main(out):
    torch.set_num_threads(1)
    with ranking.join_ranks() as ranks:
        if ranks.rank:
            return ranks.follow()
        torch.manual_seed(0)
        shape = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1}
        config = Qwen3Config(vocab_size=41, num_hidden_layers=2, head_dim=8, initializer_range=0.2, **shape)
        Qwen3ForCausalLM(config).save_pretrained(model := str(out / "model"))

        ranking._joined[-1] = ranking.Ranks()
        found = {("alone", case): train(case, model) for case in CASES}
        found["alone", "from bfloat16"] = train("full", model, dtype="bfloat16")
        for way in ("ddp", "fsdp", "offload"):
            ranks.tell(change := partial(become, way != "ddp", way == "offload"))
            change(ranks)
            found |= {(way, case): train(case, model) for case in CASES}
            found |= {(way, case, "in turns"): train(case, model, in_turns=True) for case in ("full", "lora")}
            found[way, "resumed"] = train("full", model, resume=torch.load(save(found["alone", "full"][0], out)))
            for precision in ("bf16", "no"):
                ranks.tell(change := partial(set_precision, precision))
                change(ranks)
                if precision == "bf16":
                    found[way, "bf16"] = train("checkpointed and clipped", model)
            if way == "fsdp":
                found["kept"] = whole_parameters_kept(model)
            if way != "ddp":
                found[way, "from bfloat16"] = most_bytes_while_splitting(model)
            ranks.tell(None)
            (update,) = updates_of(batch_for("full"), TRAIN, math.inf)
            shares = deal(update, 2, in_step=way != "ddp", tree_limit=math.inf)
            found[way, "tokens"] = [sum(o.copies * len(o.sample.actions) for rows in s for o in rows) for s in shares]
        torch.save(found, out / "found.pt")


def save(state, out):
    """Loading a state uses its tensors in place."""
    torch.save(state, out / "copy.pt")
    return out / "copy.pt"


if __name__ == "__main__":
    main(Path(sys.argv[1]))
