"""Whether a device can train at full size: the real trainers on a Qwen3 with random weights and random tokens."""

import gc
import math
import random
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel, Qwen3Config

from actor_rl.models.adapters import AdapterSet
from actor_rl.models.files import Weights, find_weights, first_line
from actor_rl.models.loader import load_tokenizer
from actor_rl.models.tree_attention import tree_limit
from actor_rl.recipe import Lora, PolicyGradient
from actor_rl.samplers.batch_decoder import Generation, advance
from actor_rl.samplers.prefix_cache import PrefixCache
from actor_rl.trainer.micro_batches import Experience
from actor_rl.trainer.policy_gradient import Learner
from actor_rl.trainer.ranks import Ranks
from actor_rl.trainer.token_policy import TokenPolicy
from actor_rl.trainer.token_traces import Tokens
from actor_rl.trainer.trainable import one_adapter
from curator.curators.protocol import CuratorSettings
from curator.curators.selector import StepOptions, score_options
from curator.training.recipes import SftConfig, Shape
from curator.training.trl_trainers import sft_trainer
from replay.files import bundled
from replay.settings.schema import ModelSettings

_MENU_STEPS, _GROUP, _SAMPLED = 20, 8, 32
_Step = Callable[[], float]
"""Does the work once, and returns a figure that is above 0 and finite if it came out right."""


@dataclass(frozen=True)
class Result:
    name: str
    tokens_per_second: float | None = None
    peak_gib: float | None = None
    problem: str | None = None


def trials(shape: Shape, tokens: int, device: torch.device) -> Iterator[Result]:
    """Each with a LoRA as CuratorRL's, gradient checkpointing, and a loss at every token. A group has 8 samples."""
    rng = random.Random(0)
    ids = tuple(rng.randrange(shape.vocab_size) for _ in range(tokens))
    prepared: dict[str, Callable[[PreTrainedModel, tuple[int, ...], Path], _Step]] = {
        "SFT step": _sft,
        "policy-gradient step": _policy_gradient,
        "step on a group": partial(_policy_gradient, group=_GROUP),
        "sampling a group": _sampling,
        "selector": _selector,
    }
    for name, prepare in prepared.items():
        _forget_peak(device)
        try:
            with tempfile.TemporaryDirectory() as folder:
                seconds, figure = _time(prepare(_model(shape, tokens, device), ids, Path(folder)))
        except torch.OutOfMemoryError:
            yield Result(name, peak_gib=_peak(device) / 2**30, problem="it ran out of memory")
            continue
        except Exception as error:  # Whatever a driver, a kernel or a compiler raises is this check's finding.
            yield Result(name, peak_gib=_peak(device) / 2**30, problem=f"{type(error).__name__}: {first_line(error)}")
            continue
        problem = None if 0 < figure < math.inf else f"its gradient or its scores came out as {figure}"
        yield Result(name, tokens / seconds, _peak(device) / 2**30, problem)


def _time(step: _Step) -> tuple[float, float]:
    """The second time, when kernels have been chosen. Reading the figure waits for the device."""
    step()
    began = time.perf_counter()
    figure = step()
    return time.perf_counter() - began, figure


def _model(shape: Shape, tokens: int, device: torch.device) -> PreTrainedModel:
    config = Qwen3Config(**shape.model_dump(), max_position_embeddings=tokens + 64, tie_word_embeddings=False)
    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(
            config, dtype=torch.float32 if device.type == "cpu" else torch.bfloat16
        ).eval()


def _sft(model: PreTrainedModel, ids: tuple[int, ...], folder: Path) -> _Step:
    config = SftConfig(
        out=str(folder), labels="", curator=CuratorSettings(), epochs=1, batch_size=1, gradient_checkpointing=True
    )
    # The trainer wants a tokenizer for padding, and one row needs none.
    tokenizer = load_tokenizer(find_weights(str(bundled("adapters/base"))))
    model.config.eos_token_id = model.generation_config.eos_token_id = tokenizer.eos_token_id
    model.config.pad_token_id = model.generation_config.pad_token_id = tokenizer.pad_token_id
    trainer = sft_trainer(config, model, tokenizer, [{"input_ids": list(ids)}], Ranks())
    trainer.args.save_strategy = "no"

    def step() -> float:
        trainer.train()
        return float(trainer.state.log_history[0]["grad_norm"])

    return step


def _policy_gradient(model: PreTrainedModel, ids: tuple[int, ...], folder: Path, group: int = 1) -> _Step:
    settings = PolicyGradient(gradient_checkpointing=True)
    own = one_adapter(AdapterSet(model), "trial", Weights("random", folder, None, None), Lora(), settings)
    learner = Learner(TokenPolicy(own.live, own.reference, settings.temperature), own.parameters, settings)
    episodes = [Tokens(one, tuple(range(1, len(one))), (0.0,) * (len(one) - 1)) for one in _group(ids, group)]
    return lambda: learner.learn([Experience([episode], 1.0) for episode in episodes], 1)["grad_norm"]


def _sampling(model: PreTrainedModel, ids: tuple[int, ...], folder: Path) -> _Step:
    assert tree_limit(model)

    def step() -> float:
        group = [Generation(list(prompt), _SAMPLED, random.Random(0)) for prompt in _group(ids, _GROUP)]
        advance(model, PrefixCache(0), group, ModelSettings(), (), _SAMPLED)
        return -sum(sum(generation.logprobs) for generation in group)

    return step


def _group(ids: tuple[int, ...], size: int) -> list[tuple[int, ...]]:
    """Sequences that share the first half of `ids`, and each take a part of the rest."""
    half = len(ids) // 2
    return [ids[:half] + ids[half:][part::size] for part in range(size)]


def _selector(model: PreTrainedModel, ids: tuple[int, ...], folder: Path) -> _Step:
    mount = AdapterSet(model).create("trial", Lora())
    options = StepOptions(ids, tuple((*ids[:5], step_id, *ids[5:7]) for step_id in range(_MENU_STEPS)))

    def step() -> float:
        with torch.no_grad(), mount() as adapted:
            return float(score_options(adapted, options).std())

    return step


def _forget_peak(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    else:
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")


def _peak(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1024 if sys.platform == "linux" else 1)
