"""What any Python value holds, code included, in a form that is the same in every process."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from functools import cached_property
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from replay.files import digest


class Hashes:
    """Many tasks may share one large table, which is then read once."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[object, str]] = {}

    def of(self, value: object) -> str:
        if id(value) not in self._known:
            self._known[id(value)] = value, digest([_name(value), content_of(value)])
        return self._known[id(value)][1]


def content_of(value: object) -> object:
    return _content(value, {})


def _content(value: Any, seen: dict[int, object]) -> object:
    """Code counts without its line numbers, so that a script may grow around its world.

    `seen` keeps its objects alive, since a new one could otherwise get the id of one that is gone.
    """
    if isinstance(value, MethodType):
        return [_content(value.__func__, seen), _content(value.__self__, seen)]
    if isinstance(value, staticmethod | classmethod):
        value = value.__func__
    if isinstance(value, CodeType):
        return [value.co_code.hex(), value.co_names, value.co_varnames, [_content(c, seen) for c in value.co_consts]]
    if isinstance(value, str | bytes | int | float | None):
        return repr(value)
    if isinstance(value, property | cached_property):
        return _content(value.fget if isinstance(value, property) else value.func, seen)
    if isinstance(value, tuple):
        return [_content(part, seen) for part in value]
    if isinstance(value, set | frozenset):
        return sorted(str(_content(part, dict(seen))) for part in value)
    if id(value) in seen or isinstance(value, ModuleType) or value is Ellipsis:
        return None
    seen[id(value)] = value
    if isinstance(value, list | dict):
        return [_content(part, seen) for part in (value.items() if isinstance(value, dict) else value)]
    if is_dataclass(value) and not isinstance(value, type):
        return [_content(getattr(value, field.name, None), seen) for field in fields(value)]
    if isinstance(value, FunctionType):
        parts = value.__code__, value.__defaults__, value.__kwdefaults__, *_used_by(value)
        return [_content(part, seen) for part in parts]
    if isinstance(value, type):
        members = {key: member for owner in reversed(value.__mro__[:-1]) for key, member in vars(owner).items()}
        return {key: _content(one, seen) for key, one in members.items() if key == "__init__" or key[:2] != "__"}
    return _state(value, seen)


def _used_by(function: FunctionType) -> Iterator[object]:
    """The values that it names, and the functions and classes of its own module."""
    named = map(function.__globals__.get, _names(function.__code__))
    for part in (*named, *(cell.cell_contents for cell in function.__closure__ or ())):
        is_code = isinstance(part, type) or callable(part)
        if not is_code or getattr(part, "__module__", function.__module__) == function.__module__:
            yield part


def _state(value: Any, seen: dict[int, object]) -> object:
    """What pickling would keep of an object. A lock or a connection has nothing."""
    try:
        # A tensor's pickle holds its address, and an array's may hold padding. A Series has an index besides.
        if hasattr(type(value), "tolist") and not hasattr(value, "index"):
            items, kind = value.tolist(), getattr(value, "dtype", None)
            return [str(kind), digest(repr(items)) if getattr(kind, "kind", "O") in "biufc" else _content(items, seen)]
        reduced = value.__reduce_ex__(4)
    except Exception:  # It runs the user's code.
        return None
    if isinstance(reduced, str):
        return reduced
    _, arguments, *rest = reduced
    arguments = [_name(part) if isinstance(part, type) else part for part in arguments]
    return [
        _name(value),
        _content([arguments, [list(one) if isinstance(one, Iterator) else one for one in rest]], seen),
    ]


def _name(value: object) -> str:
    return (value if isinstance(value, type) else type(value)).__qualname__


def _names(code: CodeType) -> list[str]:
    return [
        *code.co_names,
        *(name for inner in code.co_consts if isinstance(inner, CodeType) for name in _names(inner)),
    ]
