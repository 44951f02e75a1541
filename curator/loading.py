"""Curators from their weights, in this process or on vLLM. A factorized one has both its adapters on one base."""

from collections.abc import Mapping
from dataclasses import dataclass

from transformers import PreTrainedModel

from actor_rl.loading import load_base
from actor_rl.mounting import Mount, Rack
from actor_rl.samplers.in_process import InProcessSampler
from actor_rl.vllm.sampler import VllmSampler
from actor_rl.vllm.serving import Served
from actor_rl.weights import Weights
from curator.curators import Curator, CuratorSettings, FactorizedCurator, JointCurator, Writer
from curator.reading import Reader
from curator.rendering import Role
from curator.selecting import LocalSelector, MenuSelector, ServedSelector
from replay.protocols import Actor


@dataclass(frozen=True)
class LocalParts:
    model: PreTrainedModel
    mounts: Mapping[Role, Mount]

    def sampler(self, role: Role, reader: Reader, settings: CuratorSettings) -> Actor:
        return InProcessSampler(self.model, reader.tokenizer, settings, self.mounts[role])

    def selector(self, reader: Reader, settings: CuratorSettings) -> MenuSelector:
        return LocalSelector(self.mounts["selector"], reader, settings.form("selector", reader.fits))


@dataclass(frozen=True)
class ServedParts:
    weights: Mapping[Role, Weights]
    served: Mapping[Role, Served]

    def sampler(self, role: Role, reader: Reader, settings: CuratorSettings) -> Actor:
        return VllmSampler(self.served[role], self.weights[role], reader.tokenizer, settings)

    def selector(self, reader: Reader, settings: CuratorSettings) -> MenuSelector:
        return ServedSelector(self.served["selector"], reader, settings.form("selector", reader.fits))


Parts = LocalParts | ServedParts


def load_parts(weights: Mapping[Role, Weights], settings: CuratorSettings) -> LocalParts:
    rack = Rack(load_base(next(iter(weights.values())), settings))
    mounts = {role: rack.load(f"as_{role}", own) for role, own in weights.items()}
    return LocalParts(rack.model, mounts)


def curator_of(parts: Parts, weights: Mapping[Role, Weights], settings: CuratorSettings) -> Curator:
    reader = Reader(next(iter(weights.values())), settings)
    if "joint" in weights:
        return JointCurator(parts.sampler("joint", reader, settings), settings, reader.fits)
    decoder = writer_of(parts, "decoder", reader, settings)
    return FactorizedCurator(parts.selector(reader, settings), decoder, greedy=settings.temperature == 0)


def writer_of(parts: Parts, role: Role, reader: Reader, settings: CuratorSettings) -> Writer:
    return Writer(parts.sampler(role, reader, settings), settings.form(role, reader.fits), settings.turn_tokens)
