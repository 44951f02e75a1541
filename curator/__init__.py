"""Propose repairs, learn to, and measure them.

The names in `__all__` are the Python API: see docs/how-to/python.md.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from curator.api import *  # noqa: F403

__all__ = [
    *("Workbench", "import_logs", "load_curator", "open_run", "render_curator_input", "summarise", "utility"),
    *("Call", "StoredRun", "read_run", "tool"),
    *("compare", "compare_actors", "distil_actor", "learn_lessons", "make_dataset", "train_actor"),
    *("Actor", "Curator", "Message", "Proposal", "Repair", "Reply", "Request", "Row", "Trajectory"),
    *("BadInput", "Fatal", "Fault"),
]
_FOR_WORLDS = {"tool": "replay.worlds.tools.schemas", "Fault": "replay.errors"}
"""What a world's file uses. Its worker process must not pay for importing the rest."""


def __getattr__(name: str) -> Any:
    """On first use, so that importing one of the package's modules does not import them all."""
    if name not in __all__:
        raise AttributeError(f"module 'curator' has no attribute {name!r}")
    return getattr(importlib.import_module(_FOR_WORLDS.get(name, "curator.api")), name)


def __dir__() -> list[str]:
    return sorted(__all__)
