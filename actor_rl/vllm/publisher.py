"""Keeps a vLLM server on the policy that is being trained."""

import asyncio
import hashlib
import secrets
import shutil
import statistics
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TypeVar

import torch
from pydantic import BaseModel

from actor_rl.models.files import Weights
from actor_rl.trainer.trainable import Trainable
from actor_rl.vllm.adapter_files import for_vllm
from actor_rl.vllm.host import FINGERPRINT_PROMPT, FINGERPRINT_TOKENS, Host, Served, require_applied
from actor_rl.vllm.transfer import Transfer
from actor_rl.vllm.turns import Turns
from replay.errors import BadInput, Fatal, Fault
from replay.records import Record
from replay.store.jsonl import read_record, write_record

FOLDER, PRINTS = "served", "served.json"
_PROBES = [range(first, first + 8) for first in range(2, 42, 8)]
_NOTICEABLE = 0.005
_FAREWELL_SECONDS = 5
T = TypeVar("T")


class _Probe(BaseModel):
    """Some log-probabilities after one prompt, from the trainer and from the server."""

    ours: list[float]
    theirs: list[float]
    weights: str
    """A hash of one trained tensor. On another device, the trainer's values change while its weights do not."""


class _Probes(Record):
    """From when the server last took new weights. It is stored, so that running again does not forget a miss."""

    policies: dict[str, _Probe] = {}


class Publisher:
    """Use it within `opened`. What `served` holds for each trainable follows `publish`."""

    def __init__(
        self,
        base: Served,
        whole: Weights,
        trainables: Mapping[str, Trainable],
        out: Path,
        transfer: Transfer | None = None,
        turns: Turns | None = None,
    ) -> None:
        """`base` is from `prepare`. Without a `transfer`, the server reads the weights from a folder in `out`."""
        self._transfer, self._turns = transfer, turns
        self._server, self._base, self._trainables, self._out = base.server, base.model, trainables, out
        self.served = {name: Served(base.server, base.model, base.version) for name in trainables}
        self._prints = dict(read_record(out / PRINTS, _Probes).policies) if (out / PRINTS).exists() else {}
        self._bare, self._whole, self._checked = base, whole, False

    @asynccontextmanager
    async def opened(self) -> AsyncIterator["Publisher"]:
        try:
            if self._transfer:
                await self._transfer.open()
            yield self
            if self._turns:
                await self._turns.to_sampler()
        finally:
            for farewell in (self.withdraw, *([self._transfer.close] if self._transfer else ())):
                with suppress(Fatal, Fault, TimeoutError):
                    await asyncio.wait_for(farewell(), _FAREWELL_SECONDS)

    def before(self, take_step: Callable[[int], Awaitable[T]]) -> Callable[[int], Awaitable[T]]:
        async def published(step: int) -> T:
            await self.publish(step)
            return await take_step(step)

        return published

    async def publish(self, step: int) -> None:
        """Under a label that was never used, not even by this step of a run that was killed."""
        ours = {name: _probe(trainable) for name, trainable in self._trainables.items()}
        if self._turns:
            await self._server.wake("weights")
        await self.withdraw()
        for name in self._trainables:
            await self._load(name, f"canopy-{name}-{step}-{secrets.token_hex(4)}")
        if self._turns:
            await self._turns.to_sampler()
        if not self._checked:
            for name, served in self.served.items():
                # From then on, `_check_moved` allows for updates that rounding hides.
                if self._trainables[name].is_adapter:
                    folder = self._out / FOLDER / served.model
                    await require_applied(served, self._bare, folder, "that is being trained")
            await self._check_logprobs()
            self._checked = True
        for name, probe in ours.items():
            await self._check_moved(name, probe, step)

    async def make_room(self) -> None:
        """For the learners, once a step's sampling is done."""
        if self._turns:
            await self._turns.to_learners()

    async def withdraw(self) -> None:
        try:
            for served in self.served.values():
                if (adapter := served.model) != self._base:
                    served.model = self._base
                    with suppress(Fatal):
                        await self._server.unload_adapter(adapter)
        finally:
            shutil.rmtree(self._out / FOLDER, ignore_errors=True)

    async def _load(self, name: str, label: str) -> None:
        trainable, folder = self._trainables[name], self._out / FOLDER / label
        if not self._transfer:
            trainable.publish(folder)
        if trainable.is_adapter:
            await self._server.load_adapter(label, for_vllm(folder, self._whole, folder / "renamed"))
            self.served[name].model = label
        else:
            async with self._server.replacing(label, asleep=self._turns is not None):
                await (self._transfer.send(trainable.checkpoint()) if self._transfer else self._server.reload(folder))
            self.served[name].version = label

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

    async def _check_moved(self, name: str, probe: _Probe, step: int) -> None:
        """One update is lost in the gap between two kernels' rounding. But a server that missed it repeats itself."""
        theirs = list((await self.served[name].fingerprint()).values())
        now, before = probe.model_copy(update={"theirs": theirs}), self._prints.get(name)
        if before is None or now.theirs != before.theirs or now.weights == before.weights:
            self._prints[name] = now
            write_record(self._out / PRINTS, _Probes(policies=self._prints))
        elif (torch.tensor(now.ours) - torch.tensor(before.ours)).abs().mean() > _NOTICEABLE:
            raise Fatal(
                f"the sampler of step {step} is not on the current policy: {self._server.url} accepted the new "
                "weights, and answers exactly as before. Restart it, and run the command again."
            )


def _probe(trainable: Trainable) -> _Probe:
    """The trainer's half."""
    with torch.no_grad(), trainable.live() as model:
        logits = model(torch.tensor([FINGERPRINT_PROMPT], device=model.device), use_cache=False).logits[0, -1]
    weights = hashlib.sha256(trainable.parameters[-1].detach().float().cpu().numpy().data).hexdigest()
    return _Probe(ours=logits.float().log_softmax(0)[:FINGERPRINT_TOKENS].tolist(), theirs=[], weights=weights)


async def prepare(host: Host, *, adapters: bool, shared: bool = False, transfers: bool = False) -> Served:
    """Before the training is loaded: the server gets the base of its `adapters`, and leaves GPUs that are `shared`."""
    await (host.server.wake() if shared else host.server.require_awake())
    if transfers and await host.server.half_loaded():
        with suppress(Fatal):  # A transfer that was broken off may still be open, and would bar the next.
            await host.server.once("/finish_weight_update", {})
    base = await host.base() if adapters else Served(host.server, host.model, "")
    if shared:
        await host.server.sleep()
    return base
