"""What `--ray` may be."""

import re
import socket
from importlib.util import find_spec

from replay.errors import BadInput

LOCAL, AUTO = "local", "auto"
_HOST_AND_PORT = re.compile(
    r"(?:\[(?P<ipv6>[0-9a-fA-F:.]+)\]|(?P<host>[\w-]{1,63}(?:\.[\w-]{1,63})*)):(?P<port>\d{1,5})", re.A
)
_CONNECT_SECONDS = 3


def check_address(address: str) -> None:
    """Without asking the network. An empty one means no Ray."""
    if address not in ("", LOCAL, AUTO):
        _split(address)
    if address and not find_spec("ray"):
        raise BadInput("--ray needs Ray, which is not installed. Install it with: pip install 'ray>=2.61,<3'")


def require_listener(address: str) -> None:
    """Ray itself would go on trying for many minutes."""
    if address not in (LOCAL, AUTO):
        try:
            socket.create_connection(_split(address), _CONNECT_SECONDS).close()
        except OSError as error:
            raise BadInput(
                f"--ray: nothing answers at {address} ({error.strerror or error}). "
                "Give the address that `ray start --head` printed."
            ) from error


def _split(address: str) -> tuple[str, int]:
    parts = _HOST_AND_PORT.fullmatch(address)
    if not parts or not 0 < int(parts["port"]) < 2**16:
        client = " Ray Client is not used: run the command on a node of the cluster." * address.startswith("ray://")
        raise BadInput(f"--ray: {address!r} is not local, auto or the head's HOST:PORT, such as 10.0.0.1:6379.{client}")
    return parts["ipv6"] or parts["host"], int(parts["port"])
