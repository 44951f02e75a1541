"""The driver's end of the gateway, the one process that imports Ray. The other end is gateway.py.

Ray takes over signal handlers, prints to stdout, reads its guards from the environment, and ends its own process
when the head is lost. None of that may happen to a command, or to a notebook.

No RPC library replaces this. Ray Client needs a server on the head, a process pool runs one call at a time in each
process, and RPyC or execnet would need as much code to hand their threads' answers to asyncio.
"""

import asyncio
import itertools
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from replay.cluster.address import LOCAL, check_address, require_listener
from replay.cluster.frames import receive, send
from replay.cluster.placement import KEPT
from replay.errors import BadInput, Fatal
from replay.files import cache_folder

_JOIN_SECONDS, _START_SECONDS, _STOP_SECONDS = 45, 180, 30


class Link:
    """A `Cluster`. Use `connect` to get one."""

    def __init__(self, address: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._address, self._writer = address, writer
        self._tickets = itertools.count()
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self.reading = asyncio.create_task(self._read(reader))

    def __getattr__(self, method: str) -> Callable[..., Coroutine[Any, Any, Any]]:
        """A method of the `Gateway`, which runs it in its own process."""
        return partial(self._call, method)

    async def _call(self, method: str, *arguments: object) -> Any:
        if self.reading.done():
            raise self._cut_off()
        ticket = next(self._tickets)
        answer = self._waiting[ticket] = asyncio.get_running_loop().create_future()
        send(self._writer, ticket, method, *arguments)
        try:
            result = await answer
        finally:
            del self._waiting[ticket]
        if isinstance(result, Exception):
            raise result
        return result

    async def _read(self, reader: asyncio.StreamReader) -> None:
        try:
            async for ticket, result in receive(reader):
                self._settle(ticket, result)
        finally:
            for ticket in self._waiting:
                self._settle(ticket, self._cut_off())

    def _settle(self, ticket: int, result: object) -> None:
        if (answer := self._waiting.get(ticket)) and not answer.done():
            answer.set_result(result)

    def _cut_off(self) -> Fatal:
        return Fatal(f"lost the Ray cluster ({self._address}): its head or this machine's node has stopped. {KEPT}")


@asynccontextmanager
async def connect(address: str) -> AsyncIterator[Link]:
    """The gateway stops every node's engine when its socket closes, and so also when the driver is killed."""
    check_address(address)
    await asyncio.to_thread(require_listener, address)
    ours, theirs = socket.socketpair()
    with ours, tempfile.TemporaryFile() as output:
        with theirs:
            gateway = _start_gateway(address, theirs, output)
        writer, patience = None, 0
        try:
            reader, writer = await asyncio.open_unix_connection(sock=ours)
            link = Link(address, reader, writer)
            await _join(link, address, output)
            patience = _STOP_SECONDS
            yield link
        finally:
            # Unlike closing, this is heard even if a fork of the driver holds the socket too.
            with suppress(OSError):
                ours.shutdown(socket.SHUT_RDWR)
            if writer:
                writer.transport.abort()
            await _end(gateway, patience)


def _start_gateway(address: str, channel: socket.socket, output: IO[bytes]) -> "subprocess.Popen[bytes]":
    modules = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    return subprocess.Popen(
        [sys.executable, "-m", "replay.cluster.gateway", address, str(channel.fileno())],
        cwd="/",  # Ray puts the working directory on the module path of every node.
        env=os.environ | {"PYTHONPATH": modules, "CANOPY_CURATOR_CACHE": str(cache_folder())},
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        pass_fds=[channel.fileno()],
        process_group=0,  # Ctrl-C is for the driver, which then stops things in order.
    )


async def _join(link: Link, address: str, output: IO[bytes]) -> None:
    seconds = _START_SECONDS if address == LOCAL else _JOIN_SECONDS
    try:
        problem = await asyncio.wait_for(link.join(), seconds)
    except TimeoutError:
        problem = f"no answer within {seconds} s"
    except Fatal:
        output.seek(0)
        problem = output.read().decode(errors="replace").strip().rpartition("\n")[2] or "its process died"
    if problem and address == LOCAL:
        raise Fatal(f"--ray local: Ray does not start: {problem}")
    if problem:
        raise BadInput(
            f"--ray: cannot join a Ray cluster at {address}: {problem.rstrip('.')}. This machine must be one of its "
            "nodes, with the same Ray and Python. See docs/how-to/ray.md."
        )


async def _end(gateway: "subprocess.Popen[bytes]", patience: float) -> None:
    try:
        with suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(gateway.wait, patience)
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(gateway.pid, signal.SIGKILL)
        gateway.wait()
