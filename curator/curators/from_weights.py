"""Curators from their weights, in this process or on vLLM. A factorized one has both its adapters on one base."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from transformers import PreTrainedModel

from actor_rl.models.adapters import AdapterSet, Mount
from actor_rl.models.files import Weights
from actor_rl.models.loader import load_base
from actor_rl.samplers.in_process import InProcessSampler
from curator.curators.prompt_text import Role
from curator.curators.prompt_tokens import PromptTokenizer
from curator.curators.protocol import Curator, CuratorSettings, FactorizedCurator, HintWriter, JointCurator
from curator.curators.selector import ScoringSelector, score_in_process, score_on_server
from replay.protocols import Actor

if TYPE_CHECKING:  # The client of a server takes a second to import.
    from actor_rl.vllm.host import Served


@dataclass(frozen=True)
class LocalParts:
    model: PreTrainedModel
    mounts: Mapping[Role, Mount]

    def sampler(self, role: Role, reader: PromptTokenizer, settings: CuratorSettings) -> Actor:
        return InProcessSampler(self.model, reader.tokenizer, settings, self.mounts[role])

    def selector(self, reader: PromptTokenizer, settings: CuratorSettings) -> ScoringSelector:
        score = partial(score_in_process, self.mounts["selector"])
        return ScoringSelector(reader, settings.form("selector", reader.fits), score)


@dataclass(frozen=True)
class ServedParts:
    weights: Mapping[Role, Weights]
    served: Mapping[Role, "Served"]

    def sampler(self, role: Role, reader: PromptTokenizer, settings: CuratorSettings) -> Actor:
        from actor_rl.vllm.sampler import VllmSampler

        return VllmSampler(self.served[role], self.weights[role], reader.tokenizer, settings)

    def selector(self, reader: PromptTokenizer, settings: CuratorSettings) -> ScoringSelector:
        score = partial(score_on_server, self.served["selector"])
        return ScoringSelector(reader, settings.form("selector", reader.fits), score)


Parts = LocalParts | ServedParts


def load_parts(weights: Mapping[Role, Weights], settings: CuratorSettings) -> LocalParts:
    adapter_set = AdapterSet(load_base(next(iter(weights.values())), settings))
    mounts = {role: adapter_set.load(f"as_{role}", own) for role, own in weights.items()}
    return LocalParts(adapter_set.model, mounts)


def curator_of(parts: Parts, weights: Mapping[Role, Weights], settings: CuratorSettings) -> Curator:
    reader = PromptTokenizer(next(iter(weights.values())), settings)
    if "joint" in weights:
        return JointCurator(parts.sampler("joint", reader, settings), settings, reader.fits)
    decoder = writer_of(parts, "decoder", reader, settings)
    return FactorizedCurator(parts.selector(reader, settings), decoder, greedy=settings.temperature == 0)


def writer_of(parts: Parts, role: Role, reader: PromptTokenizer, settings: CuratorSettings) -> HintWriter:
    return HintWriter(parts.sampler(role, reader, settings), settings.form(role, reader.fits), settings)
