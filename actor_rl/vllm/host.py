"""Getting a server onto given weights, and knowing of each reply that it came from them."""

import logging
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from actor_rl.models.files import Weights
from actor_rl.models.loader import context_length
from actor_rl.vllm.adapter_files import for_vllm, is_trained
from actor_rl.vllm.server import AS_STARTED, Completion, Server
from replay.errors import BadInput, Fatal
from replay.files import cache_folder, digest, portable_path
from replay.settings.schema import ModelSettings

log = logging.getLogger(__name__)

FINGERPRINT_PROMPT, FINGERPRINT_TOKENS = range(2, 10), 64
_MOST_TOKENS_ASKED = 256


@dataclass
class Served:
    """One policy on a server: its model's or adapter's name there, and the label of the whole weights."""

    server: Server
    model: str
    version: str

    async def complete(self, prompt: Sequence[int], **fields: Any) -> Completion:
        # With this salt, no other policy's cached prefix can be taken for ours, even if it was never cleared.
        salt = digest([self.model, self.version])
        completion = await self.server.complete(self.model, prompt, cache_salt=salt, **fields)
        if others := completion.versions - {self.version}:
            raise Fatal(
                f"{self.server.url} sampled from the weights {min(others)!r}, and not from {self.version!r}. It was "
                "restarted, or given another model meanwhile: each whole model that is in use needs its own server."
            )
        return completion

    async def logprobs(self, prompt: Sequence[int], tokens: Sequence[int]) -> dict[int, float]:
        """Of each of `tokens` as the next."""
        found: dict[int, float] = {}
        for first in range(0, len(tokens), _MOST_TOKENS_ASKED):
            asked = list(tokens[first : first + _MOST_TOKENS_ASKED])
            completion = await self.complete(prompt, max_tokens=1, logprob_token_ids=asked)
            given = completion.logprobs.top_logprobs[0]
            try:
                found |= {token: given[f"token_id:{token}"] for token in asked}
            except KeyError as error:
                raise Fatal(f"{self.server.url} ignores logprob_token_ids. Use vLLM 0.35 or later.") from error
        return found

    async def fingerprint(self) -> dict[int, float]:
        """Equal weights give the same one, at least on a server that does nothing else."""
        return await self.logprobs(FINGERPRINT_PROMPT, range(FINGERPRINT_TOKENS))


@dataclass(frozen=True)
class Host:
    """A server that runs `whole`, or a model that `whole` was trained from and can take the place of."""

    server: Server
    whole: Weights
    model: str
    started_on_it: bool

    async def base(self) -> Served:
        await self.server.require_awake()
        version, wanted = await self.server.version(), _label(self.whole)
        if version != wanted and not (version == AS_STARTED and self.started_on_it):
            log.info("Loading %s into %s.", self.whole.name, self.server.url)
            await self.server.load_weights(version := wanted, self.whole.fetch())
        return Served(self.server, self.model, version)

    async def serve(self, weights: Weights) -> Served:
        """`whole`, or an adapter on it."""
        base = await self.base()
        if weights.base is None:
            return base
        folder = weights.fetch()
        # vLLM reads an adapter's folder again whenever it has evicted it, so one that has moved is another.
        name = f"{_label(weights)}-{digest(str(folder.resolve()))[:8]}"
        if name not in {card.id for card in await self.server.cards()}:
            await self.server.load_adapter(name, for_vllm(folder, self.whole, cache_folder() / "served" / name))
        served = Served(self.server, name, base.version)
        await require_applied(served, base, folder, weights.name)
        return served


async def require_applied(adapter: Served, base: Served, folder: Path, name: str) -> None:
    """vLLM loads an adapter whose tensors it cannot place, and ignores them."""
    if is_trained(folder) and await adapter.fingerprint() == await base.fingerprint():
        raise Fatal(
            f"{base.server.url} ignores the adapter {name}: it answers exactly as its base does. vLLM cannot place "
            "its tensors. Run it in this process, or serve a model that it has been merged into."
        )


@asynccontextmanager
async def open_host(weights: Weights, settings: ModelSettings, ancestors: Collection[str] = ()) -> AsyncIterator[Host]:
    """For `weights` or their base. `ancestors` name the models that those were trained from."""
    server, whole = Server(settings), weights.base or weights
    try:
        cards = [card for card in await server.cards() if not card.parent]
        names = {portable_path(name) for card in cards for name in (card.id, card.root) if name}
        own = not names.isdisjoint({whole.name, portable_path(str(whole.folder))})
        if not own and names.isdisjoint(ancestors):
            raise BadInput(
                f"{server.url} runs {', '.join(sorted(names)) or 'no model'}, and not {whole.name}. Start it on that "
                f"model; or, if it is that model, with --served-model-name {whole.name}"
            )
        context = context_length(whole, settings)
        if (longest := cards[0].max_model_len or 0) < context:
            raise BadInput(
                f"{server.url} takes {longest} tokens, and the context of {settings.name} is {context}. Start it with "
                f"--max-model-len {context}, or lower context_tokens."
            )
        yield Host(server, whole, cards[0].id, own)
    finally:
        await server.close()


def _label(weights: Weights) -> str:
    return f"canopy-{digest(weights.facts('weights'))[:16]}"
