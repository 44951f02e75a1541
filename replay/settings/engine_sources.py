"""What an engine's setting may do depends on who gave it: the user, or a folder that may be someone else's."""

import sys
from collections.abc import Collection, Mapping

from replay.errors import BadInput
from replay.settings.engines import ENGINES, AppWorldSettings, EngineSettings, SweSettings

_NEVER_STORED = ("sandbox", "ray")
_LIMITS = ("sandbox", "runtime", "disk_mb", "test_timeout")


def with_sources(
    engine: EngineSettings, values: Mapping[str, object], stored: Mapping[str, str], typed: Collection[str]
) -> EngineSettings:
    """`values` is the engine's table. `stored` has the file of each key that a run or a pool gave, and `typed` has
    the keys that a flag gave."""
    for key, value in values.items():
        if key not in stored:
            _require_honoured(engine, key, value, typed=key in typed)
    fields = type(engine).model_fields
    reset = {key: fields[key].default for key in _NEVER_STORED if key in stored and key in fields}
    if values.get("sandbox") == "require":
        reset.pop("sandbox", None)
    return engine.model_copy(update=reset).with_stored(dict(stored))


def _require_honoured(engine: EngineSettings, key: str, value: object, *, typed: bool) -> None:
    """A config may serve several worlds, so in a file only another world's limits are an error."""
    field = next((kind.model_fields[key] for kind in ENGINES.values() if key in kind.model_fields), None)
    if field is None or value == field.default or (key, value) == ("sandbox", "off"):
        return
    if key not in type(engine).model_fields and (typed or key in _LIMITS):
        why = "its tools run with your rights" if key == "sandbox" else "it is another world's"
        raise BadInput(f"engine.{key} = {value!r} cannot be honoured in {engine.world}: {why}. Remove that setting.")
    if key == "memory_mb" and sys.platform != "linux" and not isinstance(engine, AppWorldSettings | SweSettings):
        raise BadInput(f"engine.memory_mb cannot be honoured in {engine.world} except on Linux. Remove that setting.")
