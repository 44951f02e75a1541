"""Whole weights from the trainer's memory into a server's, by vLLM's weight-transfer routes.

Neither way imports vLLM. A server on other GPUs gets each tensor by an NCCL broadcast. One on the trainer's own GPUs
is given CUDA IPC handles, through which it reads the tensors where they are.
"""

import asyncio
import base64
import pickle
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from importlib import metadata
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import reduce_tensor

from actor_rl.vllm.server import TEXT_ONLY, Server
from replay.branching.scheduling import together
from replay.errors import BadInput, Fatal

Tensors = Mapping[str, torch.Tensor]
T = TypeVar("T")
_CHUNK_BYTES = 2**30


class Transfer(ABC):
    backend: str
    needs = ""

    def __init__(self, server: Server) -> None:
        self._server = server
        flag = f"""--weight-transfer-config '{{"backend": "{self.backend}"}}'"""
        self._advice = f"It must be started with VLLM_SERVER_DEV_MODE=1{self.needs} and {flag}."

    async def send(self, tensors: Tensors) -> None:
        await self._post("/start_weight_update", {})
        for chunk in _chunks(tensors):
            described = {
                "names": list(chunk),
                "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in chunk.values()],
                "shapes": [list(tensor.shape) for tensor in chunk.values()],
            }
            await self._send(chunk, described)
        await self._server.once("/finish_weight_update", {}, TEXT_ONLY)

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def open(self) -> None: ...

    @abstractmethod
    async def _send(self, chunk: Tensors, described: dict[str, Any]) -> None: ...

    async def _post(self, route: str, body: dict[str, Any]) -> None:
        await self._server.once(route, body, self._advice)


class IpcTransfer(Transfer):
    backend, needs = "ipc", ", VLLM_ALLOW_INSECURE_SERIALIZATION=1"

    async def close(self) -> None:
        """It holds nothing between two transfers."""

    async def open(self) -> None:
        self._gpus, workers = visible_gpus(), await self._server.workers()
        if len(self._gpus) != workers:  # A copy that no worker takes would never be freed.
            raise BadInput(
                f"this process sees {len(self._gpus)} GPU(s), and {self._server.url} runs on {workers}. "
                "Give both the same CUDA_VISIBLE_DEVICES."
            )
        await self._post("/init_weight_transfer_engine", {"init_info": {"packed": False}})

    async def _send(self, chunk: Tensors, described: dict[str, Any]) -> None:
        """Each of the server's workers takes the copy that is on its own GPU."""
        gpus, copies = self._gpus, []
        for tensor in chunk.values():
            first = tensor.to(next(iter(gpus.values()))).contiguous()
            copies.append({uuid: first.to(gpu) for uuid, gpu in gpus.items()})
        for gpu in gpus.values():
            torch.get_device_module(gpu).synchronize(gpu)
        handles = [{uuid: reduce_tensor(copy)[1] for uuid, copy in own.items()} for own in copies]
        pickled = base64.b64encode(pickle.dumps(handles)).decode()
        await self._post("/update_weights", {"update_info": described | {"ipc_handles_pickled": pickled}})
        if torch.cuda.is_initialized():
            del copies, first
            torch.cuda.ipc_collect()  # Memory that was lent is freed only by this.


class NcclTransfer(Transfer):
    """The trainer is rank 0 of a group of its own with the server's workers."""

    backend = "nccl"
    _group: Any = None
    _device: torch.device

    async def open(self) -> None:
        size = 1 + await self._server.workers()
        await self._require_same_nccl()
        self._group, self._device, connect, unique_id = new_group(size)

        def join() -> None:
            connect()
            self._group.allreduce([torch.zeros(1, device=self._device)]).wait()  # vLLM begins with one.

        async def invite() -> None:
            given = base64.b64encode(await _on_thread(unique_id)).decode()
            info = {"nccl_unique_id_b64": given, "rank_offset": 1, "world_size": size, "packed": False}
            await self._post("/init_weight_transfer_engine", {"init_info": info})

        await together([_on_thread(join), invite()])

    async def _require_same_nccl(self) -> None:
        """NCCL refuses ranks of different versions, and each release of torch brings its own."""
        theirs = await self._server.packages()
        ours = {str(own.name): own.version for own in metadata.distributions()}
        served, installed = _nccl_in(theirs), _nccl_in(ours)
        if served and installed and served.isdisjoint(installed):
            raise BadInput(
                f"{self._server.url} has NCCL {max(served)}, and this process {max(installed)}. Install the server's "
                f'torch here, {theirs.get("torch", "")}, or set train.weight_transfer = "disk".'
            )

    async def close(self) -> None:
        if self._group:
            try:
                await self._post("/shutdown_weight_transfer_engine", {})
            finally:
                self._group.abort()

    async def _send(self, chunk: Tensors, described: dict[str, Any]) -> None:
        def broadcast() -> None:
            for tensor in chunk.values():
                self._group.broadcast(tensor.to(self._device).contiguous(), 0).wait()
            torch.get_device_module(self._device).synchronize(self._device)

        await together([self._post("/update_weights", {"update_info": described}), _on_thread(broadcast)])


TRANSFERS: dict[str, type[Transfer]] = {"ipc": IpcTransfer, "nccl": NcclTransfer}


def _nccl_in(packages: Mapping[str, str]) -> set[str]:
    return {version for name, version in packages.items() if re.match("nvidia.nccl.cu", name)}


def visible_gpus() -> dict[str, torch.device]:
    """By the UUIDs under which the server knows them."""
    _require_gpu()
    indices = range(torch.cuda.device_count())
    return {str(torch.cuda.get_device_properties(index).uuid): torch.device("cuda", index) for index in indices}


def new_group(size: int) -> tuple[Any, torch.device, Callable[[], None], Callable[[], bytes]]:
    """An NCCL group, its device, the call that waits for the others, and one that gives the id that they need."""
    _require_gpu()
    store, device = dist.HashStore(), torch.device("cuda", torch.cuda.current_device())  # type: ignore[attr-defined]
    group = dist.ProcessGroupNCCL(store, 0, size, dist.ProcessGroupNCCL.Options())
    # Connecting puts the id into the store, under the number of the group's first communicator.
    return group, device, lambda: group.eager_connect_single_device(device), lambda: store.get("0")


def _require_gpu() -> None:
    if not torch.cuda.is_available():
        raise BadInput('this process has no GPU to send weights from. Set train.weight_transfer = "disk".')


def _chunks(tensors: Tensors) -> Iterator[Tensors]:
    """The GPUs need room for one of them at a time."""
    chunk: dict[str, torch.Tensor] = {}
    for name, tensor in tensors.items():
        if chunk and sum(own.nbytes for own in chunk.values()) + tensor.nbytes > _CHUNK_BYTES:
            yield chunk
            chunk = {}
        chunk[name] = tensor
    yield chunk


async def _on_thread(work: Callable[[], T]) -> T:
    """A collective that the server never joins does not return. Unlike asyncio's, this thread lets the process end."""
    done: Future[T] = Future()
    done.set_running_or_notify_cancel()

    def run() -> None:
        try:
            done.set_result(work())
        except Exception as error:
            done.set_exception(Fatal(f"sending the weights failed: {error}. Restart the server, and the command."))

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(done)
