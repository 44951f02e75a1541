"""One shell script in bubblewrap: no network, no lasting change to the system, and limits on what it uses."""

import asyncio
import os
import shlex
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryFile
from typing import Any, Literal

import psutil

from replay.errors import BadInput, Fault
from replay.protocols import Killed
from replay.worlds.swe.instances import TREE

Mount = tuple[Path, str]
"""A path of this machine, and where a sandbox may read it."""

SCRIPT = "/.command"
_ISOLATION = ("--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL", "--hostname", "localhost")
ENVIRONMENT = {
    **{"HOME": "/tmp", "USER": "testbed", "LANG": "C.UTF-8", "TZ": "UTC", "TERM": "dumb"},
    **{"PAGER": "cat", "GIT_PAGER": "cat", "GIT_CONFIG_NOSYSTEM": "1"},
    **{"PYTHONDONTWRITEBYTECODE": "1", "PYTHONHASHSEED": "0", "PYTHONUNBUFFERED": "1"},
}
_MOST_PROCESSES = 512
_WATCH_SECONDS, _DYING_SECONDS = 0.1, 30


class Unstarted(Fault):
    """The sandbox could not be set up."""


@dataclass(frozen=True)
class System:
    """The programs that a sandbox has: bubblewrap's arguments for them, and what makes them usable."""

    mounts: Sequence[str]
    environment: Mapping[str, str]
    prelude: str = ""
    root: Sequence[str] = ()
    """Arguments that come before all others, and lay out an image."""
    writable: bool = False
    """Whether `root` is under a layer in memory, which ends with the script."""
    workdir: str = TREE


@dataclass(frozen=True)
class Limits:
    seconds: float
    memory_mb: int
    file_mb: int
    output_bytes: int


@dataclass(frozen=True)
class Ran:
    output: bytes
    cut: int
    """How many bytes were left out of the output's middle."""
    status: int
    stopped: Literal["time", "memory"] | None

    @property
    def text(self) -> str:
        return self.output.decode(errors="backslashreplace")


def require_sandbox() -> None:
    """Shell commands are never run without one."""
    if not shutil.which("bwrap"):
        raise BadInput("software-engineering tasks need bubblewrap, which is not installed. They never run without it.")
    if refusal := try_bubblewrap("--ro-bind", "/", "/", "--proc", "/proc", "true"):
        raise BadInput(
            f"bubblewrap cannot run here ({refusal}), and shell commands are never run without it. "
            'Tasks that have an image can also run with engine.runtime set to "podman" or "docker".'
        )


def try_bubblewrap(*arguments: str) -> str:
    """Why it fails, or nothing if it does not."""
    trial = subprocess.run(["bwrap", *_ISOLATION, *arguments], capture_output=True, text=True, check=False)
    return (trial.stderr.strip() or f"status {trial.returncode}") if trial.returncode else ""


def launcher(prelude: str, workdir: str, limits: Limits) -> str:
    """Shell commands that start `SCRIPT` in the repository. Prompts call that /testbed, so that path leads there."""
    # The kernel's limit is for a process that grows faster than it is watched.
    bounds = f"ulimit -c 0 -d {2 * limits.memory_mb << 10} -f {limits.file_mb << 10} 2>/dev/null"
    folder = shlex.quote(workdir)
    return f"{bounds}\n{prelude}\n[ -e {TREE} ] || ln -s {folder} {TREE}\ncd {folder} && exec bash {SCRIPT}"


@contextmanager
def script_file(state: Path, script: str) -> Iterator[Path]:
    with NamedTemporaryFile(dir=state.parent) as file:
        file.write(script.encode(errors="backslashreplace"))
        file.flush()
        yield Path(file.name)


async def run_script(system: System, state: Path, script: str, limits: Limits, mounts: Sequence[Mount] = ()) -> Ran:
    """With `state`/tree as the repository and `state`/tmp as /tmp. Whatever the script leaves running ends with it."""
    with script_file(state, script) as file, TemporaryFile() as report:
        arguments = [*_ISOLATION, *system.root, "--json-status-fd", str(report.fileno())]
        arguments += ["--proc", "/proc", "--dev", "/dev", "--size", str(2**26), "--tmpfs", "/dev/shm"]
        arguments += ["--remount-ro", "/dev", "--clearenv", "--bind", str(state / "tmp"), "/tmp"]
        arguments += ["--bind", str(state / "tree"), system.workdir, *system.mounts]
        arguments += [part for source, place in (*mounts, (file, SCRIPT)) for part in ("--ro-bind", str(source), place)]
        arguments += ["--chdir", "/"] if system.writable else ["--remount-ro", "/", "--chdir", "/"]
        arguments += [part for pair in {**ENVIRONMENT, **system.environment}.items() for part in ("--setenv", *pair)]
        launch = launcher(system.prelude, system.workdir, limits)
        command = [str(shutil.which("bwrap")), *arguments, "bash", "-c", launch]
        ran = await supervise(command, limits, _too_large, stderr=subprocess.STDOUT, pass_fds=[report.fileno()], env={})
        if not ran.stopped and ran.status < 0:  # Nothing inside can have done that: it does not see this process.
            raise Killed("its sandbox was killed from outside")
        if not ran.stopped and b"exit-code" not in os.pread(report.fileno(), 4096, 0):
            raise Unstarted(f"its sandbox does not start: {ran.text.strip()[-300:]}")
        return ran


async def supervise(
    command: Sequence[str], limits: Limits, too_large: Callable[[int, int], bool] | None = None, **options: Any
) -> Ran:
    """Run `command` until it ends or goes past a limit. `too_large` gets its process id and the cap in megabytes."""
    options |= {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "process_group": 0}
    starting = asyncio.ensure_future(asyncio.create_subprocess_exec(*command, **options))
    try:
        process = await asyncio.shield(starting)
    except asyncio.CancelledError:
        _kill(process := await starting)
        await process.communicate()
        raise
    assert process.stdout
    reading, began = asyncio.ensure_future(_read(process.stdout, limits.output_bytes)), time.monotonic()
    ending = asyncio.ensure_future(process.wait())
    stopped: Literal["time", "memory"] | None = None
    try:
        while not stopped and not (await asyncio.wait([ending], timeout=_WATCH_SECONDS))[0]:
            if too_large and too_large(process.pid, limits.memory_mb):
                stopped = "memory"
            elif time.monotonic() - began > limits.seconds:
                stopped = "time"
            elif process.returncode is not None and process.returncode < 0:
                break
    finally:
        _kill(process)
        await asyncio.wait([ending, reading], timeout=_DYING_SECONDS)
    if not ending.done() or not reading.done():
        raise Killed("its sandbox does not end")
    return Ran(*reading.result(), ending.result(), stopped)


def _kill(process: asyncio.subprocess.Process) -> None:
    """For a moment after it starts, bubblewrap's child would outlive it. So that is found, and killed first."""
    if process.returncode is None:
        with suppress(psutil.Error):
            (outer := psutil.Process(process.pid)).suspend()
            for child in outer.children():
                child.kill()
    if process.returncode is None or process.returncode < 0:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)


async def _read(stream: asyncio.StreamReader, most: int) -> tuple[bytes, int]:
    """The start and the end, where a test runner has its summary."""
    kept, cut = bytearray(), 0
    while part := await stream.read(2**16):
        kept += part
        if (excess := len(kept) - most) > 0:
            del kept[most // 2 : most // 2 + excess]
            cut += excess
    if cut:
        kept[most // 2 : most // 2] = f"\n[cut: {cut} bytes]\n".encode()
    return bytes(kept), cut


def _too_large(pid: int, megabytes: int) -> bool:
    family, resident = [], 0
    with suppress(psutil.Error):
        family = psutil.Process(pid).children(recursive=True)
    for process in family:
        with suppress(psutil.Error):
            memory = process.memory_info()
            resident += memory.rss - memory.shared
    for root in (Path(f"/proc/{process.pid}/root") for process in family[:1]):
        # What is written over an image lies in memory. Until the script is there, this root is still the machine's.
        with suppress(OSError):
            resident += shutil.disk_usage(root).used if (root / SCRIPT[1:]).exists() else 0
    return len(family) > _MOST_PROCESSES or resident > megabytes << 20
