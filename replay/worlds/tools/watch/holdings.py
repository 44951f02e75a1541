"""What importing a world left open in its worker. Forks of that worker would all share it."""

import fcntl
import os
import socket
import stat
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from replay.worlds.processes.serving import Message


def descriptors() -> set[int]:
    listed = map(int, os.listdir("/dev/fd"))  # noqa: PTH208
    return {descriptor for descriptor in listed if descriptor > 2 and _mode(descriptor) is not None}


def holdings(ours: set[int]) -> Message:
    """`outside` tells of a connection or a program. `unshareable` is true also of a thread, and of a file, a pipe or
    memory that forks would have in common. The descriptors in `ours` were open before the import."""
    opened = descriptors() - ours
    outside = next(_outside(opened), "")
    # tqdm's monitor only redraws progress bars.
    threads = [thread for thread in threading.enumerate() if not type(thread).__module__.startswith("tqdm")]
    shares = any(is_state_file(one) or _is_channel(one) for one in opened) or _maps_shared_memory()
    return {"outside": outside, "unshareable": bool(outside or threads[1:] or shares)}


def _outside(opened: set[int]) -> Iterator[str]:
    for descriptor in opened:
        with suppress(OSError):
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                with socket.socket(fileno=os.dup(descriptor)) as held:
                    # The two ends of a pair have no names.
                    if (peer := held.getpeername()) and held.family != getattr(socket, "AF_NETLINK", None):
                        yield f"connects to {f'{peer[0]}:{peer[1]}' if isinstance(peer, tuple) else os.fsdecode(peer)}"
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            yield f"starts {child.name()}"


def is_state_file(descriptor: int) -> bool:
    """A log, which is only added to, is none."""
    if not stat.S_ISREG(_mode(descriptor) or 0):
        return False
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    return not (flags & os.O_APPEND and flags & os.O_WRONLY)


def _is_channel(descriptor: int) -> bool:
    """A pipe, a socket, or what an event loop waits on."""
    return stat.S_IFMT(_mode(descriptor) or 0) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFCHR)


def _maps_shared_memory() -> bool:
    """A semaphore, which every progress bar of tqdm's leaves, holds no state."""
    with suppress(OSError):
        maps = Path("/proc/self/maps").read_bytes().splitlines()
        return any(b" rw-s " in line and b"/dev/shm/sem." not in line for line in maps)
    return False


def _mode(descriptor: int) -> int | None:
    """None if it is closed, as the one is that listed them."""
    with suppress(OSError):
        return os.fstat(descriptor).st_mode
    return None
