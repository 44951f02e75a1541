"""Entry point of a worker: `__main__.py build|confine`, or `__main__.py player|judge SOCKET LIFELINE`."""

import gc
import importlib
import importlib.util
import json
import os
import sys
from pathlib import Path
from types import ModuleType


def _load(name: str) -> ModuleType:
    """Import a sibling without putting the driver's site-packages, which hold pydantic 2, on the path."""
    if "canopy_worker" not in sys.modules:
        spec = importlib.util.spec_from_file_location("canopy_worker", Path(__file__).with_name("__init__.py"))
        assert spec is not None and spec.submodule_search_locations is not None
        spec.submodule_search_locations.append(str(Path(__file__).parents[2] / "processes"))  # For serving.py.
        sys.modules["canopy_worker"] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"canopy_worker.{name}")


def main() -> None:
    role, *descriptors = sys.argv[1:]
    del sys.path[0]
    if role == "confine":  # A trial, which prints Landlock's version.
        confinement = _load("confinement")
        confinement.confine(version := confinement.landlock_version(), {})
        print(version)
        return
    environment = dict(os.environ)
    # Start-up makes a million objects and next to no garbage.
    gc.disable()
    _load("internals.deferring").trim_imports()
    module = _load("build_root" if role == "build" else role)
    # Importing AppWorld loads any .env above its folder, if its dotenv is too old to be told not to.
    os.environ.clear()
    os.environ.update(environment)
    if role == "build":
        gc.freeze()
        gc.enable()
        module.build(json.load(sys.stdin))
    else:
        _load("serving").serve(module.Role(), *map(int, descriptors))


if __name__ == "__main__":
    main()
