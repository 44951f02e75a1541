"""From settings to a chat model, in this process, on vLLM or behind a chat endpoint."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from typing import TYPE_CHECKING, TypeVar

from actor_rl.models.files import Weights, find_folder, find_weights
from curator.curators.provenance import is_on_other_base, read_provenance
from replay.endpoints.addresses import check_url
from replay.errors import BadInput
from replay.files import portable_path
from replay.protocols import Actor, Facts
from replay.settings.loader import Table
from replay.settings.prompts import Prompt
from replay.settings.schema import ActorSettings, ModelSettings

if TYPE_CHECKING:
    from actor_rl.vllm.host import Host

M = TypeVar("M", bound=ModelSettings)


def trained_for(model: ModelSettings, schema: type[ModelSettings]) -> Table:
    """The settings of `schema` that the model was trained for, by its provenance."""
    if not model.name:
        return {}
    provenance = read_provenance(model.name if model.url else find_folder(model.name, model.revision)[0])
    return {
        key: value for key, value in (provenance.settings if provenance else {}).items() if key in schema.model_fields
    }


def portable(settings: M) -> M:
    """With paths that mean the same from any working directory."""
    keys = [key for key in settings.model_fields_set if key.endswith(("prompt", "lessons"))]
    keys += [] if settings.url else ["name", "decoder", "base"]
    paths = {key: portable_path(path) for key in keys if (path := getattr(settings, key, ""))}
    return settings.model_copy(update=paths)


class Model:
    """A model that has been found and checked, but not yet loaded. `section` is its table in the settings."""

    def __init__(self, settings: ModelSettings, section: str, base: Weights | None = None) -> None:
        self.settings, self.prompt, self._section = settings, Prompt(settings.prompt), section
        self.weights: Weights | None = None
        if settings.url and settings.vllm:
            raise BadInput(f"{section}.url and {section}.vllm are both set. Unset one, as in --set {section}.url=")
        if settings.url or settings.vllm:
            check_url(settings.url or settings.vllm)
        if settings.url:
            if not settings.name:
                raise BadInput(f"--{section}-url needs --{section}, the model's name on that server")
        else:
            self.weights = find_weights(settings.name, settings.revision, base)
        self.provenance = read_provenance(self.weights.folder if self.weights else settings.name)
        self.mismatches: dict[str, str] = {}
        """How it is used otherwise than it was trained: what differs, and from what."""
        if self.provenance and self.provenance.prompt_sha256 not in (None, self.prompt.hash):
            self.mismatches["another prompt"] = f"than {self.prompt.path}"
        if self.weights and self.weights.base and is_on_other_base(self.weights, self.provenance):
            self.mismatches["other base weights"] = f"than those in {self.weights.base.name}"

    def refuse_mismatches(self) -> None:
        if self.mismatches and not self.settings.allow_mismatch:
            found = ", and ".join(f"{what} {detail}" for what, detail in self.mismatches.items())
            raise BadInput(
                f"{self.settings.name} was trained with {found}, so its results would not be its own. Use it as it "
                f"was trained, or insist with --set {self._section}.allow_mismatch=true"
            )

    @property
    def is_adapter(self) -> bool:
        return bool(self.weights and self.weights.base)

    def facts(self) -> Facts:
        section = self._section
        model = self.weights.facts(section) if self.weights else {f"{section}.model": self.settings.name}
        return model | self.settings.facts(section) | {f"{section}.prompt": self.prompt.hash}

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Actor]:
        if self.weights and self.settings.vllm:
            from actor_rl.models.loader import load_tokenizer
            from actor_rl.vllm.sampler import VllmSampler

            async with self.host() as host:
                served = await host.serve(self.weights)
                yield VllmSampler(served, self.weights, load_tokenizer(self.weights), self.settings)
            return
        if self.weights:
            yield await asyncio.to_thread(self._load, self.weights)
            return
        from replay.endpoints.client import Endpoint

        endpoint = Endpoint(self.settings)
        try:
            yield endpoint
        finally:
            await endpoint.close()

    def host(self) -> "AbstractAsyncContextManager[Host]":
        """Its vLLM server, which may have been started on a model that this one was trained from."""
        from actor_rl.vllm.host import open_host

        assert self.weights
        ancestors: list[str] = []
        known = read_provenance((self.weights.base or self.weights).folder)
        while known and known.method and known.base and known.base not in ancestors:
            ancestors.append(known.base)
            known = read_provenance(known.base)
        return open_host(self.weights, self.settings, ancestors)

    def _load(self, weights: Weights) -> Actor:
        from actor_rl.models.loader import load_model
        from actor_rl.samplers.in_process import InProcessSampler

        return InProcessSampler(*load_model(weights, self.settings), self.settings)


class ProgramsModel(Model):
    """A model on a server, which gets a program's calls as the program made them."""

    def __init__(self, settings: ActorSettings) -> None:
        if settings.action_format != "tools":
            raise BadInput("a program's calls reach its server as they are, so leave out actor.action_format")
        super().__init__(settings, "actor")

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Actor]:
        from replay.programs.upstream import Relay

        async with aclosing(Relay(self.settings)) as relay:
            yield relay
