"""The network: its weights, its LoRA adapters and its prefix cache."""

import inspect
import json
import re
from argparse import Namespace
from collections import OrderedDict
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

BLOCK, MAX_BLOCKS = 16, 2048
LORA_TARGETS = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}
LORA_TARGETS |= {"in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"}
UNSUPPORTED = ("modules_to_save", "use_dora", "lora_bias", "alora_invocation_tokens", "layer_replication")
UNSUPPORTED += ("use_bdlora", "use_qalora")
PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "lora_ga")

Factors = dict[str, tuple[torch.Tensor, torch.Tensor]]


@dataclass(frozen=True)
class Adapter:
    id: int
    name: str
    path: str


def read_adapter(folder: Path, max_rank: int) -> Factors:
    """A and scaled B by module. As in vLLM, only the last part of a module's name is checked."""
    config = json.loads((folder / "adapter_config.json").read_text())
    if missing := {"r", "lora_alpha", "target_modules"} - set(config):
        raise ValueError(f"Missing required configuration fields: {missing}")
    if features := [name for name in UNSUPPORTED if config.get(name)]:
        raise ValueError(f"vLLM does not support {', '.join(features)}")
    if config.get("bias", "none") != "none" or config.get("init_lora_weights", True) not in PLAIN_INITS:
        raise ValueError("vLLM does not support this bias or init_lora_weights")
    if config.get("rank_pattern") or config.get("alpha_pattern"):
        raise NotImplementedError("the loopback server does not implement rank_pattern or alpha_pattern")
    if config["r"] > max_rank:
        raise ValueError(f"LoRA rank {config['r']} is greater than max_lora_rank {max_rank}.")
    files = [file for end in ("safetensors", "bin", "pt") if (file := folder / f"adapter_model.{end}").is_file()]
    if not files:
        raise ValueError(f"{folder} doesn't contain tensors")
    tensors = load_file(files[0]) if files[0].suffix == ".safetensors" else torch.load(files[0], weights_only=True)
    halves: dict[str, dict[str, torch.Tensor]] = {}
    for name, tensor in tensors.items():
        if re.search(r"\.(embed_tokens|lm_head)\.(lora_|base_layer\.weight)", name):
            continue  # vLLM takes these and, by default, does not apply them.
        if not (match := re.fullmatch(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight", name)):
            raise ValueError(f"{name} is unsupported LoRA weight")
        if match[1].rpartition(".")[2] not in LORA_TARGETS:
            raise ValueError(f"expected target modules in {sorted(LORA_TARGETS)} but received {match[1]}")
        halves.setdefault(match[1], {})[match[2]] = tensor.clone()  # The file may be rewritten under its mapping.
    if not tensors:
        raise ValueError("the adapter has no tensors")
    scale = config["lora_alpha"] / config["r"] ** (0.5 if config.get("use_rslora") else 1)
    return {module: (half["A"], half["B"] * scale) for module, half in halves.items()}


class Model:
    """Built once: `from_pretrained` and peft change torch's global state, which a serving thread must not."""

    def __init__(self, args: Namespace):
        self.args = args
        whole = AutoConfig.from_pretrained(args.model, revision=args.revision, local_files_only=True)
        self.config = whole.get_text_config()
        self.hybrid = "linear_attention" in (getattr(self.config, "layer_types", None) or ())
        # `auto` never serves in float32.
        auto = "float16" if self.config.dtype == torch.float16 else "bfloat16"
        self.dtype = getattr(torch, auto if args.dtype == "auto" else args.dtype)
        with torch.random.fork_rng(devices=[]):
            self.network = AutoModelForCausalLM.from_pretrained(
                args.model, revision=args.revision, dtype=self.dtype, local_files_only=True
            ).requires_grad_(False)
        for weight in self.network.parameters():
            weight.data = weight.data.clone()  # The file may be rewritten under its mapping.
        self.source, self.whole = args.model, True
        self.has_tower = whole is not self.config and not args.language_model_only
        self.asleep: set[str] = set()
        self.resident: OrderedDict[int, Factors] = OrderedDict()
        self.active: Factors = {}
        self.blocks: OrderedDict[int, list[tuple[torch.Tensor, torch.Tensor]]] = OrderedDict()
        self.targets = {name: one for name, one in self.network.named_modules() if name.split(".")[-1] in LORA_TARGETS}
        if whole is not self.config:  # vLLM serves the model with its vision tower, so the layers have longer names.
            self.targets = {name.replace("model.", "model.language_model."): one for name, one in self.targets.items()}
        for name, module in self.targets.items() if args.enable_lora else ():
            module.register_forward_hook(partial(self.add_lora, name))
        # transformers renamed this argument within the supported range.
        self.past = "cache" if "cache" in inspect.signature(self.network.forward).parameters else "past_key_values"

    def add_lora(self, name, _module, inputs, output):
        if name in self.active:
            a, b = self.active[name]
            return output + inputs[0] @ a.T.to(self.dtype) @ b.T.to(self.dtype)

    def fetch(self, adapter: Adapter, again: bool = False) -> Factors:
        """An adapter that was evicted is read from its folder again, whatever the folder holds by then."""
        self.require("weights")
        if again or adapter.id not in self.resident:
            factors = read_adapter(Path(adapter.path).expanduser(), self.args.max_lora_rank)
            for name in factors.keys() & self.targets.keys():
                if (factors[name][1] @ factors[name][0]).shape != self.targets[name].weight.shape:
                    raise ValueError(f"the size of the adapter's {name} must match the model's")
            self.resident[adapter.id] = factors
        self.resident.move_to_end(adapter.id)
        if len(self.resident) > self.args.max_cpu_loras:
            self.resident.popitem(last=False)
        return self.resident[adapter.id]

    def reload(self, weights_path: str | None = None) -> None:
        """Leaves the prefix cache as it is, and likewise any weight that the checkpoint lacks."""
        # vLLM drops the old weights before it opens the new, so a failure leaves it none until a reload succeeds.
        self.source, self.whole = weights_path or self.source, False
        if not (files := sorted(Path(self.source).glob("*.safetensors"))):
            raise RuntimeError(f"Cannot find any model weights with `{self.source}`")
        for file in files:
            self.take(load_file(file))
        self.whole = True

    def take(self, tensors: dict[str, torch.Tensor]) -> None:
        self.require("weights")
        weights = self.network.state_dict()
        for name, tensor in tensors.items():
            name = name.replace("model.language_model.", "model.")
            if name not in weights or weights[name].shape != tensor.shape:
                raise ValueError(f"There is no module or parameter named {name!r} of shape {list(tensor.shape)}")
            weights[name].copy_(tensor)

    def require(self, *parts: str) -> None:
        if self.asleep.intersection(parts):
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def keys(self, tokens: list[int], adapter: Adapter | None, salt: str | None) -> list[int]:
        """One key per full block. An adapter counts by name and path, and the weights do not count at all."""
        chain = [hash((adapter and (adapter.name, adapter.path), salt))]
        for end in range(BLOCK, len(tokens) + 1, BLOCK):
            chain.append(hash((chain[-1], *tokens[end - BLOCK : end])))
        return chain[1:] if self.args.enable_prefix_caching and not self.hybrid else []

    def recall(self, keys: list[int]) -> DynamicCache:
        found, cache = [], DynamicCache(config=self.config if self.hybrid else None)
        for key in keys:
            if key not in self.blocks:
                break
            self.blocks.move_to_end(key)
            found.append(self.blocks[key])
        for layer, pairs in enumerate(zip(*found, strict=True)):
            cache.update(*(torch.cat(parts, dim=2) for parts in zip(*pairs, strict=True)), layer)
        return cache

    def remember(self, keys: list[int], cache: DynamicCache) -> None:
        for index, key in enumerate(keys):
            if key not in self.blocks:
                span = (..., slice(index * BLOCK, (index + 1) * BLOCK), slice(None))
                self.blocks[key] = [(layer.keys[span].clone(), layer.values[span].clone()) for layer in cache.layers]
        while len(self.blocks) > MAX_BLOCKS:
            self.blocks.popitem(last=False)

    def logits(self, tokens: list[int], cache: DynamicCache, adapter: Adapter | None, every: bool) -> torch.Tensor:
        """Runs the tokens that the cache does not hold yet. Returns the last row, or every row."""
        self.require("weights", "kv_cache")
        if not self.whole:
            raise RuntimeError("the last reload failed")
        self.active = self.fetch(adapter) if adapter else {}
        new = torch.tensor([tokens[cache.get_seq_length() :]])
        with torch.no_grad():
            return self.network(new, use_cache=True, logits_to_keep=1 - every, **{self.past: cache}).logits[0].float()
