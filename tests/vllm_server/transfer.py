"""The server's end of a weight transfer. There is no GPU: gloo stands for NCCL, and copies for IPC handles."""

import base64
import pickle
from argparse import Namespace
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import rebuild_tensor

from .model import Model

STORES: dict[bytes, dist.Store] = {}
"""By the 128 bytes that stand for an NCCL id, where a trainer in this process waits."""


def gloo_group(store: dist.Store, rank: int, size: int) -> dist.ProcessGroupGloo:
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._timeout = timedelta(seconds=20)
    return dist.ProcessGroupGloo(store, rank, size, options)


class Receiver:
    """As one worker, which is on the GPU `GPU-0`. So by NCCL it serves no tensor parallelism."""

    def __init__(self, args: Namespace, model: Model):
        self.args, self.model, self.backend = args, model, args.weight_transfer_config.get("backend")
        self.group, self.active = None, False

    def require_backend(self) -> None:
        if not self.backend:
            raise RuntimeError("Weight transfer not configured.")

    def init(self, packed: bool, **info) -> None:
        self.require_backend()
        if packed or set(info) != (
            {"nccl_unique_id_b64", "rank_offset", "world_size"} if self.backend == "nccl" else set()
        ):
            raise ValueError(f"Invalid init_info for {self.backend}")
        if self.backend == "nccl":
            store = STORES[base64.b64decode(info["nccl_unique_id_b64"], validate=True)]
            self.group = gloo_group(store, info["rank_offset"], info["world_size"])
            self.group.allreduce([torch.zeros(1)]).wait()

    def start(self) -> None:
        self.require_backend()
        if self.active:
            raise RuntimeError("start_weight_update called while a weight update is already active.")
        self.active, self.model.whole = True, False

    def update(self, names, dtype_names, shapes, ipc_handles_pickled=None) -> None:
        if not self.active:
            raise RuntimeError("start_weight_update must be called before update_weights.")
        self.active = False  # An error ends the session.
        tensors = [
            torch.empty(shape, dtype=getattr(torch, name)) for name, shape in zip(dtype_names, shapes, strict=True)
        ]
        if self.backend == "nccl":
            for tensor in tensors:
                self.group.broadcast(tensor, 0).wait()
        elif not self.args.unpickles:
            raise ValueError(
                "Refusing to deserialize `ipc_handles_pickled` without VLLM_ALLOW_INSECURE_SERIALIZATION=1"
            )
        else:
            for tensor, handle in zip(tensors, pickle.loads(base64.b64decode(ipc_handles_pickled)), strict=True):
                tensor.copy_(rebuild_tensor(*handle["GPU-0"]))
        self.model.take(dict(zip(names, tensors, strict=True)))
        self.active = True

    def finish(self) -> None:
        self.model.require("weights")
        if not self.active:
            raise RuntimeError("finish_weight_update called without a matching start_weight_update.")
        self.active, self.model.whole = False, not self.model.has_tower
        if self.model.has_tower:  # No trainer here sends it.
            raise RuntimeError("direct reload: the update did not load some parameters that cold start loaded")
