"""Podman or Docker in the place of bubblewrap. Each script runs in a new container, with no network."""

import json
import os
import re
import shutil
import subprocess
import uuid
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from replay.errors import BadInput, Fatal, Fault, TaskFault
from replay.files import cache_folder, digest, write_atomically
from replay.protocols import Killed
from replay.worlds.processes.process import last_line
from replay.worlds.swe.sandbox import (
    ENVIRONMENT,
    SCRIPT,
    Limits,
    Mount,
    Ran,
    Unstarted,
    launcher,
    script_file,
    supervise,
)
from replay.worlds.swe.systems import ACTIVATE_CONDA, AS_ROOT
from replay.worlds.swe.trees import settled

_LABEL = "canopy-curator"
_ISOLATION = (
    *("--rm", "--pull=never", "--network=none", "--hostname=localhost", "--user=0:0", f"--label={_LABEL}"),
    *("--cap-drop=ALL", "--cap-add=DAC_OVERRIDE", "--cap-add=FOWNER", "--security-opt=no-new-privileges"),
    *("--security-opt=label=disable", "--pids-limit=4096", "--log-driver=none", "--stop-timeout=0"),
)
# Both runtimes would pass on the user's proxies, passwords included.
_PROXIES = [spell(f"{kind}_proxy") for kind in ("http", "https", "ftp", "all") for spell in (str.lower, str.upper)]
_EXIT_CODE = re.compile(rb"^exit-code (\d{1,3})$", re.MULTILINE)
_RUNTIME_ERRORS = (1, 125, 126, 127)


def require_runtime(runtime: str, *, memory_limit: bool) -> None:
    """`memory_limit` says that the user has set one. Without a cgroup for it, both runtimes only warn."""
    if not shutil.which(runtime):
        raise BadInput(f'engine.runtime is "{runtime}", which is not installed')
    try:
        described = _ask(runtime, "info", "--format", "{{json .}}")
    except Fault as error:
        raise Fatal(f"{runtime} cannot run here: {error}") from error
    if memory_limit and not _limits_memory(described):
        raise BadInput(f"engine.memory_mb cannot be honoured: {runtime} has no cgroup for memory here. Use cgroups v2.")


def _limits_memory(described: str) -> bool:
    with suppress(ValueError, LookupError, TypeError):
        info = json.loads(described)
        return bool(
            info["MemoryLimit"] if "MemoryLimit" in info else "memory" in (info["host"]["cgroupControllers"] or ())
        )
    return True


def rebuilt_images(runtime: str, names: Collection[str]) -> dict[str, str]:
    """The id of each image that is no longer the first which this machine saw under its name.

    The ids themselves cannot be part of an identity, since an image is pulled only when its task is played.
    """
    if runtime == "bubblewrap" or not names:
        return {}
    listing = _ask(runtime, "images", "--no-trunc", "--format", "{{.Repository}}:{{.Tag}} {{.ID}}")
    present = {_short(name): found for name, _, found in (line.partition(" ") for line in listing.splitlines())}
    histories = {name: _history(runtime, name, present.get(_short(name))) for name in names}
    return {name: ids[-1] for name, ids in histories.items() if ids and ids[0] != ids[-1]}


def _short(name: str) -> str:
    """A name as the runtime lists it and as a task gives it."""
    name = re.sub(r"^(localhost/|docker\.io/(library/)?)", "", name)
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def _history(runtime: str, name: str, now: str | None = None) -> list[str]:
    """The ids that a name has had on this machine, oldest first. `now` is added if it is new."""
    file = cache_folder() / "image-ids" / digest([runtime, _short(name)])
    ids = file.read_text().split() if file.is_file() else []
    if now and (now := now.removeprefix("sha256:")) not in ids[-1:]:
        ids.append(now)
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, [" ".join(ids).encode()])
    return ids


def _ask(runtime: str, *arguments: str | Path) -> str:
    done = subprocess.run([runtime, *arguments], stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode:
        raise TaskFault(f"`{runtime} {arguments[0]}` fails: {last_line(done.stderr)}")
    return done.stdout.decode(errors="replace").strip()


class ContainerImage:
    """A task's image in the runtime's own store. Creating one blocks while the image is loaded or pulled."""

    def __init__(self, runtime: str, source: Path | str, workdir: str) -> None:
        self._runtime, self._workdir, self._foreign = runtime, workdir, False
        name = None if isinstance(source, Path) else source
        if isinstance(source, Path):
            source = _ask(runtime, "load", "--quiet", "--input", source).split()[-1]
        try:
            described = _ask(runtime, "image", "inspect", "--", source)
        except TaskFault:
            _ask(runtime, "pull", "--quiet", "--", source)
            described = _ask(runtime, "image", "inspect", "--", source)
        image = json.loads(described)[0]
        self._id: str = image["Id"]
        if name and _history(runtime, name) not in ([], _history(runtime, name, self._id)):
            raise TaskFault(f"its image {name} is not the one that this command began with")
        own = {entry.partition("=")[0] for entry in image["Config"].get("Env") or ()}
        self._environment = {name: value for name, value in (ENVIRONMENT | AS_ROOT).items() if name not in own}
        self._environment |= dict.fromkeys(_PROXIES, "")

        # Where the runtime runs as root and we do not, what a container writes is not ours to copy or remove.
        with TemporaryDirectory() as folder:
            self._run_briefly([f"--volume={folder}:/tmp"], ": > /tmp/probe")
            self._foreign = Path(folder, "probe").stat().st_uid != os.getuid()
        if self._foreign:
            self._environment["SUDO_UID"] = str(os.getuid())  # It makes git trust a repository of that user's.

    def copy_repository(self, tree: Path) -> None:
        """Through tar, since `docker cp` refuses to write a link that leads out of its folder."""
        tree.mkdir(parents=True)
        container = _ask(self._runtime, "create", f"--label={_LABEL}", "--entrypoint=bash", self._id).split()[-1]
        try:
            with TemporaryFile() as errors:
                command = [self._runtime, "cp", f"{container}:{self._workdir}", "-"]
                with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors) as packing:
                    command = ["tar", "-x", "--no-same-owner", "--strip-components=1", "-C", str(tree)]
                    unpacking = subprocess.run(command, stdin=packing.stdout, stderr=errors, check=False)
                if packing.returncode or unpacking.returncode:
                    said = " ".join(os.pread(errors.fileno(), 300, 0).decode(errors="replace").split())
                    raise TaskFault(f"its image does not give {self._workdir}: {said}")
        finally:
            self._remove(container)

    async def run(self, state: Path, script: str, limits: Limits, mounts: Sequence[Mount] = ()) -> Ran:
        """As `sandbox.run_script`. Changes outside the repository and /tmp end with the script."""
        name = f"{_LABEL}-{uuid.uuid4().hex}"
        volumes = [f"--volume={state / 'tree'}:{self._workdir}", f"--volume={state / 'tmp'}:/tmp"]
        # The status comes by standard error, since that of `run` may as well be the runtime's own.
        start = launcher(ACTIVATE_CONDA, self._workdir, limits)
        launch = f'trap : INT\n({start}) 2>&1\necho "\nexit-code $?" >&2'
        with script_file(state, script) as file, TemporaryFile() as report:
            options = [f"--name={name}", f"--memory={limits.memory_mb}m", f"--memory-swap={limits.memory_mb}m"]
            options += [f"--volume={source}:{place}:ro" for source, place in (*mounts, (file, SCRIPT))]
            options += [f"--env={key}={value}" for key, value in self._environment.items()]
            exit_codes: list[bytes] = []
            try:
                command = [self._runtime, *self._arguments([*volumes, *options], launch)]
                ran = await supervise(command, limits, stderr=report)
                report.seek(max(0, report.seek(0, os.SEEK_END) - 4096))
                exit_codes = _EXIT_CODE.findall(said := report.read())
            finally:
                await settled(self._tidy, None if exit_codes else name, volumes)
        if ran.stopped:
            return ran
        if exit_codes or ran.status == 0:  # The script can bury the status, and that must not earn it a quarantine.
            return replace(ran, status=int(exit_codes[-1]) if exit_codes else 1)
        if ran.status in _RUNTIME_ERRORS and not ran.output:
            raise Unstarted(f"its container does not start: {' '.join(said.decode(errors='replace').split())[-300:]}")
        raise Killed("its container was killed from outside")

    def _tidy(self, unfinished: str | None, volumes: Sequence[str]) -> None:
        if unfinished:
            self._remove(unfinished)
        if self._foreign:
            # In a new container, whose chown the script cannot have replaced.
            owner = f"{os.getuid()}:{os.getgid()}"
            with suppress(TaskFault):  # It fails on a tree that is too deep, which ends the episode anyway.
                self._run_briefly([*volumes, "--cap-add=CHOWN"], f'chown -hR {owner} /tmp "$0"', self._workdir)

    def _run_briefly(self, options: Sequence[str], script: str, *arguments: str) -> None:
        _ask(self._runtime, *self._arguments(options, script), *arguments)

    def _arguments(self, options: Sequence[str], script: str) -> list[str]:
        return ["run", *_ISOLATION, *options, "--workdir=/", "--entrypoint=bash", self._id, "-c", script]

    def _remove(self, container: str) -> None:
        with suppress(TaskFault):  # It may never have been created.
            _ask(self._runtime, "rm", "--force", "--volumes", container)
