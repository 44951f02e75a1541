"""Has the kernel report a worker's system calls to the driver, before it makes them.

Python's audit hooks would miss a database driver that is written in C. This is no sandbox: it serves honest code.
"""

import ctypes
import errno
import fcntl
import os
import platform
import socket
import struct
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

Kind = Literal["open", "look", "mkdir", "change", "start", "connect"]
_AT_CWD, _AT_EMPTY_PATH = -100, 0x1000


class _Call(NamedTuple):
    x86_64: int
    aarch64: int | None
    kind: Kind
    places: tuple[tuple[int | None, int], ...] = ()
    """For each path, which arguments hold its folder's descriptor and its name."""


_PLAIN, _AT = ((None, 0),), ((0, 1),)
_CALLS = {
    "open": _Call(2, None, "open", _PLAIN),
    "openat": _Call(257, 56, "open", _AT),
    "openat2": _Call(437, 437, "open", _AT),
    "stat": _Call(4, None, "look", _PLAIN),
    "lstat": _Call(6, None, "look", _PLAIN),
    "newfstatat": _Call(262, 79, "look", _AT),
    "statx": _Call(332, 291, "look", _AT),
    "access": _Call(21, None, "look", _PLAIN),
    "faccessat": _Call(269, 48, "look", _AT),
    "faccessat2": _Call(439, 439, "look", _AT),
    "mkdir": _Call(83, None, "mkdir", _PLAIN),
    "mkdirat": _Call(258, 34, "mkdir", _AT),
    "creat": _Call(85, None, "change", _PLAIN),
    "truncate": _Call(76, 45, "change", _PLAIN),
    "rmdir": _Call(84, None, "change", _PLAIN),
    "unlink": _Call(87, None, "change", _PLAIN),
    "unlinkat": _Call(263, 35, "change", _AT),
    "rename": _Call(82, None, "change", ((None, 0), (None, 1))),
    "renameat": _Call(264, 38, "change", ((0, 1), (2, 3))),
    "renameat2": _Call(316, 276, "change", ((0, 1), (2, 3))),
    "link": _Call(86, None, "change", ((None, 1),)),
    "linkat": _Call(265, 37, "change", ((2, 3),)),
    "symlink": _Call(88, None, "change", ((None, 1),)),
    "symlinkat": _Call(266, 36, "change", ((1, 2),)),
    "execve": _Call(59, 221, "start", _PLAIN),
    "execveat": _Call(322, 281, "start", _AT),
    "connect": _Call(42, 203, "connect"),
    "sendto": _Call(44, 206, "connect"),
    "sendmsg": _Call(46, 211, "connect"),
    "sendmmsg": _Call(307, 269, "connect"),
}
_MACHINE = platform.machine() if sys.platform == "linux" else ""
_ARCHITECTURE, _SECCOMP = {"x86_64": (0xC000003E, 317), "aarch64": (0xC00000B7, 277)}.get(_MACHINE, (0, 0))
_NUMBERS = {name: number for name, call in _CALLS.items() if (number := getattr(call, _MACHINE, None))}
_NAMES = {number: name for name, number in _NUMBERS.items()}
_IO_URING_SETUP = 425

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _REPORT, _FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000
_SET_FILTER, _WITH_LISTENER, _KEEP_SPECULATING, _NO_NEW_PRIVILEGES = 1, 8, 4, 38
_RECEIVE, _SEND, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082104
_REQUEST, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")


def _program() -> bytes:
    def step(code: int, value: int, if_true: int = 0, if_false: int = 0) -> bytes:
        return struct.pack("HBBI", code, if_true, if_false, value)

    def argument(index: int, upper_half: bool = False) -> bytes:
        return step(_LOAD, 16 + 8 * index + 4 * upper_half)

    allow, report = step(_RETURN, _ALLOW), step(_RETURN, _REPORT)
    rules = {number: [report] for number in _NAMES}
    # These are frequent, and name nothing: a send with no address, and a look at an open file.
    no_address = [argument(4), step(_IF_EQUAL, 0, 0, 3), argument(4, upper_half=True), step(_IF_EQUAL, 0, 0, 1)]
    rules[_NUMBERS["sendto"]] = [*no_address, allow, report]
    for name, flags in (("newfstatat", 3), ("statx", 2)):
        rules[_NUMBERS[name]] = [argument(flags), step(_IF_ANY_BIT, _AT_EMPTY_PATH, 0, 1), allow, report]
    # A ring opens and connects with no system call. Its users fall back on those if there is none.
    rules[_IO_URING_SETUP] = [step(_RETURN, _FAIL | errno.ENOSYS)]
    steps = [step(_LOAD, 4), step(_IF_EQUAL, _ARCHITECTURE, 1, 0), allow, step(_LOAD, 0)]
    for number, rule in rules.items():
        steps += [step(_IF_EQUAL, number, 0, len(rule)), *rule]
    return b"".join([*steps, allow])


def report_to(driver: socket.socket) -> None:
    """In a worker: from now on, its calls and those of its children wait for the driver. Raises `OSError`."""
    if not _ARCHITECTURE or tuple(map(int, platform.release().replace("-", ".").split(".")[:2])) < (5, 5):
        raise OSError("it takes Linux 5.5 or later, on x86_64 or aarch64")
    libc, code = ctypes.CDLL(None, use_errno=True), ctypes.create_string_buffer(_program())
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(code))
    # The filter will hold up this thread's sends until the driver has the listener, so an older thread sends it.
    with ThreadPoolExecutor(1) as sender:
        sender.submit(int).result()
        if os.geteuid():
            libc.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
        install = _SECCOMP, _SET_FILTER, _WITH_LISTENER | _KEEP_SPECULATING, program
        if (listener := libc.syscall(*install)) < 0 and ctypes.get_errno() == errno.EACCES:
            libc.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
            listener = libc.syscall(*install)
        if listener < 0:
            raise OSError(f"seccomp gives no listener ({os.strerror(ctypes.get_errno())})")
        sender.submit(socket.send_fds, driver, [str(os.getpid()).encode()], [listener]).result()
    os.close(listener)
    os.access("/", os.F_OK)  # It returns once the driver listens.


@dataclass(frozen=True)
class Request:
    """A system call that waits for its answer."""

    listener: int
    id: int
    thread: int
    name: str
    arguments: tuple[int, ...]

    @property
    def kind(self) -> Kind:
        return _CALLS[self.name].kind

    @property
    def flags(self) -> int:
        """Those of an open."""
        given = self.arguments[1 if self.name == "open" else 2]
        return int.from_bytes(self._read(given, 8), sys.byteorder) if self.name == "openat2" else given

    def paths(self) -> Iterator[tuple[str, bool]]:
        """Each as an absolute path, and whether it was named from the driver's working directory."""
        for folder, name in _CALLS[self.name].places:
            path = os.fsdecode(self._read(self.arguments[name], 4096).partition(b"\0")[0])
            descriptor = _AT_CWD if folder is None else ctypes.c_int(self.arguments[folder]).value
            if path.startswith("/"):
                yield os.path.normpath(path), False
            else:
                start = os.readlink(f"/proc/{self.thread}/" + ("cwd" if descriptor == _AT_CWD else f"fd/{descriptor}"))  # noqa: PTH115
                yield os.path.normpath(f"{start}/{path}"), descriptor == _AT_CWD and Path(start) == Path.cwd()

    def address(self) -> str:
        """As HOST:PORT or a socket's path. It is empty for a socket that is connected, or that leads to the kernel."""
        if self.name in ("sendmsg", "sendmmsg"):
            pointer, size = struct.unpack("QI", self._read(self.arguments[1], 12))
        else:
            pointer, size = self.arguments[1:3] if self.name == "connect" else self.arguments[4:6]
        raw = self._read(pointer, min(size & 0xFFFFFFFF, 128)) if pointer else b""
        family, port = int.from_bytes(raw[:2], sys.byteorder), int.from_bytes(raw[2:4], "big")
        if family == socket.AF_INET:
            return f"{socket.inet_ntop(family, raw[4:8])}:{port}"
        if family == socket.AF_INET6:
            return f"[{socket.inet_ntop(family, raw[8:24])}]:{port}"
        return (
            os.fsdecode(raw[2:3].replace(b"\0", b"@") + raw[3:].partition(b"\0")[0]) if family == socket.AF_UNIX else ""
        )

    def answer(self, *, allowed: bool) -> None:
        with suppress(FileNotFoundError):  # The caller has died, or got a signal.
            fcntl.ioctl(self.listener, _SEND, _RESPONSE.pack(self.id, 0, 0 if allowed else -errno.EACCES, allowed))

    def _read(self, address: int, size: int) -> bytes:
        memory = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, address)
        finally:
            os.close(memory)


def tune(listener: int) -> None:
    """From Linux 6.6, the caller and the driver can hand a core straight to each other."""
    with suppress(OSError):
        fcntl.ioctl(listener, _SET_FLAGS, 1)


def receive(listener: int) -> Request | None:
    """None if the caller has stopped waiting."""
    try:
        raw = fcntl.ioctl(listener, _RECEIVE, bytes(_REQUEST.size))
    except (FileNotFoundError, InterruptedError):
        return None
    identifier, thread, _, number, _, _, *arguments = _REQUEST.unpack(raw)
    return Request(listener, identifier, thread, _NAMES[number], tuple(arguments))
