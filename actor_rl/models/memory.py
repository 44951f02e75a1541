"""The memory that a model needs, by arithmetic on its config. No weights are loaded."""

from dataclasses import dataclass

import psutil
import torch

from actor_rl.models.files import Weights
from actor_rl.models.loader import CPU_SIZED_BYTES, context_length, device_for, load_outline, recomputes
from actor_rl.recipe import Lora
from replay.settings.schema import ModelSettings

_FULL_BYTES, _ADAPTER_BYTES = 16, 20
"""For each trained parameter: its value, its gradient and AdamW's two moments; for an adapter, the reference too."""
_LOGIT_BYTES, _MOST_LOGITS = 12, 2**27


@dataclass(frozen=True)
class Need:
    fixed: int
    """Whatever the batch."""
    most: int
    """With the batch that was asked about."""


class Footprint:
    def __init__(self, weights: Weights, settings: ModelSettings) -> None:
        self._outline = model = load_outline(weights)
        self._config, self._settings = model.config.get_text_config(), settings
        self._parameters, self.context = model.num_parameters(), context_length(weights, settings)
        self._edges = sum(sum(m.weight.shape) for m in model.get_decoder().modules() if isinstance(m, torch.nn.Linear))
        stored = model.dtype.itemsize
        automatic = 4 if stored * self._parameters < CPU_SIZED_BYTES else stored
        self._size: int = automatic if settings.dtype == "auto" else getattr(torch, settings.dtype).itemsize

    def sampling(self, sequences: int, tokens: int, shared: int = 0) -> Need:
        """The `shared` tokens are held once. Every layer is counted, which is too much for a hybrid model."""
        config, fixed = self._config, self._parameters * self._size
        heads = getattr(config, "num_attention_heads", 1)
        channels = getattr(config, "head_dim", None) or config.hidden_size // heads
        width = channels * (getattr(config, "num_key_value_heads", None) or heads)
        # Each sequence keeps its cache, and a batch has a packed copy.
        copies = sequences + min(sequences, self._settings.batch_size)
        held = (
            shared
            + max(0, min(tokens, self.context) - shared) * copies
            + (self._settings.cache_tokens if tokens else 0)
        )
        return Need(fixed, fixed + 2 * config.num_hidden_layers * width * self._size * held)

    def training(self, lora: Lora | None, tokens: int, *, checkpointing: bool | None) -> Need:
        """`tokens` are those of one pass. Without `lora`, every weight is trained beside a fixed copy."""
        config = self._config
        trained = _ADAPTER_BYTES * lora.r * self._edges if lora else _FULL_BYTES * self._parameters
        fixed = self._parameters * self._size + trained
        layer = 12 * config.hidden_size + 4 * (getattr(config, "intermediate_size", None) or 4 * config.hidden_size)
        layers = config.num_hidden_layers
        kept = layers * config.hidden_size + layer if recomputes(self._outline, checkpointing) else layers * layer
        logits = _LOGIT_BYTES * min(tokens * config.vocab_size, _MOST_LOGITS)
        return Need(fixed, fixed + kept * tokens * self._size + logits)


def device_memory(settings: ModelSettings) -> int:
    device = device_for(settings)
    if device.type == "cuda" and torch.cuda.is_available():
        return int(torch.cuda.get_device_properties(device).total_memory)
    return int(psutil.virtual_memory().total)
