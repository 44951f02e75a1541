"""Chooses the sandbox of actor code: no network, no reach into other processes, and a few read-only folders."""

import logging
import os
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from replay.errors import BadInput
from replay.settings.engines import AppWorldSettings
from replay.worlds.appworld.interpreter import TEMPORARY, WORKER, Interpreter
from replay.worlds.processes.process import Message, last_line

log = logging.getLogger(__name__)

_SYSTEM = ("/usr", "/bin", "/lib", "/lib32", "/lib64", "/etc/ld.so.cache", "/etc/alternatives", "/nix/store")
_SHARED = ("base_dbs", "api_docs")
ADVICE = "Install bubblewrap, or use Linux 5.13 or later. To run code that you trust: --set engine.sandbox=off"


class _ForStarterActor(AppWorldSettings):
    """A class and not a key, so that no config or run folder can claim it."""


def for_starter_actor(settings: AppWorldSettings) -> AppWorldSettings:
    """For an engine whose new code all comes from the starter actor, which may play where there is no sandbox."""
    return _ForStarterActor(**dict(settings))


@dataclass(frozen=True)
class Sandbox:
    kind: Literal["bubblewrap", "Landlock", "off", "none"]
    lacking: str = ""
    """Why no better kind is used."""
    wrapper: Sequence[str] = ()
    """What to put before the player's command."""
    landlock: Message | None = None
    """The arguments with which each episode's process confines itself."""


def find_sandbox(mode: str, interpreter: Interpreter, home: Path, data: Path) -> Sandbox:
    """The best that starts on this machine. `home` is the player's."""
    if mode == "off":
        return Sandbox("off")
    lacking = "bubblewrap (bwrap) is not installed"
    if program := shutil.which("bwrap"):
        wrapper = [program, *_bubblewrap_arguments(interpreter, home, data)]
        trial = _try([*wrapper, str(interpreter.executable), "-c", ""], interpreter, home)
        if trial.returncode == 0:
            return Sandbox("bubblewrap", wrapper=wrapper)
        lacking = f"bubblewrap cannot run here ({last_line(trial.stderr)})"
    trial = _try(interpreter.command("confine"), interpreter, home)
    if trial.returncode == 0:
        rules = {"version": int(trial.stdout.split()[-1]), "paths": _landlock_paths(interpreter, home, data)}
        return Sandbox("Landlock", lacking, landlock=rules)
    why = last_line(trial.stderr).removeprefix("OSError: ")
    return Sandbox("none", f"{lacking}, and Landlock with seccomp cannot be used ({why})")


def choose_sandbox(settings: AppWorldSettings, interpreter: Interpreter, home: Path, data: Path) -> Sandbox:
    """Raises `BadInput` if there is none, unless the code that is to run may do without."""
    sandbox = find_sandbox(settings.sandbox, interpreter, home, data)
    if sandbox.kind == "none":
        if not may_do_without(settings):
            raise BadInput(f"code from a model or a log runs only in a sandbox, but {sandbox.lacking}. {ADVICE}")
        log.info("There is no sandbox here, so only the starter actor's code is run.")
    return sandbox


def may_do_without(settings: AppWorldSettings) -> bool:
    return settings.sandbox == "off" or (settings.sandbox == "auto" and isinstance(settings, _ForStarterActor))


def _try(command: Sequence[str], interpreter: Interpreter, home: Path) -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(command, env=interpreter.environment(home), capture_output=True, check=False)
    except OSError as error:
        return subprocess.CompletedProcess(command, 1, b"", str(error).encode())


def _visible(interpreter: Interpreter, home: Path) -> list[Path]:
    libraries = map(Path, interpreter.environment(home).get("LD_LIBRARY_PATH", "").split(":"))
    visible = [*map(Path, _SYSTEM), *filter(Path.is_absolute, libraries), *interpreter.folders]
    visible += [interpreter.executable.parent, WORKER, WORKER.parents[1] / "processes"]
    return list(dict.fromkeys([*visible, *(link.parent for link in _links(interpreter.executable))]))


def _hidden(data: Path) -> list[Path]:
    """The data may lie inside a visible folder, as it does in a checkout of AppWorld."""
    tasks = (data / "tasks").resolve()
    return [data] if tasks.is_relative_to(data) else [data, tasks]


def _key_files(visible: Iterable[Path]) -> list[Path]:
    """AppWorld's agents keep their keys in a .env at the top of that checkout."""
    return [file for folder in visible for file in folder.glob(".env*") if file.is_file() and not file.is_symlink()]


def _bubblewrap_arguments(interpreter: Interpreter, home: Path, data: Path) -> list[str]:
    arguments = ["--unshare-all", "--cap-drop", "ALL", "--proc", "/proc", "--dev", "/dev"]
    visible = _visible(interpreter, home)
    for folder in visible:
        arguments += ["--ro-bind-try", str(folder), str(folder)]
    for folder in visible:
        for hidden in _hidden(data):
            if hidden.is_relative_to(folder.resolve()):
                arguments += ["--tmpfs", str(folder / hidden.relative_to(folder.resolve()))]
    for file in _key_files(visible):
        arguments += ["--ro-bind", os.devnull, str(file)]
    for shared in _SHARED:
        arguments += ["--ro-bind", str(data / shared), str(data / shared)]
    arguments += ["--size", str(2**24), "--tmpfs", str(home), "--ro-bind", str(home / "data"), str(home / "data")]
    arguments += ["--dir", str(home / TEMPORARY)]
    return [*arguments, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", str(home), "--"]


def _landlock_paths(interpreter: Interpreter, home: Path, data: Path) -> dict[str, list[str]]:
    """What an episode may list, read and write. It lists /proc to count its threads before a fork."""
    visible = {folder.resolve() for folder in _visible(interpreter, home) if folder.exists()}
    outermost = sorted(folder for folder in visible if visible.isdisjoint(folder.parents))
    hidden = [*_hidden(data), *_key_files(visible)]
    readable = [part for folder in outermost for part in _without(folder, hidden)]
    paths = {
        "list": ["/proc", *(folder for folder in outermost if folder not in readable)],
        "read": [*readable, home, *(data / shared for shared in _SHARED), "/dev/urandom"],
        "write": [home / TEMPORARY, "/dev/null"],
    }
    return {use: [str(path) for path in found] for use, found in paths.items()}


def _without(folder: Path, hidden: Sequence[Path]) -> Iterator[Path]:
    """Landlock can only grant, so a folder that holds something hidden is granted part by part."""
    if not any(path.is_relative_to(folder) for path in hidden):
        yield folder
    elif folder not in hidden:
        for part in folder.iterdir():
            if not part.is_symlink():
                yield from _without(part, hidden)


def _links(path: Path) -> list[Path]:
    """Each place that a chain of symbolic links passes through."""
    if not path.is_symlink():
        return []
    target = path.parent / path.readlink()
    return [target, *_links(target)]
