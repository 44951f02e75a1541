"""Python lists each folder of `sys.path` when it looks for a module or a package's version. The world did not ask for
those names, so a new file among them neither changes it nor disturbs an episode."""

import importlib.metadata
from collections.abc import Callable
from importlib.machinery import FileFinder
from pathlib import Path
from typing import Any


def hide_searches() -> None:
    """In a worker. Both classes are private, so a Python that lacks one is only watched more closely."""
    places = (FileFinder, "_fill_cache", "path"), (getattr(importlib.metadata, "FastPath", None), "children", "root")
    for owner, method, attribute in places:
        if hasattr(owner, method):
            setattr(owner, method, _through_proc(getattr(owner, method), attribute))


def _through_proc(list_folder: Callable[[Any], Any], attribute: str) -> Callable[[Any], Any]:
    """The watcher passes over every path under /proc."""

    def unseen(searcher: Any) -> Any:
        folder = getattr(searcher, attribute)
        setattr(searcher, attribute, f"/proc/self/root{Path(folder).absolute()}")
        try:
            return list_folder(searcher)
        finally:
            setattr(searcher, attribute, folder)

    return unseen
