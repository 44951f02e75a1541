"""A conversation as token ids. Each turn appends to those that were really read and sampled."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from os.path import commonprefix

import torch
from transformers import GenerationConfig, PreTrainedTokenizerBase

from actor_rl.busy import Busy
from actor_rl.samplers.chat_format import ChatFormat
from replay.actions.text_calls import with_calls_read
from replay.protocols import Reply, Request
from replay.secrets import mask
from replay.settings.schema import ActorSettings, ModelSettings


@dataclass(frozen=True)
class Sampled:
    ids: list[int]
    logprobs: list[float]
    cache: torch.Tensor | None = None


@dataclass(frozen=True)
class _Context:
    """A conversation so far, as text, as ids, and as their cache."""

    text: str
    ids: list[int]
    cache: torch.Tensor | None


def stop_tokens(tokenizer: PreTrainedTokenizerBase, generation: GenerationConfig) -> set[int]:
    ends = generation.eos_token_id
    return {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}


class TokenSampler(ABC):
    """An actor, given a way to sample ids."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, settings: ModelSettings, context: int, stops: set[int]
    ) -> None:
        self._tokenizer, self._settings, self._context, self._stops = tokenizer, settings, context, stops
        verbatim = isinstance(settings, ActorSettings) and settings.keep_thinking
        self._format = ChatFormat(tokenizer, settings.thinking, verbatim=verbatim)
        self.busy = Busy()

    def render(self, request: Request) -> str:
        """The text that the model reads."""
        return mask(self._format.render(request.messages, request.tools))

    async def reply(self, request: Request) -> Reply | None:
        text = self.render(request)
        prompt, cache = self._continue(text, request.previous.cache if request.previous else None)
        room = min(request.max_tokens, self._context - len(prompt))
        if room <= 0:
            return None
        sampled = await self._sample(prompt, cache, room, request.seed)
        ids = sampled.ids
        context = _Context(text + self._decode(ids), prompt + ids, sampled.cache)
        said = self._format.read(text, self._decode(ids[:-1] if ids[-1] in self._stops else ids))
        reply = Reply(said, len(ids), len(prompt), prompt, ids, sampled.logprobs, context)
        return with_calls_read(reply, request.tools) if request.tools else reply

    @abstractmethod
    async def _sample(self, prompt: list[int], cache: torch.Tensor | None, room: int, seed: int) -> Sampled:
        """From one to `room` tokens, the stop token included."""

    def _decode(self, ids: list[int]) -> str:
        text: str = self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return text

    def _encode(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return ids

    def _continue(self, text: str, context: object) -> tuple[list[int], torch.Tensor | None]:
        """Append to the sampled ids, since text does not always tokenize back to them."""
        if not isinstance(context, _Context):
            return self._encode(text), None
        if text.startswith(context.text):
            return context.ids + self._encode(text[len(context.text) :]), context.cache
        # The template rewrote the history, as Qwen's does to drop thinking. What comes before that is still good.
        ids = self._encode(text)
        shared = len(commonprefix([ids[:-1], context.ids[:-1]]))
        return ids, context.cache[:, :, :, :shared] if shared and context.cache is not None else None
