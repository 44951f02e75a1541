"""Load a chat model and its tokenizer."""

import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from actor_rl.models.adapters import AdapterSet
from actor_rl.models.files import Weights, explained
from replay.errors import BadInput
from replay.settings.schema import ModelSettings

CPU_SIZED_BYTES = 2 * 2**30
_SMALL_PARAMETERS = 20_000_000


def load_model(weights: Weights, settings: ModelSettings) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    adapter_set = AdapterSet(load_base(weights, settings))
    adapter_set.load("default", weights)
    return adapter_set.model, load_tokenizer(weights)


def device_for(settings: ModelSettings) -> torch.device:
    if settings.device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.device(settings.device)
    except RuntimeError as error:
        raise BadInput(f"{settings.device!r} is not a device, such as cpu or cuda:0") from error


def context_length(weights: Weights, settings: ModelSettings) -> int:
    """Needs no tensors."""
    with explained(whole := weights.base or weights):
        return settings.context_tokens or longest_context(AutoConfig.from_pretrained(whole.folder))


def longest_context(config: PreTrainedConfig) -> int:
    if not (tokens := getattr(config.get_text_config(), "max_position_embeddings", None)):
        raise BadInput(f"the config of this {config.model_type} model states no context length. Set context_tokens.")
    return int(tokens)


def load_outline(weights: Weights) -> PreTrainedModel:
    """The layers of the model itself, or of the one under an adapter, with no tensors in them."""
    with explained(whole := weights.base or weights), torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(whole.folder))


def load_base(weights: Weights, settings: ModelSettings) -> PreTrainedModel:
    """The model itself, or the one under an adapter."""
    transformers.logging.disable_progress_bar()
    whole = weights.base or weights
    with explained(whole):
        device = device_for(settings)
        # Half precision is slow on most CPUs. The size decides and not the device, which is no part of an identity.
        size = sum(file.stat().st_size for file in whole.fetch().glob("*.safetensors"))
        dtype = "float32" if settings.dtype == "auto" and size < CPU_SIZED_BYTES else settings.dtype
        model = AutoModelForCausalLM.from_pretrained(whole.folder, dtype=dtype).to(device)
    # Threads gain nothing on a small model, and their busy waiting takes cores from the engine.
    if settings.threads or model.num_parameters() < _SMALL_PARAMETERS:
        torch.set_num_threads(settings.threads or 1)
    return model.eval()


def recomputes(model: PreTrainedModel, chosen: bool | None) -> bool:
    """Whether to train with gradient checkpointing. Without it, even a model of 350M keeps over 2 MB for each token."""
    by_default = model.supports_gradient_checkpointing and model.num_parameters() >= _SMALL_PARAMETERS
    return bool(by_default if chosen is None else chosen)


def load_tokenizer(weights: Weights) -> PreTrainedTokenizerBase:
    has_own = (weights.folder / "tokenizer_config.json").exists()
    with explained(weights):
        tokenizer = AutoTokenizer.from_pretrained((weights if has_own else weights.base or weights).folder)
    if not tokenizer.chat_template:
        raise BadInput(f"{weights.name} has no chat template. Use an instruction-tuned model.")
    return tokenizer
