"""One optimizer for each policy being trained, in this process or spread over ranks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from actor_rl.distributed.fsdp import Root, ShardedPolicy, Sharder
from actor_rl.distributed.rank_learner import DistributedLearner, RankLearner, obey
from actor_rl.models.adapters import AdapterSet, Mount
from actor_rl.models.files import Weights
from actor_rl.models.loader import device_for, load_base
from actor_rl.recipe import Lora, PolicyGradient
from actor_rl.trainer.parking import Parking
from actor_rl.trainer.policy_gradient import Learner, Learning, Policy
from actor_rl.trainer.ranks import Ranks, current_ranks
from actor_rl.trainer.trainable import Trainable, every_weight, one_adapter
from replay.settings.schema import ModelSettings


@dataclass(frozen=True)
class PolicySpec:
    start: Weights
    policy: Callable[[Mount, Mount], Policy[Any]]
    """From the live weights and the reference. It is pickled."""


@dataclass(frozen=True)
class LearnersSpec:
    """All that a rank needs to build its part. Several policies are adapters on one base."""

    specs: Mapping[str, PolicySpec]
    model: ModelSettings
    train: PolicyGradient
    lora: Lora | None = None
    """The shape of a new adapter. Without it, a policy that starts as a whole model is trained as one."""
    seed: int = 0
    learner: type[Learner[Any]] = Learner

    @property
    def adapters(self) -> bool:
        return bool(self.lora or next(iter(self.specs.values())).start.base)


@dataclass(frozen=True)
class Learners:
    """`model` and `trainables` are whole and current, for sampling and saving."""

    model: PreTrainedModel
    trainables: Mapping[str, Trainable]
    by_name: Mapping[str, Learning]


@contextmanager
def assemble(spec: LearnersSpec) -> Iterator[Learners]:
    ranks = current_ranks()
    ranks.check_device(spec.model.device)
    ranks.tell(partial(_assist, spec))
    model, trainables, learners = _build(spec, ranks)
    if ranks.size == 1:
        yield Learners(model, trainables, learners)
        return
    if ranks.sharded:
        device = "cpu" if spec.model.vllm else spec.model.device
        model, trainables = _load(spec, device)
        trainables = {name: replace(own, reference=own.live) for name, own in trainables.items()}  # Frees a model.
    leaders = {
        name: DistributedLearner(name, RankLearner(learners[name], own.parameters), own.parameters, spec.train, ranks)
        for name, own in trainables.items()
    }
    for leader in leaders.values():
        leader.spread_parameters()
    yield Learners(model, trainables, leaders)
    ranks.tell(None)


def _assist(spec: LearnersSpec, ranks: Ranks) -> None:
    *_, learners = _build(spec, ranks)
    obey({name: RankLearner(learner) for name, learner in learners.items()}, ranks)


def _load(spec: LearnersSpec, device: str, *, to_shard: bool = False) -> tuple[PreTrainedModel, dict[str, Trainable]]:
    specs, train = spec.specs, spec.train
    name, first = next(iter(specs.items()))
    model = load_base(first.start, spec.model.model_copy(update={"device": device}))
    torch.manual_seed(spec.seed)
    if not spec.adapters:
        return model, {name: every_weight(model, train, to_shard=to_shard)}
    adapter_set, lora = AdapterSet(model), spec.lora or Lora()
    return model, {name: one_adapter(adapter_set, name, own.start, lora, train) for name, own in specs.items()}


def _build(spec: LearnersSpec, ranks: Ranks) -> tuple[PreTrainedModel, dict[str, Trainable], dict[str, Learner[Any]]]:
    device = device_for(spec.model)
    model, trainables = _load(spec, "cpu" if ranks.sharded else str(device), to_shard=ranks.sharded)
    policies = {name: spec.specs[name].policy(own.live, own.reference) for name, own in trainables.items()}
    if ranks.sharded:
        limits = {name: policy.tree_limit for name, policy in policies.items()}  # It runs the model, while it is whole.
        live, reference = _shard(model, trainables, Sharder(ranks, device))
        policies = {name: ShardedPolicy(policy, live, reference, limits[name]) for name, policy in policies.items()}
    models = [model]
    for own in trainables.values():
        if not own.is_adapter:
            with own.reference() as fixed:
                models.append(fixed)
    gap, parking = spec.train.max_logprob_gap, Parking(models, device)
    learners = {
        name: spec.learner(policy, trainables[name].parameters, spec.train, gap, ranks, parking)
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
        roots = sharder.shard(model, in_float32=True), sharder.shard(fixed)
    trainables[name] = replace(trainables[name], parameters=list(model.parameters()))
    return roots
