"""The policies of one reinforcement training: their learners, and the server that samples from them, if one does."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from actor_rl.distributed.learners import Learners, LearnersSpec, PolicySpec, assemble
from actor_rl.models.files import Weights
from actor_rl.models.loader import load_tokenizer
from actor_rl.samplers.in_process import InProcessSampler
from actor_rl.trainer.token_policy import TokenPolicy
from actor_rl.vllm.host import Host
from actor_rl.vllm.publisher import Publisher, open_publisher, prepare
from actor_rl.vllm.sampler import VllmSampler
from actor_rl.vllm.transfer import TRANSFERS
from actor_rl.vllm.turns import Turns
from curator.curators.from_settings import CuratorModel
from curator.curators.from_weights import LocalParts, ServedParts, writer_of
from curator.curators.prompt_text import Role
from curator.curators.prompt_tokens import PromptTokenizer
from curator.curators.protocol import CuratorSettings
from curator.curators.selector import SelectorPolicy
from curator.training.recipes import ActorConfig, GrpoConfig
from replay.errors import BadInput


@dataclass(frozen=True)
class ActorPolicy:
    learners: Learners
    publisher: Publisher | None
    sampler: VllmSampler | InProcessSampler
    tokenizer: PreTrainedTokenizerBase


@asynccontextmanager
async def open_actor_policy(
    config: ActorConfig, start: Weights, host: Host | None, out: Path
) -> AsyncIterator[ActorPolicy]:
    actor, tokenizer = config.actor, load_tokenizer(start)
    specs = {"actor": PolicySpec(start, partial(TokenPolicy, temperature=config.train.temperature))}
    spec = LearnersSpec(specs, actor, config.train, config.lora, config.seed)
    async with _open_policies(spec, host, out) as (learners, publisher):
        sampler = (
            VllmSampler(publisher.served["actor"], start, tokenizer, actor)
            if publisher
            else InProcessSampler(learners.model, tokenizer, actor, learners.trainables["actor"].live)
        )
        yield ActorPolicy(learners, publisher, sampler, tokenizer)


class CuratorPolicies:
    """A joint curator, or a selector and a decoder. They sample from their whole distribution."""

    def __init__(
        self, start: CuratorModel, settings: CuratorSettings, learners: Learners, publisher: Publisher | None
    ) -> None:
        starts, self.settings, self.publisher = start.weights, settings, publisher
        self.learners = {str(role): learners.by_name[_policy_name(role)] for role in starts}
        self.trainables = {role: learners.trainables[_policy_name(role)] for role in starts}
        parts = (
            ServedParts(starts, {role: publisher.served[_policy_name(role)] for role in starts})
            if publisher
            else LocalParts(learners.model, {role: trainable.live for role, trainable in self.trainables.items()})
        )
        self.writing: Role = "joint" if "joint" in starts else "decoder"
        self.reader = PromptTokenizer(starts[self.writing], settings)
        self.writer = writer_of(parts, self.writing, self.reader, settings)
        self.selector = parts.selector(self.reader, settings) if "selector" in starts else None


@asynccontextmanager
async def open_curator_policies(config: GrpoConfig, start: CuratorModel, out: Path) -> AsyncIterator[CuratorPolicies]:
    temperature = config.train.temperature
    free = {"temperature": temperature, "top_p": 1.0, "top_k": 0, "abstain_below": None}
    settings, writing = start.settings.model_copy(update=free), partial(TokenPolicy, temperature=temperature)
    specs = {
        _policy_name(role): PolicySpec(weights, SelectorPolicy if role == "selector" else writing)
        for role, weights in start.weights.items()
    }
    async with (
        next(iter(start.parts.values())).host() if settings.vllm else nullcontext() as host,
        _open_policies(LearnersSpec(specs, settings, config.train), host, out) as (learners, publisher),
    ):
        yield CuratorPolicies(start, settings, learners, publisher)


def _policy_name(role: Role) -> str:
    """PEFT would take the bare name of a role, such as "decoder", for that of a module."""
    return f"as_{role}"


@asynccontextmanager
async def _open_policies(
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
        async with open_publisher(base, host.whole, learners.trainables, out, transfer, turns) as publisher:
            yield learners, publisher
