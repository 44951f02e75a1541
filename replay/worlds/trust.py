"""A run folder may be someone else's, so it cannot bring a program to run, or choose what a sandbox may read."""

import os
import shlex
from pathlib import Path

from replay.errors import BadInput
from replay.given import remember_given, was_given
from replay.settings.engines import OWN_WORLD, EngineSettings, ProgramSettings

_FLAGS = {"world": "--world ", "python": "--appworld-python ", "tasks_file": "--tasks-file "}


def _guarded(settings: EngineSettings) -> dict[str, str]:
    keys = ["python", "harness", "visible", "root", "memo", "tasks_file"]
    if settings.kind == OWN_WORLD:
        keys.insert(0, "world")
    values = settings.model_dump(mode="json")
    return {key: str(values[key]) for key in keys if values.get(key)}


def _is_foreign(settings: EngineSettings, key: str, value: str) -> bool:
    return bool(settings.stored_in(key)) and not was_given(f"engine.{key}", value)


def note_given(settings: EngineSettings) -> EngineSettings:
    """Remembers the paths that the user gave, which must be absolute by now. Another user's memo is left out."""
    for key, value in _guarded(settings).items():
        if not settings.stored_in(key):
            remember_given(f"engine.{key}", value)
    if isinstance(settings, ProgramSettings) and not settings.stored_in("command"):
        remember_given("agent", settings.root, *settings.words)
    return settings.model_copy(update={"memo": ""}) if _is_foreign(settings, "memo", settings.memo) else settings


def require_given(settings: EngineSettings) -> None:
    """Call it before anything that the settings name is imported or started."""
    if isinstance(settings, ProgramSettings) and (file := settings.stored_in("command")):
        _require_program(settings, file)
    foreign = {key: value for key, value in _guarded(settings).items() if _is_foreign(settings, key, value)}
    refused = {key: value for key, value in foreign.items() if not _is_harmless(settings, key)}
    if refused:
        file = settings.stored_in(next(iter(refused)))
        keys = " and ".join(f"engine.{key}" for key in refused)
        flags = " ".join(_FLAGS.get(key, f"--set engine.{key}=") + shlex.quote(value) for key, value in refused.items())
        raise BadInput(
            f"{file} sets {keys} to what you have not given on this machine. A run may be someone else's, so it "
            f"cannot choose what is run or read here. If you trust this one, add once: {flags}"
        )


def _require_program(settings: ProgramSettings, file: str) -> None:
    """The same words are another program in another folder."""
    if not was_given("agent", settings.root, *settings.words):
        flags = shlex.join(["--agent", settings.command, "--tasks-file", settings.tasks_file])
        raise BadInput(
            f"{file} names a program that you have not given on this machine, in {settings.root}. A run may be someone "
            f"else's, so it cannot choose what is run here. If you trust this one, add once, in its folder: {flags}"
        )


def _is_harmless(settings: EngineSettings, key: str) -> bool:
    """A world and a benchmark's tasks hold programs too, but they are the user's own unless they came with the run."""
    if key not in ("world", "root"):
        return key == "memo"
    place = settings.root
    if key == "world":
        name = settings.world.rpartition(":")[0]
        place = name if name.endswith(".py") else f"{settings.root}/{name.replace('.', '/')}"
    file = Path(settings.stored_in(key) or "")
    inside = file.suffix == ".json" and Path(os.path.realpath(place)).is_relative_to(file.parent.resolve())
    # From within the run's folder, a name that is no path, such as a data set's, would seem to lie inside.
    return not inside or not (Path(place).is_absolute() or os.path.lexists(place))
