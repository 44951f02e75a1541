"""Which shortcuts fit a model. That is found by trying it, so an architecture needs no entry here."""

import inspect
import logging
import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

log = logging.getLogger(__name__)

_PROBE = list(range(2, 10))


@dataclass(frozen=True)
class Shortcuts:
    separate_head: bool
    """`head_logits` of the decoder's output gives the model's logits, so they can be computed in chunks."""
    plain_cache: bool
    """All that it remembers is keys and values of one shape, which can be cut, joined and masked."""
    windows: tuple[float, ...]
    """How far back each layer attends."""
    ignores_padding: bool
    """Masked tokens on the left change nothing, so prompts of unequal length can be in one batch."""

    @property
    def window(self) -> float:
        return min(self.windows, default=math.inf)


_known: WeakKeyDictionary[PreTrainedModel, Shortcuts] = WeakKeyDictionary()


def bare(model: PreTrainedModel) -> PreTrainedModel:
    """Without PEFT's wrapper. Its adapters are still in its layers."""
    return model.get_base_model() if hasattr(model, "peft_config") and hasattr(model, "get_base_model") else model


def shortcuts(model: PreTrainedModel) -> Shortcuts:
    """The first call runs the model on a few tokens. Under FSDP, every rank must make it."""
    if (model := bare(model)) not in _known:
        training = model.training
        with torch.no_grad():
            _known[model] = found = _try(model.eval())
        model.train(training)
        if not found.separate_head:
            log.warning("%s computes all logits of a sequence at once, which takes more memory.", type(model).__name__)
    return _known[model]


def head_logits(model: PreTrainedModel, hidden: torch.Tensor) -> torch.Tensor:
    """With Granite's and Cohere's scaling, and Gemma's soft cap."""
    config, logits = model.config.get_text_config(), model.get_output_embeddings()(hidden)
    if divisor := getattr(config, "logits_scaling", None):
        logits = logits / divisor
    if factor := getattr(config, "logit_scale", None):
        logits = logits * factor
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = torch.tanh(logits / cap) * cap
    result: torch.Tensor = logits
    return result


def _try(model: PreTrainedModel) -> Shortcuts:
    ids = torch.tensor([_PROBE], device=model.device) % model.config.get_text_config().vocab_size
    output, separate_head = model(input_ids=ids, use_cache=True), False
    with suppress(AttributeError, TypeError, RuntimeError):  # Its parts have other names or other shapes.
        hidden = model.get_decoder()(input_ids=ids, use_cache=True).last_hidden_state
        separate_head = _agree(head_logits(model, hidden), output.logits)
    cache = next((value for value in output.values() if isinstance(value, DynamicCache)), None)
    layers = cache.layers if cache is not None else []
    plain_cache = _is_plain(model, layers)
    windows = tuple(getattr(layer, "sliding_window", math.inf) for layer in layers)
    return Shortcuts(separate_head, plain_cache, windows, plain_cache or _ignores_padding(model, ids))


def _is_plain(model: PreTrainedModel, layers: list[Any]) -> bool:
    config = model.config.get_text_config()
    return (
        # Models without this build their own masks, or take positions from them as ALiBi does.
        bool(getattr(model, "_supports_attention_backend", False))
        and "position_ids" in inspect.signature(model.forward).parameters
        and set(getattr(config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}
        and len(layers) == getattr(config, "num_hidden_layers", None)
        and all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) and layer.keys is not None for layer in layers)
        and len({(part.shape[1], part.shape[-1]) for layer in layers for part in (layer.keys, layer.values)}) == 1
    )


def _ignores_padding(model: PreTrainedModel, ids: torch.Tensor) -> bool:
    rows = ids.repeat(2, 1)
    rows[1, :4] = ids[0, 4:]
    mask = (torch.arange(len(_PROBE), device=ids.device) >= 4).long().repeat(2, 1)
    return _agree(*model(input_ids=rows, attention_mask=mask, use_cache=False).logits[:, 4:])


def _agree(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Both come from the same operations on the same shapes, so half precision needs no wider margin."""
    return one.shape == other.shape and torch.allclose(one.float(), other.float(), rtol=1e-5, atol=1e-5)
