"""Keeps the warm parent's pages shared with its forks.

Using an object changes its reference count, so a fork has to copy every page that it so much as reads an object from.
That is most of an episode's memory. From Python 3.12 on, a count that stands at its maximum is never written (PEP 683).
"""

import ctypes
import gc
import sys
from types import CodeType

_IMMORTAL = 0xFFFFFFFF
KNOWN_LAYOUT = sys.version_info[:2] in ((3, 12), (3, 13)) and sys.getrefcount(None) == _IMMORTAL
"""Only a 64-bit build with the GIL has this count for None. It is the first word of an object."""


def make_immortal() -> None:
    """Nothing that exists now is ever freed. The collector's freeze does as much for the objects in cycles."""
    if not KNOWN_LAYOUT:
        return
    words = memoryview((ctypes.c_char * sys.maxsize).from_address(0))[: sys.maxsize - 7].cast("B").cast("Q")
    found = gc.get_objects()
    while found:
        mortal = []
        for thing in found:
            if words[id(thing) // 8] != _IMMORTAL:
                words[id(thing) // 8] = _IMMORTAL
                mortal.append(thing)
        found = gc.get_referents(*mortal)
        # The collector does not list what cannot be part of a cycle.
        for thing in mortal:
            if type(thing) is dict:
                found += thing
            elif type(thing) is CodeType:
                found += (thing.co_consts, thing.co_names)
