"""The routes of a vLLM server, as its release 0.35 has them."""

import asyncio
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Literal, TypeVar

import orjson
from pydantic import BaseModel, TypeAdapter, ValidationError

from replay.endpoints.dialects import cached_tokens
from replay.endpoints.retries import Connection, Rejected, TransientError
from replay.errors import Fatal
from replay.settings.schema import ModelSettings

AS_STARTED = "default"
"""vLLM's label for the weights that it was started with."""
_LOADING = "canopy-loading"
_CACHE_ATTEMPTS = 10
_DEV_MODE = "Start it with VLLM_SERVER_DEV_MODE=1."
_SLEEP_MODE = "Start it with VLLM_SERVER_DEV_MODE=1 and --enable-sleep-mode."
_LORA_MODE = "Start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora."
TEXT_ONLY = "For a model with a vision tower, such as Qwen3.5, it needs --language-model-only."
# What a request leaves out, vLLM takes from the model's generation_config.json. Qwen3's has top_k and top_p.
_PLAIN = {
    **{"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "watermarking": False},
    **{"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0},
    **{"logprobs": 0, "return_token_ids": True, "return_tokens_as_token_ids": True, "return_weight_versions": True},
}


class Card(BaseModel):
    id: str
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None


class _Logprobs(BaseModel):
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]


class _Span(BaseModel):
    version: str


class Completion(BaseModel):
    finish_reason: str
    token_ids: list[int]
    logprobs: _Logprobs
    weight_versions: list[_Span] | None = None
    cached_tokens: int = 0

    @property
    def versions(self) -> set[str]:
        return {span.version for span in self.weight_versions or ()} or {AS_STARTED}


class _Completions(BaseModel):
    choices: tuple[Completion]
    usage: dict[str, Any] | None = None


class _System(BaseModel):
    pip_packages: str | None = None


T = TypeVar("T")


class Missing(Fatal):
    """The server has no such route, model or adapter."""


class Server:
    def __init__(self, settings: ModelSettings) -> None:
        self._root = settings.vllm.rstrip("/").removesuffix("/v1")
        self._connection = Connection(settings, self._root)
        self.url = self._connection.url

    async def close(self) -> None:
        await self._connection.close()

    async def cards(self) -> list[Card]:
        """Its model under each of its names, and its adapters, which have a parent."""
        return await self._ask("/v1/models", "data", list[Card], advice="Is it a vLLM server?")

    async def version(self) -> str:
        """A server that cannot tell cannot be given other weights either."""
        try:
            return await self._ask("/weight_info", "weight_version", str)
        except Missing:
            return AS_STARTED

    async def complete(self, model: str, prompt: Sequence[int], **fields: Any) -> Completion:
        """Unless `fields` say otherwise, from the model's own distribution."""

        async def attempt() -> Completion:
            try:
                body = {"model": model, "prompt": list(prompt), **_PLAIN, **fields}
                content = await self._connection.send("/v1/completions", body)
            except Rejected as rejected:
                if rejected.status == 404:
                    raise Missing(
                        f"{self.url} no longer has {model}. Was it restarted? Run the command again."
                    ) from None
                raise
            try:
                answer = _Completions.model_validate_json(content)
            except ValidationError as error:
                raise TransientError("the reply was not a completion with token ids and log-probabilities") from error
            (completion,) = answer.choices
            completion.cached_tokens = cached_tokens({"usage": answer.usage})
            whole = 0 < len(completion.token_ids) == len(completion.logprobs.token_logprobs)
            if completion.finish_reason not in ("stop", "length") or not whole:
                raise TransientError("the server broke off the reply")
            self._connection.answered = True
            return completion

        return await self._connection.persist(attempt)

    async def load_adapter(self, name: str, folder: Path) -> None:
        """A name must never stand for other weights than it once did: the prefix cache goes by it."""
        try:
            await self._call(
                "/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder.resolve())}, _LORA_MODE
            )
        except Missing as error:
            raise Fatal(f"{error} It must also be able to read {folder.resolve()}.") from error
        except Fatal:
            # Another command loaded it, or an attempt whose answer was lost.
            if name not in {card.id for card in await self.cards()}:
                raise

    async def unload_adapter(self, name: str) -> None:
        await self._call("/v1/unload_lora_adapter", {"lora_name": name}, _LORA_MODE)

    async def load_weights(self, version: str, folder: Path) -> None:
        async with self.replacing(version):
            await self.reload(folder)

    async def reload(self, folder: Path) -> None:
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder.resolve())}}
        try:
            await self._call("/collective_rpc", reload, _DEV_MODE)
        except Fatal as error:
            raise Fatal(f"{error} It must be able to read {folder.resolve()}. {TEXT_ONLY}") from error

    @asynccontextmanager
    async def replacing(self, version: str, *, asleep: bool = False) -> AsyncIterator[None]:
        """Around a change of the whole weights. Until all of it has worked, they have a label that no command trusts.

        Falling asleep has paused the server and cleared its prefix cache, and only waking up may resume it.
        """
        await self._call("/update_weight_version", {"new_version": _LOADING}, _DEV_MODE)
        if not asleep:
            await self._call("/pause?mode=abort&clear_cache=true", {}, _DEV_MODE)
        yield
        if not asleep:
            await self._forget_prefixes()
            await self._call("/resume", {}, _DEV_MODE)
        await self._call("/update_weight_version", {"new_version": version}, _DEV_MODE)

    async def sleep(self) -> None:
        """Its weights go to host memory, and its KV cache is dropped."""
        await self._call("/sleep?level=1", {}, _SLEEP_MODE)

    async def wake(self, part: Literal["weights", "all"] = "all") -> None:
        await self._call("/wake_up" if part == "all" else f"/wake_up?tags={part}", {}, _SLEEP_MODE)

    async def require_awake(self) -> None:
        """A sleeping server answers nothing, and waking it would take the GPUs from a training."""
        try:
            asleep = await self._ask("/is_sleeping", "is_sleeping", bool)
        except Missing:
            return
        if asleep and await self.half_loaded():  # That leaves it paused, which counts as asleep.
            await self.wake()
        elif asleep:
            raise Fatal(
                f"{self.url} is asleep or paused, perhaps for a training that shares its GPUs. If none is running, "
                f"wake it with: curl -X POST {self._root}/wake_up"
            )

    async def half_loaded(self) -> bool:
        """Whether a change of its weights was broken off."""
        return await self.version() == _LOADING

    async def workers(self) -> int:
        return await self._ask("/get_world_size", "world_size", int)

    async def packages(self) -> dict[str, str]:
        """The versions of torch and its like in the server's environment. It cannot always tell."""
        try:
            lines = (await self._ask("/server_info", "system_env", _System)).pip_packages
        except Fatal:
            return {}
        return dict(re.findall(r"^(\S+)==(\S+)$", lines or "", re.MULTILINE))

    async def once(self, route: str, body: dict[str, Any], advice: str = "") -> None:
        """For a part of a weight transfer. Sent again, it would wait for tensors that never come."""
        try:
            await self._connection.send(route, body)
        except Rejected as rejected:
            raise Fatal(
                f"{self.url} refused {route} ({self._connection.quote(rejected)}). {advice}".strip()
            ) from rejected
        except TransientError as error:
            raise Fatal(f"{self.url} failed in {route}: {error}. Restart it, and run the command again.") from error

    async def _forget_prefixes(self) -> None:
        for _ in range(_CACHE_ATTEMPTS):
            if await self._ask("/reset_prefix_cache", "success", bool, {}):
                return
            await asyncio.sleep(0.2)
        raise Fatal(f"{self.url} does not clear its prefix cache. Restart it, and run the command again.")

    async def _call(self, route: str, body: dict[str, Any] | None, advice: str) -> bytes:
        """For what the whole run depends on. vLLM answers 500 to weights that it cannot load, however often asked."""

        async def attempt() -> bytes:
            try:
                return await self._connection.send(route, body)
            except Rejected as rejected:
                problem = f"{self.url} refused {route} ({self._connection.quote(rejected)})."
                if rejected.status == 404:
                    raise Missing(f"{problem} {advice}") from rejected
                if rejected.status in (400, 422, 500):
                    raise Fatal(problem) from rejected
                raise

        return await self._connection.persist(attempt)

    async def _ask(
        self, route: str, key: str, kind: type[T], body: dict[str, Any] | None = None, advice: str = _DEV_MODE
    ) -> T:
        """One field of a route's answer."""
        content = await self._call(route, body, advice)
        try:
            return TypeAdapter(kind).validate_python(orjson.loads(content)[key])
        except (ValueError, KeyError, TypeError) as error:
            raise Fatal(f"{self.url} does not answer as vLLM does. Another server is given as `url`.") from error
