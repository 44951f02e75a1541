"""The driver's end of one worker process. The worker's end is serving.py."""

import asyncio
import json
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from replay.limits import MAX_RECORD_BYTES

Message = dict[str, Any]
_LENGTH = struct.Struct("!I")
_SHORT_BYTES = 2**14


class Lost(Exception):
    """The process died, or stopped making sense."""


class Overdue(Lost):
    """The process did not answer in time, and was killed."""


class Refused(Lost):
    """The process answered with an error, and is of no more use."""


class Process:
    def __init__(self, channel: socket.socket, kill: Callable[[int], None]) -> None:
        channel.setblocking(False)
        self._channel, self._kill = channel, kill
        self.pid: int | None = None
        self.on_close: Callable[[], None] | None = None
        self._busy = False

    @property
    def closed(self) -> bool:
        return self._channel.fileno() < 0

    @property
    def has_answered(self) -> bool:
        """Whether the answer to a call only waits to be read."""
        with suppress(OSError):
            return bool(self._channel.recv(1, socket.MSG_PEEK))
        return False

    async def greet(self, seconds: float) -> None:
        self.pid = (await self.call(None, seconds))["pid"]

    async def call(self, request: Message | None, seconds: float) -> Message:
        """One call at a time. The process is closed if anything goes wrong, cancellation included."""
        self._busy = True
        loop, limit = asyncio.get_running_loop(), asyncio.timeout(None)
        # The moment more is for reading an answer that came in time while this loop was held up.
        timer = loop.call_later(seconds, lambda: limit.reschedule(loop.time() + 0.1))
        try:
            async with limit:
                return await self._exchange(request)
        except BaseException as error:
            # The loop must let go of the descriptor before it is closed, as its number is soon reused.
            if not self.closed:
                loop.remove_reader(self._channel)
                loop.remove_writer(self._channel)
            self.close()
            if isinstance(error, TimeoutError):
                raise Overdue(f"no answer within {seconds:g} s") from error
            raise
        finally:
            timer.cancel()

    def tell(self, request: Message, descriptors: list[int]) -> bool:
        """Send a short request that gets no answer on this channel. False if the channel is full."""
        try:
            socket.send_fds(self._channel, [_frame(request)], descriptors)
        except BlockingIOError:
            return False
        except OSError as error:
            self.close()
            raise Lost("its process is gone") from error
        return True

    async def fork(self, seconds: float) -> "Process":
        ours, theirs = socket.socketpair()
        child = Process(ours, self._kill)
        try:
            with theirs:
                async with asyncio.timeout(seconds):
                    while not self.tell({"op": "fork"}, [theirs.fileno()]):
                        await asyncio.sleep(0.01)
            await child.greet(seconds)
        except BaseException as error:
            child.close()
            if isinstance(error, TimeoutError):
                raise Overdue(f"no fork within {seconds:g} s") from error
            raise
        return child

    def close(self) -> None:
        """An idle worker ends when its channel does; a busy one is killed."""
        if not self.closed:
            if self.on_close:
                self.on_close()
            self._channel.close()
            if self._busy and self.pid is not None:
                self._kill(self.pid)

    async def _exchange(self, request: Message | None) -> Message:
        try:
            if request is not None:
                await asyncio.get_running_loop().sock_sendall(self._channel, _frame(request))
            data = await self._read(bytearray(), _LENGTH.size)
            (size,) = _LENGTH.unpack_from(data)
            if size > MAX_RECORD_BYTES:
                raise Lost(f"it sent {size} bytes, past the limit of {MAX_RECORD_BYTES >> 20} MiB")
            reply = json.loads((await self._read(data, _LENGTH.size + size))[_LENGTH.size :])
        except (OSError, EOFError) as error:
            self._busy = False  # It is dead, and its pid may be another's by now.
            raise Lost("its process died") from error
        except ValueError as error:
            raise Lost("it sent something that is not JSON") from error
        if not isinstance(reply, dict):
            raise Lost("it sent something that is not an answer")
        self._busy = False
        if "error" in reply:
            raise Refused(str(reply["error"]))
        return reply

    async def _read(self, data: bytearray, size: int) -> bytearray:
        """Until `data` has at least that size. A short answer comes whole with its length."""
        while len(data) < size:
            part = await asyncio.get_running_loop().sock_recv(self._channel, max(size - len(data), _SHORT_BYTES))
            if not part:
                raise EOFError
            data += part
        return data


def _frame(message: Message) -> bytes:
    body = json.dumps(message).encode()
    return _LENGTH.pack(len(body)) + body


def last_line(output: bytes) -> str:
    lines = output.decode(errors="replace").strip().splitlines()
    return lines[-1] if lines else "no message"
