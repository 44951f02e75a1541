"""The policies of one training, with their learners: in this process, or on every rank."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from actor_rl.loading import device_for, load_base
from actor_rl.mounting import Mount, Rack
from actor_rl.policy_gradient import Learner, Learning, Policy
from actor_rl.ranks import Ranks, current_ranks
from actor_rl.recipe import Lora, PolicyGradient
from actor_rl.sharding import Root, ShardedPolicy, Sharder
from actor_rl.shares import Leader, Share, obey
from actor_rl.trainable import Trainable, every_weight, one_adapter
from actor_rl.weights import Weights
from replay.settings import ModelSettings


@dataclass(frozen=True)
class Member:
    start: Weights
    policy: Callable[[Mount, Mount], Policy[Any]]
    """From the live weights and the reference. It is pickled."""


@dataclass(frozen=True)
class Blueprint:
    """All that a rank needs to build its part. Several members are adapters on one base."""

    members: Mapping[str, Member]
    model: ModelSettings
    train: PolicyGradient
    lora: Lora | None = None
    """The shape of a new adapter. Without it, a member that starts as a whole model is trained as one."""
    seed: int = 0


@dataclass(frozen=True)
class Team:
    """`model` and `trainables` are whole and current, for sampling and saving."""

    model: PreTrainedModel
    trainables: Mapping[str, Trainable]
    learners: Mapping[str, Learning]


@contextmanager
def assemble(blueprint: Blueprint) -> Iterator[Team]:
    ranks = current_ranks()
    ranks.check_device(blueprint.model.device)
    ranks.tell(partial(_assist, blueprint))
    model, trainables, learners = _build(blueprint, ranks)
    if ranks.size == 1:
        yield Team(model, trainables, learners)
        return
    if ranks.sharded:
        device = "cpu" if blueprint.model.vllm else blueprint.model.device
        model, trainables = _load(blueprint, device)
        trainables = {name: replace(own, reference=own.live) for name, own in trainables.items()}  # Frees a model.
    leaders = {
        name: Leader(name, Share(learners[name], own.parameters), own.parameters, blueprint.train, ranks)
        for name, own in trainables.items()
    }
    for leader in leaders.values():
        leader.spread_parameters()
    yield Team(model, trainables, leaders)
    ranks.tell(None)


def _assist(blueprint: Blueprint, ranks: Ranks) -> None:
    *_, learners = _build(blueprint, ranks)
    obey({name: Share(learner) for name, learner in learners.items()}, ranks)


def _load(blueprint: Blueprint, device: str) -> tuple[PreTrainedModel, dict[str, Trainable]]:
    members, train = blueprint.members, blueprint.train
    name, first = next(iter(members.items()))
    model = load_base(first.start, blueprint.model.model_copy(update={"device": device}))
    torch.manual_seed(blueprint.seed)
    if not (blueprint.lora or first.start.base):
        return model, {name: every_weight(model, train)}
    rack, lora = Rack(model), blueprint.lora or Lora()
    return model, {name: one_adapter(rack, name, own.start, lora, train) for name, own in members.items()}


def _build(blueprint: Blueprint, ranks: Ranks) -> tuple[PreTrainedModel, dict[str, Trainable], dict[str, Learner[Any]]]:
    device = device_for(blueprint.model)
    model, trainables = _load(blueprint, "cpu" if ranks.sharded else str(device))
    policies = {name: blueprint.members[name].policy(own.live, own.reference) for name, own in trainables.items()}
    if ranks.sharded:
        live, reference = _shard(model, trainables, Sharder(ranks, device))
        policies = {name: ShardedPolicy(policy, live, reference) for name, policy in policies.items()}
    # A sampler in this process uses the very weights that are trained.
    gap = blueprint.train.max_logprob_gap if blueprint.model.vllm else math.inf
    learners = {
        name: Learner(policy, trainables[name].parameters, blueprint.train, gap, ranks)
        for name, policy in policies.items()
    }
    return model, trainables, learners


def _shard(model: PreTrainedModel, trainables: dict[str, Trainable], sharder: Sharder) -> tuple[Root, Root]:
    """The live model and the reference. `trainables` is left with the parameters that FSDP made."""
    name = next(iter(trainables))
    if trainables[name].is_adapter:
        # PEFT switches adapters by their requires_grad, which FSDP reads only once. They are small, too.
        root = sharder.shard(model, [parameter for key, parameter in model.named_parameters() if "lora_" in key])
        return root, root
    # FSDP moves each whole parameter to the GPU before it splits it. Whatever still refers to one keeps it there.
    trainables[name] = replace(trainables[name], parameters=())
    with trainables[name].reference() as fixed:
        roots = sharder.shard(model), sharder.shard(fixed)
    trainables[name] = replace(trainables[name], parameters=list(model.parameters()))
    return roots
