"""The policies of one reinforcement training: their learners, and the server that samples from them, if one does."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from actor_rl.distributed.learners import Learners, LearnersSpec, assemble
from actor_rl.vllm.host import Host
from actor_rl.vllm.publisher import Publisher, prepare
from actor_rl.vllm.transfer import TRANSFERS
from actor_rl.vllm.turns import Turns
from replay.errors import BadInput


@asynccontextmanager
async def open_policies(
    spec: LearnersSpec, host: Host | None, out: Path
) -> AsyncIterator[tuple[Learners, Publisher | None]]:
    shared, way = spec.train.share_gpus, TRANSFERS.get(spec.train.weight_transfer)
    if host is None:
        if shared or way:
            raise BadInput("train.share_gpus and train.weight_transfer are for a model on vLLM. Give its `vllm` URL.")
        with assemble(spec) as learners:
            yield learners, None
        return
    if way and spec.adapters:
        raise BadInput('vLLM takes an adapter only from files. Set train.weight_transfer = "disk".')
    base = await prepare(host, adapters=spec.adapters, shared=shared, transfers=bool(way))
    with assemble(spec) as learners:
        transfer = way(host.server) if way else None
        turns = Turns(host.server, learners.by_name.values()) if shared else None
        async with Publisher(base, host.whole, learners.trainables, out, transfer, turns).opened() as publisher:
            yield learners, publisher
