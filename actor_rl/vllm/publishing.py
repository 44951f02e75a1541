"""Keeps a vLLM server on the policy that is being trained."""

import asyncio
import secrets
import shutil
import statistics
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch

from actor_rl.trainable import Trainable
from actor_rl.vllm.serving import FINGERPRINT_PROMPT, FINGERPRINT_TOKENS, Host, Served
from replay.errors import BadInput, Fatal, Fault

FOLDER = "served"
_PROBES = [range(first, first + 8) for first in range(2, 42, 8)]
_NOTICEABLE = 0.005
_FAREWELL_SECONDS = 5
T = TypeVar("T")


@dataclass(frozen=True)
class _Print:
    """Some log-probabilities after one prompt, from the trainer and from the server."""

    ours: torch.Tensor
    theirs: Mapping[int, float]


class Publisher:
    """Use `open_publisher` to get one. What `served` holds for each trainable follows `publish`."""

    def __init__(self, base: Served, trainables: Mapping[str, Trainable], folder: Path) -> None:
        self._server, self._base, self._trainables, self._folder = base.server, base.model, trainables, folder
        self.served = {name: Served(base.server, base.model, base.version) for name in trainables}
        self._prints: dict[str, _Print] = {}

    def before(self, take_step: Callable[[int], Awaitable[T]]) -> Callable[[int], Awaitable[T]]:
        async def published(step: int) -> T:
            await self.publish(step)
            return await take_step(step)

        return published

    async def publish(self, step: int) -> None:
        """Under a label that was never used, not even by this step of a run that was killed."""
        await self.withdraw()
        for name, trainable in self._trainables.items():
            label = f"canopy-{name}-{step}-{secrets.token_hex(4)}"
            trainable.publish(folder := self._folder / label)
            if trainable.is_adapter:
                await self._server.load_adapter(label, folder)
                self.served[name].model = label
            else:
                await self._server.load_weights(label, folder)
                self.served[name].version = label
        if not self._prints:
            await self._check_logprobs()
        for name in self._trainables:
            await self._check_moved(name, step)

    async def withdraw(self) -> None:
        try:
            for served in self.served.values():
                if (adapter := served.model) != self._base:
                    served.model = self._base
                    with suppress(Fatal):
                        await self._server.unload_adapter(adapter)
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)

    async def _check_logprobs(self) -> None:
        """A token that is the only choice has probability 1, unless the server reports from before its sampling."""
        served = next(iter(self.served.values()))
        forced = [await served.complete(prompt, max_tokens=1, top_k=1) for prompt in _PROBES]
        # Not each of them, since two tokens can tie.
        if statistics.median(completion.logprobs.token_logprobs[0] for completion in forced) < -1e-6:
            raise BadInput(
                f"the log-probabilities of {self._server.url} ignore the temperature. "
                "Start it with --logprobs-mode processed_logprobs."
            )

    async def _check_moved(self, name: str, step: int) -> None:
        """One update is lost in the gap between two kernels' rounding. But a server that missed it repeats itself."""
        with torch.no_grad(), self._trainables[name].live() as model:
            logits = model(torch.tensor([FINGERPRINT_PROMPT], device=model.device), use_cache=False).logits[0, -1]
        now = _Print(logits.float().log_softmax(0)[:FINGERPRINT_TOKENS], await self.served[name].fingerprint())
        before, self._prints[name] = self._prints.get(name, now), now
        if now.theirs == before.theirs and (now.ours - before.ours).abs().mean() > _NOTICEABLE:
            raise Fatal(
                f"the sampler of step {step} is not on the current policy: {self._server.url} accepted the new "
                "weights, and answers exactly as before. Restart it, and run the command again."
            )


@asynccontextmanager
async def open_publisher(host: Host, trainables: Mapping[str, Trainable], out: Path) -> AsyncIterator[Publisher]:
    """The server reads the weights from a folder in `out`."""
    adapters = all(trainable.is_adapter for trainable in trainables.values())
    base = await host.base() if adapters else Served(host.server, host.model, "")
    publisher = Publisher(base, trainables, out / FOLDER)
    try:
        yield publisher
    finally:
        with suppress(Fault, TimeoutError):
            await asyncio.wait_for(publisher.withdraw(), _FAREWELL_SECONDS)
