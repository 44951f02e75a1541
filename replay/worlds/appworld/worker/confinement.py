"""Confines this process and its forks for good, with Landlock and seccomp. Neither needs a program or root.

The libraries for them are compiled, and would have to be installed into the user's own AppWorld.
"""

import ctypes
import os
import resource
import struct
import sys
import time
from collections.abc import Mapping, Sequence
from functools import cache

from . import system_calls

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH = 1, 1
_WRITE, _READ, _LIST, _REMOVE, _CREATE, _TRUNCATE = 1 << 1, 1 << 2, 1 << 3, 1 << 5, 1 << 8, 1 << 14
_RIGHTS = {"list": _LIST, "read": _READ | _LIST, "write": _READ | _LIST | _WRITE | _REMOVE | _CREATE | _TRUNCATE}
_OF_A_FILE = _READ | _WRITE | _TRUNCATE
_RIGHTS_KNOWN_TO = {1: 13, 2: 14, 3: 15, 4: 15}
"""How many rights over files each early version of Landlock has. Later ones have 16 or more."""
_SCOPES_SINCE, _SOCKETS_AND_SIGNALS = 6, 0b11
_PR_SET_NO_NEW_PRIVS, _CAPABILITIES_V3 = 38, 0x20080522
# Without the flag, kernels before 5.16 slow a filtered process down against Spectre.
_SET_FILTER, _SPEC_ALLOW = 1, 4
_LARGEST_FILE = 2**24
_THREAD_WAIT_MS = 1000

_libc = ctypes.CDLL(None, use_errno=True)


class _Filter(ctypes.Structure):
    _fields_ = (("instructions", ctypes.c_ushort), ("code", ctypes.c_char_p))


def landlock_version() -> int:
    """Raises `OSError` if it cannot be used here."""
    if sys.platform != "linux" or os.uname().machine not in system_calls.MACHINES or sys.maxsize < 2**32:
        raise OSError("it needs Linux and a 64-bit Python, on x86_64 or aarch64")
    return _call("landlock_create_ruleset", _CREATE_RULESET, None, 0, _ASK_VERSION)


@cache
def prepare(version: int) -> tuple[dict[str, int], _Filter]:
    """What a warm parent can do once for all its forks."""
    machine = os.uname().machine
    code = system_calls.program(machine, scoped_signals=version >= _SCOPES_SINCE)
    return system_calls.numbers(machine), _Filter(len(code) // 8, code)


def confine(version: int, paths: Mapping[str, Sequence[str]]) -> None:
    """`paths` has what may be used under "list", "read" and "write". `version` is Landlock's."""
    numbers, allowed_calls = prepare(version)
    _await_last_thread()
    _, ceiling = resource.getrlimit(resource.RLIMIT_FSIZE)
    largest = _LARGEST_FILE if ceiling == resource.RLIM_INFINITY else min(_LARGEST_FILE, ceiling)
    resource.setrlimit(resource.RLIMIT_FSIZE, (largest, largest))
    if _libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))):
        raise OSError(f"prctl: {os.strerror(ctypes.get_errno())}")
    _restrict_files(version, paths)
    # Root would otherwise read the memory of other processes, and lift its own limits.
    _call("capset", numbers["capset"], ctypes.create_string_buffer(struct.pack("=Ii", _CAPABILITIES_V3, 0)), bytes(24))
    _call("seccomp", numbers["seccomp"], _SET_FILTER, _SPEC_ALLOW, ctypes.byref(allowed_calls))


def _restrict_files(version: int, paths: Mapping[str, Sequence[str]]) -> None:
    handled = (1 << _RIGHTS_KNOWN_TO.get(version, 16)) - 1
    # It gets no rule for the network, since seccomp lets no socket be made.
    attributes = struct.pack("=QQQ", handled, 0, _SOCKETS_AND_SIGNALS if version >= _SCOPES_SINCE else 0)
    ruleset = _call("landlock_create_ruleset", _CREATE_RULESET, attributes, len(attributes), 0)
    try:
        for use, names in paths.items():
            for name in names:
                _grant(ruleset, name, _RIGHTS[use] & handled)
        _call("landlock_restrict_self", _RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)


def _grant(ruleset: int, name: str, rights: int) -> None:
    try:
        place = os.open(name, os.O_PATH)
    except (FileNotFoundError, PermissionError):
        return
    try:
        rule = struct.pack("=Qi", rights if os.path.isdir(place) else rights & _OF_A_FILE, place)  # noqa: PTH112
        _call("landlock_add_rule", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
    finally:
        os.close(place)


def _await_last_thread() -> None:
    """Only the calling thread is confined, and actor code could have another work for it."""
    for _ in range(_THREAD_WAIT_MS):
        if len(os.listdir("/proc/self/task")) == 1:  # noqa: PTH208
            return
        time.sleep(0.001)
    raise OSError("a thread is still running")


def _call(name: str, *arguments: object) -> int:
    result: int = _libc.syscall(*(ctypes.c_long(value) if isinstance(value, int) else value for value in arguments))
    if result < 0:
        raise OSError(f"{name}: {os.strerror(ctypes.get_errno())}")
    return result
