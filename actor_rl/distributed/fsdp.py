"""FSDP: a model's weights, gradients and optimizer state, split among the ranks."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel

from actor_rl.trainer.policy_gradient import Policy
from actor_rl.trainer.ranks import Ranks
from actor_rl.trainer.token_policy import computes_in_bfloat16
from replay.errors import BadInput

_Scores = tuple[torch.Tensor, torch.Tensor]


class Root(torch.nn.Module):
    """FSDP gathers a module's weights when it is called. In a call of this one, work can use any part of the model.

    So the head is gathered once, however many chunks of logits a rank has.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], _Scores]) -> _Scores:
        logprobs, entropy = work()
        return logprobs.clone(), entropy  # FSDP warns of a view.


@dataclass(frozen=True)
class ShardedPolicy:
    policy: Policy[Any]
    live: Root
    reference: Root
    tree_limit: float

    def score(self, samples: Sequence[Any], *, reference: bool = False) -> _Scores:
        scores: _Scores = (self.reference if reference else self.live)(
            partial(self.policy.score, samples, reference=reference)
        )
        return scores


class Sharder:
    def __init__(self, ranks: Ranks, device: torch.device) -> None:
        self._device = device
        half = computes_in_bfloat16(device)
        self._options: dict[str, Any] = {
            "mesh": init_device_mesh(device.type, (ranks.size,)),
            "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32) if half else MixedPrecisionPolicy(),
            "offload_policy": CPUOffloadPolicy(pin_memory=device.type != "cpu") if ranks.offload else OffloadPolicy(),
            "reshard_after_forward": True,
        }

    def shard(
        self, model: PreTrainedModel, whole: Collection[torch.nn.Parameter] = (), *, in_float32: bool = False
    ) -> Root:
        """From host memory, a layer at a time. Every rank keeps all of the parameters in `whole`."""
        if not isinstance(layers := getattr(model.get_decoder(), "layers", None), torch.nn.ModuleList):
            raise BadInput(f"FSDP finds no layers to split in {type(model).__name__}. Launch it without --use_fsdp.")
        for parameter in whole:
            parameter.data = parameter.data.to(self._device)
        root = Root(model)
        for module in (*layers, root):
            fully_shard(module.float() if in_float32 else module, ignored_params=set(whole), **self._options)
            assert isinstance(module, FSDPModule)
            # The loss is already divided by the tokens of the whole batch.
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)
        return root


def gathered(value: torch.Tensor) -> torch.Tensor:
    """Every rank must ask."""
    value = value.detach()
    if not isinstance(value, DTensor):
        return value
    return cast(DTensor, value.to(value.device_mesh.device_type)).full_tensor()


def spread(value: torch.Tensor | None, like: torch.Tensor) -> torch.Tensor:
    """Rank 0's `value`, placed as `like` is. Every rank must ask."""
    device = like.device_mesh.device_type if isinstance(like, DTensor) else like.device
    whole = torch.empty(like.shape, dtype=like.dtype, device=device)
    dist.broadcast(whole if value is None else whole.copy_(value), src=0)
    if not isinstance(like, DTensor):
        return whole
    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None).to(like.device, copy=True)
