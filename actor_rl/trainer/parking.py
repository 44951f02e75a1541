"""Moves a training off its GPU and back, so that a server can have the GPU meanwhile."""

from collections.abc import Iterable, Sequence

import torch


class Parking:
    """Only the memory behind each tensor moves. So all that refers to a tensor stays valid, FSDP's views included,
    but no tensor may be read while it is parked."""

    def __init__(self, models: Sequence[torch.nn.Module], device: torch.device) -> None:
        self._models, self._device = models, device
        self._parked: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []

    def park(self, others: Iterable[torch.Tensor]) -> None:
        """The models' tensors, and `others`."""
        own = [tensor for model in self._models for tensor in (*model.parameters(), *model.buffers())]
        for tensor in (*own, *others):
            storage = (tensor.to_local() if hasattr(tensor, "to_local") else tensor).untyped_storage()
            # Offloaded shards are on the host already. Tied weights, and views, come up more than once.
            if storage.device.type == self._device.type and storage.nbytes() and storage.resizable():
                self._parked.append((storage, torch.UntypedStorage(storage.nbytes()).copy_(storage)))
                storage.resize_(0)
        torch.cuda.empty_cache()

    def restore(self) -> None:
        while self._parked:
            storage, saved = self._parked.pop()
            storage.resize_(saved.nbytes())
            storage.copy_(saved)
