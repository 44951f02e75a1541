"""Weights that are being trained, beside the fixed ones that they started from."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from actor_rl.models.adapters import AdapterSet, Mount, save_adapter, whole
from actor_rl.models.files import Weights
from actor_rl.models.loader import recomputes
from actor_rl.recipe import Lora, PolicyGradient


@dataclass(frozen=True)
class Trainable:
    live: Mount
    reference: Mount
    parameters: Sequence[torch.nn.Parameter]
    save: Callable[[Path], None]
    publish: Callable[[Path], None]
    """Saves them for a server, in the precision that they were loaded in."""
    is_adapter: bool
    checkpoint: Callable[[], dict[str, torch.Tensor]] = dict
    """What `publish` would write of whole weights, in host memory."""


def every_weight(model: PreTrainedModel, settings: PolicyGradient, *, to_shard: bool = False) -> Trainable:
    """A model that is `to_shard` becomes float32 only as it is split, so that no rank holds all of it that way."""
    reference = copy.deepcopy(model).requires_grad_(False)
    # In half precision an update of a few millionths is rounded away.
    _prepare(model if to_shard else model.float(), settings)
    dtype = reference.dtype

    def state() -> dict[str, torch.Tensor]:
        return {name: parameter.detach().to("cpu", dtype) for name, parameter in model.named_parameters()}

    return Trainable(
        whole(model),
        whole(reference),
        list(model.parameters()),
        save=model.save_pretrained,
        publish=lambda folder: model.save_pretrained(folder, state_dict=state()),
        is_adapter=False,
        # A checkpoint's names and shapes are not always the model's: transformers fuses experts, for one.
        checkpoint=lambda: revert_weight_conversion(model, state()),
    )


def one_adapter(adapter_set: AdapterSet, name: str, start: Weights, lora: Lora, settings: PolicyGradient) -> Trainable:
    """A new adapter of the shape `lora`, or, if `start` is an adapter, that one trained further."""
    live = adapter_set.load(name, start) if start.base else adapter_set.create(name, lora)
    reference = adapter_set.load(name.upper(), start)  # Older PEFT would also save one whose name holds the other's.
    _prepare(adapter_set.model, settings)
    save = partial(save_adapter, adapter_set.model, name, start.base or start)
    return Trainable(live, reference, adapter_set.parameters(name), save, save, is_adapter=True)


def _prepare(model: PreTrainedModel, settings: PolicyGradient) -> None:
    """With dropout, the trainer would score another policy than the one that was sampled."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        if isinstance(getattr(module, "attention_dropout", None), float):
            module.attention_dropout = 0.0
    if recomputes(model, settings.gradient_checkpointing):
        # Transformers renamed it within the range of versions that we support.
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})
