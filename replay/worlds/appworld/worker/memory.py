"""An episode's memory cap."""

import ast
import builtins
import contextlib
import resource
import sys
from typing import BinaryIO

_NOTICE = "__canopy_notice__"
_THREAD_STACKS = 96 * 2**20


def open_sizes() -> contextlib.AbstractContextManager[BinaryIO | None]:
    """The kernel's account of this process's memory, which cannot be opened once the process is confined."""
    return open("/proc/self/statm", "rb") if sys.platform == "linux" else contextlib.nullcontext()  # noqa: PTH123


class MemoryCap(ast.NodeTransformer):
    """The kernel refuses memory past the cap. Actor code can catch that, so its `except` blocks report it first."""

    def __init__(self, megabytes: int, sizes: BinaryIO | None) -> None:
        self._allowance = megabytes * 2**20
        self._refused = False
        self._resident = _peak()
        setattr(builtins, _NOTICE, self._notice)
        if sizes:
            size = int(sizes.read().split()[0]) * resource.getpagesize()
            limit = size + self._allowance + _THREAD_STACKS
            _, ceiling = resource.getrlimit(resource.RLIMIT_AS)
            limit = limit if ceiling == resource.RLIM_INFINITY else min(limit, ceiling)
            resource.setrlimit(resource.RLIMIT_AS, (limit, limit))

    def exceeded(self, error: BaseException | None) -> bool:
        return self._refused or isinstance(error, MemoryError) or _peak() - self._resident > self._allowance

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> ast.ExceptHandler:
        self.generic_visit(node)
        notice = ast.Expr(ast.Call(ast.Name(_NOTICE, ast.Load()), [], []))
        node.body.insert(0, ast.fix_missing_locations(ast.copy_location(notice, node.body[0])))
        return node

    def _notice(self) -> None:
        self._refused |= isinstance(sys.exception(), MemoryError)


def _peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1024 if sys.platform == "linux" else 1)
