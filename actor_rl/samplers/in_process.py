"""A transformers model as an actor. Concurrent episodes are batched, and a prefix that they share is read once."""

import asyncio
import random

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from actor_rl.models.adapters import Mount, whole
from actor_rl.models.loader import longest_context
from actor_rl.models.tree_attention import tree_limit
from actor_rl.samplers.batch_decoder import Generation, advance
from actor_rl.samplers.plain_decoder import advance_plainly
from actor_rl.samplers.prefix_cache import PrefixCache
from actor_rl.samplers.token_sampler import Sampled, TokenSampler, stop_tokens
from replay.errors import Fatal
from replay.settings.schema import ModelSettings

_ROUND_TOKENS = 64
_PAUSES = (0.02,) * 8
_CPU_PAUSES = (0.03, *(0.08,) * 12)
"""On a CPU a round takes a core from the worlds, so it is worth waiting longer for."""


class InProcessSampler(TokenSampler):
    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        settings: ModelSettings,
        mount: Mount | None = None,
    ) -> None:
        """`mount` chooses among the adapters that `model` holds."""
        context = settings.context_tokens or longest_context(model.config)
        super().__init__(tokenizer, settings, context, stop_tokens(tokenizer, model.generation_config))
        self._mount = mount or whole(model)
        self._pauses = _CPU_PAUSES if model.device.type == "cpu" else _PAUSES
        self._queue: list[tuple[Generation, asyncio.Future[None]]] = []
        self._serving: asyncio.Task[None] | None = None
        self._cache = PrefixCache(settings.cache_tokens)
        self._cached_under: list[int] | None = None
        """The weights that filled the cache, as torch's counts of their changes."""

    async def _sample(self, prompt: list[int], room: int, seed: int) -> Sampled:
        generation = Generation(list(prompt), room, random.Random(seed))
        finished: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._queue.append((generation, finished))
        if self._serving is None or self._serving.done():
            self._serving = asyncio.create_task(self._serve())
        await finished
        return Sampled(generation.ids[len(prompt) :], generation.logprobs, generation.held)

    async def _serve(self) -> None:
        """Decode in short rounds, so that a new request never waits for a long reply to end."""
        while self._queue:
            await self._gather()
            self._queue = [(generation, future) for generation, future in self._queue if not future.done()]
            batch = self._queue[: self._settings.batch_size]
            if not batch:
                continue
            generations = [generation for generation, _ in batch]
            try:
                await asyncio.to_thread(self._advance, generations)
            except Exception as error:
                advice = " Lower batch_size or --concurrency." if isinstance(error, torch.OutOfMemoryError) else ""
                for _, future in batch:
                    if not future.done():
                        future.set_exception(Fatal(f"{self._settings.name} failed while sampling: {error}{advice}"))
            for generation, future in batch:
                if generation.finished and not future.done():
                    future.set_result(None)

    def _advance(self, generations: list[Generation]) -> None:
        with self.busy(), self._mount() as model:
            if not tree_limit(model):
                advance_plainly(model, generations, self._settings, self._stops)
                return
            weights = [parameter._version for parameter in model.parameters()]
            if weights != self._cached_under:
                self._cache = PrefixCache(self._settings.cache_tokens)
            self._cached_under = None  # A round that fails leaves segments half read.
            advance(model, self._cache, generations, self._settings, self._stops, _ROUND_TOKENS)
            self._cached_under = weights

    async def _gather(self) -> None:
        """A round costs much the same at any batch size, so wait a moment while requests keep coming."""
        for seconds in self._pauses:
            waiting = len(self._queue)
            if waiting >= self._settings.batch_size:
                return
            await asyncio.sleep(seconds)
            if len(self._queue) == waiting:
                return
