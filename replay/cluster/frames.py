"""Pickled messages between the driver and its gateway, over a socket pair that only they hold."""

import asyncio
import pickle
import struct
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

_LENGTH = struct.Struct("!Q")


def send(writer: asyncio.StreamWriter, *message: object) -> None:
    if not writer.is_closing():
        body = pickle.dumps(message)
        writer.write(_LENGTH.pack(len(body)) + body)


async def receive(reader: asyncio.StreamReader) -> AsyncIterator[tuple[Any, ...]]:
    """Until the other side is gone."""
    with suppress(EOFError, OSError):
        while True:
            (size,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
            yield pickle.loads(await reader.readexactly(size))
