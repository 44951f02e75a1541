"""What importing a world left open in its worker. Forks of that worker would all share it."""

import fcntl
import os
import socket
import stat
import threading
from collections.abc import Iterator
from contextlib import suppress

import psutil

from replay.worlds.processes.serving import Message


def holdings() -> Message:
    """`outside` tells of a connection or a program. `unshareable` is true also of an open file or a thread."""
    descriptors = [int(name) for name in os.listdir("/dev/fd") if int(name) > 2]  # noqa: PTH208
    outside = next(_outside(descriptors), "")
    # tqdm's monitor only redraws progress bars.
    threads = [thread for thread in threading.enumerate() if not type(thread).__module__.startswith("tqdm")]
    return {"outside": outside, "unshareable": bool(outside or threads[1:] or any(map(_is_state_file, descriptors)))}


def _outside(descriptors: list[int]) -> Iterator[str]:
    for descriptor in descriptors:
        with suppress(OSError):
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                with socket.socket(fileno=os.dup(descriptor)) as held:
                    # The two ends of a pair have no names.
                    if (peer := held.getpeername()) and held.family != getattr(socket, "AF_NETLINK", None):
                        yield f"connects to {f'{peer[0]}:{peer[1]}' if isinstance(peer, tuple) else os.fsdecode(peer)}"
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            yield f"starts {child.name()}"


def _is_state_file(descriptor: int) -> bool:
    """A log, which is only added to, is none."""
    with suppress(OSError):
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
        return stat.S_ISREG(os.fstat(descriptor).st_mode) and not (flags & os.O_APPEND and flags & os.O_WRONLY)
    return False
