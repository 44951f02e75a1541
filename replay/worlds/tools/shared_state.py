"""Looks for state that two instances of a user's class would share. It runs in a worker that is then thrown away."""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from replay.worlds.tools.worker import Arguments

_DATA = (list, dict, set, bytearray, int, float, str, tuple, type(None))


def find_shared_state(world: type, open_session: Callable[[], Any], calls: list[tuple[str, Arguments]]) -> list[str]:
    """Makes the calls on two instances, and says what else they changed."""
    bystander = open_session()
    places: dict[str, Mapping[str, Any]] = {
        **{f"the class attribute {owner.__name__}.": vars(owner) for owner in world.__mro__[:-1]},
        "the module's variable ": getattr(world.check, "__globals__", {}),  # type: ignore[attr-defined]
        "another instance's attribute ": getattr(bystander.instance, "__dict__", {}),
    }
    before = _snapshot(places)
    for _ in range(2):
        session = open_session()
        for name, arguments in calls:
            with suppress(Exception, SystemExit):
                session.call(name, arguments)
    after = _snapshot(places)
    advice = "Create all state in __init__, and keep it in self."
    changed = [key for key in after if after[key] != before.get(key)]
    return [f"state leaks between branches: playing changes {key}. {advice}" for key in changed]


def _snapshot(places: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    return {
        place + name: repr(value if isinstance(value, _DATA) else getattr(value, "__dict__", value))
        for place, values in places.items()
        for name, value in values.items()
        if not name.startswith("__") and not callable(value) and _is_state(value)
    }


def _is_state(value: object) -> bool:
    """Modules, loggers and the like change without being a world's state."""
    return isinstance(value, _DATA) or type(value).__module__.partition(".")[0] not in sys.stdlib_module_names - {
        *("collections", "itertools", "types")
    }
