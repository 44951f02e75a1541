"""What the placement of worlds needs from a cluster."""

from dataclasses import dataclass
from typing import Protocol


class ServerLost(Exception):
    """A node's server is gone, with all its worlds. The node itself may live."""


@dataclass(frozen=True)
class Machine:
    id: str
    name: str
    cpus: float


class Cluster(Protocol):
    """Machines that run `Server`s, each under a key of the caller's. Raises `Fatal` once it cannot be reached."""

    async def machines(self) -> list[Machine]:
        """Those that are alive."""

    async def launch(self, key: int, machine: Machine) -> None: ...

    async def ask(self, key: int, request: bytes) -> bytes:
        """Raises `ServerLost`."""

    async def kill(self, key: int) -> None: ...
