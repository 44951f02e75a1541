"""Which version is installed, and where it has the internal modules that AppWorld 0.2 moved."""

import importlib
from datetime import datetime
from typing import Any

import appworld
from appworld.apps import get_all_apps

APPS: list[str] = get_all_apps()
TESTED = appworld.__version__ == "0.1.3.post1"
LACKING = (AttributeError, TypeError)
"""What a call raises in a version that has changed or dropped the internal."""


def _find(name: str, *modules: str) -> Any:
    """The first of the modules that has `name`."""
    for module in modules:
        try:
            found = importlib.import_module(f"appworld.{module}")
        except ModuleNotFoundError as error:
            if not (error.name or "").startswith("appworld."):
                raise
            continue
        if hasattr(found, name):
            return found
    raise ImportError(f"this version of AppWorld has no {name} in {' or '.join(modules)}. Use 0.1.3.post1")


databases = _find("CachedDBHandler", "apps.lib.models.db", "apps.model_lib")
local_apps = _find("set_local_date_and_time", "apps.lib.apis.local_remote", "apps.api_lib")
imports = _find("import_models_module", "common.imports", "common.utils")


def freeze_clock() -> None:
    """The first freeze searches every module for clocks; those nested in it cost nothing."""
    local_apps.set_local_date_and_time(datetime(2000, 1, 1))
