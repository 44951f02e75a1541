"""Finds the class that `--world` names."""

import base64
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

import cloudpickle

from replay.errors import BadInput
from replay.files import expand

LIVE = "python:"
"""How the name of a class begins that has no file to be found in, as in a notebook."""
_live: dict[str, type] = {}
_homes: set[str] = set()
"""The folders that loading a class has put on `sys.path`."""


def name_of_world(world: str | type) -> str:
    """What `--world` would take for it."""
    if isinstance(world, str):
        return world
    if not isinstance(world, type):
        raise BadInput(f"a world is a class or its name, not {world!r}")
    module = sys.modules.get(world.__module__)
    file = getattr(module, "__file__", None)
    if file and world.__module__ != "__main__" and getattr(module, world.__qualname__, None) is world:
        return f"{world.__module__ if getattr(module, '__package__', '') else file}:{world.__name__}"
    _live[LIVE + world.__name__] = world
    return LIVE + world.__name__


def pack_live(name: str) -> str | None:
    """The class itself, for another process, if that could not find it by its name."""
    try:
        return base64.b64encode(cloudpickle.dumps(_live[name])).decode() if name in _live else None
    except Exception as error:  # Pickling runs the user's code.
        raise BadInput(f"{name} cannot be sent to a worker process: {error}. Put it in a file of its own.") from error


def unpack_live(name: str, packed: str | None) -> None:
    if packed:
        _live[name] = cloudpickle.loads(base64.b64decode(packed))


@contextmanager
def users_code(what: str) -> Iterator[None]:
    """Its errors are bad input, and what it prints stays out of a command's result."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__)[2:] if not f.filename.startswith("<frozen")]
        place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise BadInput(f"{what} raised {type(error).__name__}: {error}{place}") from error


def load_class(name: str, folder: str) -> type:
    """A module is also looked for in `folder`."""
    if name.startswith(LIVE):
        if name not in _live:
            raise BadInput(f"the world {name} is a class in a script, so only that script can play it")
        return _live[name]
    place, _, member = name.rpartition(":")
    if place.endswith(".py") and not expand(place).is_file():
        raise BadInput(f"the file {place} does not exist")
    home = str(expand(place).parent) if place.endswith(".py") else folder
    _import_from(home)
    with users_code(f"importing {place}"):
        module = _run_file(expand(place)) if place.endswith(".py") else importlib.import_module(place)
    if not isinstance(world := getattr(module, member, None), type):
        own = [key for key, value in vars(module).items() if isinstance(value, type) and hasattr(value, "tasks")]
        raise BadInput(f"{place} has no class {member}." + f" Did you mean {', '.join(own)}?" * bool(own))
    return world


def _import_from(home: str) -> None:
    """Two worlds in one process may each have a `db.py` beside them. The later must not get the earlier's."""
    if home in sys.path and home not in _homes:
        return
    others = [folder for folder in sys.path if folder in _homes and folder != home]
    _homes.add(home)
    sys.path[:] = [*(folder for folder in sys.path if folder not in _homes), home, *others]
    tops = {name: name.partition(".")[0] for name in list(sys.modules)} if others else {}
    also_here = {top for top in set(tops.values()) if PathFinder.find_spec(top, [home])}
    for name, top in tops.items():
        if top in also_here:
            file = str(inspect.getattr_static(sys.modules[name], "__file__", ""))
            if any(file.startswith((f"{folder}/{top}.", f"{folder}/{top}/")) for folder in others):
                del sys.modules[name]


def _run_file(path: Path) -> ModuleType:
    """From its source each time: cached bytecode can miss an edit that was made within a second."""
    module = sys.modules[f"canopy_world_{path.stem}"] = ModuleType(f"canopy_world_{path.stem}")
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module
