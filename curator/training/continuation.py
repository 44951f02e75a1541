"""Defaults that depend on the model. A training that has begun keeps those that it began with."""

import logging

from actor_rl.models.files import Weights
from actor_rl.models.loader import load_outline, load_tokenizer
from actor_rl.models.lora_targets import default_targets
from actor_rl.recipe import Lora
from actor_rl.samplers.chat_format import ChatFormat
from replay.protocols import Facts
from replay.settings.schema import ActorSettings
from replay.store.migrate import drops_thinking, lora_targets_of

log = logging.getLogger(__name__)


def with_targets(lora: Lora, start: Weights, begun: Facts) -> Lora:
    targets = lora.target_modules or lora_targets_of(begun) or default_targets(load_outline(start))
    return lora.model_copy(update={"target_modules": targets})


def trains_verbatim(actor: ActorSettings, start: Weights, begun: Facts) -> bool:
    """With thinking off, Qwen's templates put an empty <think> block before a new reply and drop it from old ones.

    Each turn would then be a training sequence of its own, at a cost that is quadratic in the turns.
    """
    if actor.keep_thinking or drops_thinking(begun):
        return actor.keep_thinking
    if drops := ChatFormat(load_tokenizer(start), actor.thinking).drops_empty_thinking:
        log.info("Training with actor.keep_thinking = true, so that an episode is one sequence. Thinking stays off.")
    return drops
