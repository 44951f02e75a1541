"""A conversation as token ids. Each turn appends to those that were really read and sampled."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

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
    held: object = None
    """While this lives, the sampler keeps what it has read of the conversation."""
    cached_tokens: int = 0
    """Of the prompt, those that a server says it had cached."""


@dataclass(frozen=True)
class _Context:
    """A conversation so far, as text and as ids."""

    text: str
    ids: list[int]
    held: object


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
        prompt = self._continue(text, request.previous.cache if request.previous else None)
        room = min(request.max_tokens, self._context - len(prompt))
        if room <= 0:
            return None
        sampled = await self._sample(prompt, room, request.seed)
        ids = sampled.ids
        context = _Context(text + self._decode(ids), prompt + ids, sampled.held)
        cut_off = ids[-1] not in self._stops
        said = self._format.read(text, self._decode(ids if cut_off else ids[:-1]))
        reply = Reply(said, len(ids), len(prompt), prompt, ids, sampled.logprobs, context)
        reply = replace(reply, cached_tokens=sampled.cached_tokens, cut_off=cut_off)
        return with_calls_read(reply, request.tools) if request.tools else reply

    @abstractmethod
    async def _sample(self, prompt: list[int], room: int, seed: int) -> Sampled:
        """From one to `room` tokens, the stop token included."""

    def _decode(self, ids: list[int]) -> str:
        text: str = self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return text

    def _encode(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return ids

    def _continue(self, text: str, context: object) -> list[int]:
        """Append to the sampled ids, since text does not always tokenize back to them.

        That cannot be done where the template rewrote the history, as Qwen's does to drop thinking.
        """
        if isinstance(context, _Context) and text.startswith(context.text):
            return context.ids + self._encode(text[len(context.text) :])
        return self._encode(text)
