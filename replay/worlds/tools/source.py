"""The hash of a world's source, which is part of an identity."""

import ast
import importlib.util
import inspect
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path

from replay.files import digest, file_digest
from replay.worlds.tools.content import content_of
from replay.worlds.tools.watch.inputs import is_library
from replay.worlds.tools.world_class import LIVE

_OURS = ("curator", "replay", "actor_rl")


def source_hash(name: str, world: type) -> str:
    """Of the class's file, and of the user's files that its import statements name. Without a file, of its code.

    What it imports in other ways is seen when it is played, and kept in its footprint.
    """
    if name.startswith(LIVE):
        return digest(content_of(world))
    first = Path(inspect.getfile(world)).resolve()
    files = {first: first.parents[world.__module__.count(".") + (first.stem == "__init__")]}
    unread, package = [first], package_of(name, world)
    while unread:
        file = unread.pop()
        named = [module.split(".") for module in _imports(file, files[file])]
        for parts in {tuple(whole[:size]) for whole in named for size in range(1, len(whole) + 1)}:
            for home in () if parts[0] in _OURS else {files[file], *_homes(parts[0])}:
                place = home.joinpath(*parts)
                for found in (place.with_suffix(".py"), place / "__init__.py"):
                    is_users = found.is_relative_to(package) or not is_library(str(found))
                    if is_users and found not in files and found.is_file():
                        files[found] = home
                        unread.append(found)
    return digest(sorted(map(file_digest, files)))


def package_of(name: str, world: type) -> Path:
    """The world's own package or folder. Beside an installed package lie all the others, which are not its."""
    if name.startswith(LIVE):
        return Path(LIVE)
    file = Path(inspect.getfile(world)).resolve()
    home = file.parents[world.__module__.count(".") + (file.stem == "__init__")]
    return home / file.relative_to(home).parts[0] if is_library(str(home)) else home


def _homes(top: str) -> list[Path]:
    """The entries of `sys.path` from which Python would import this name."""
    if not (spec := PathFinder.find_spec(top)):
        return []
    return [Path(place).resolve().parent for place in spec.submodule_search_locations or [str(spec.origin)]]


def _imports(file: Path, home: Path) -> Iterator[str]:
    """The names that may be modules."""
    try:
        nodes = ast.walk(ast.parse(file.read_bytes()))
    except SyntaxError:
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # A file may try a relative import first, and then a plain one.
                package = ".".join(file.parent.relative_to(home).parts)
                parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (parent, *(f"{parent}.{alias.name}" for alias in node.names))
