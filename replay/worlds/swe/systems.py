"""Where a sandbox's programs come from: this machine, or a task's image."""

import logging
import os
import sys
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from replay.worlds.swe.images import Image
from replay.worlds.swe.instances import TREE, Instance
from replay.worlds.swe.sandbox import System, try_bubblewrap

log = logging.getLogger(__name__)

_SYSTEM = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store"),
    *("/etc/ld.so.cache", "/etc/alternatives", "/etc/passwd", "/etc/group", "/etc/hosts", "/etc/mime.types"),
)
_OWN_PLACES = {"proc", "dev", "sys", "tmp", TREE[1:], ".command"}
OWN_ENVIRONMENTS = (".venv", "venv", "node_modules")
_PATH = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
AS_ROOT = {"HOME": "/root", "USER": "root"}
_IF_MINICONDA = "if [ -d /opt/miniconda3/envs/testbed ]; then . /opt/miniconda3/bin/activate testbed"
ACTIVATE_CONDA = f"{_IF_MINICONDA}\nelif [ -d /opt/conda/envs/testbed ]; then . /opt/conda/bin/activate testbed; fi"


def plain_system(image: Image) -> System:
    """Read-only, with a home in /tmp. Stored runs recorded their steps in this system."""
    return System([], _PATH | image.environment, f"{_IF_MINICONDA}; fi", _read_only_root(image))


def is_plain(image: Image, instance: Instance) -> bool:
    """Whether it is one of SWE-bench's Python images, which never need more than `plain_system`."""
    return image.path("/opt/miniconda3/envs/testbed").is_dir() and not instance.install_config


def image_system(image: Image, instance: Instance) -> System:
    """Toolchains keep their downloads under /root and write there, so a script is root in a copy of the image."""
    workdir = instance.workdir
    if not is_plain(image, instance) and _has_overlays():
        root = ["--uid", "0", "--gid", "0", "--overlay-src", str(image.folder), "--tmp-overlay", "/"]
        return System([], _PATH | AS_ROOT | image.environment, ACTIVATE_CONDA, root, writable=True, workdir=workdir)
    link = [] if workdir == TREE else ["--symlink", workdir, TREE]
    return System([], _PATH | image.environment, ACTIVATE_CONDA, [*link, *_read_only_root(image)], workdir=workdir)


def _read_only_root(image: Image) -> list[str]:
    root = []
    for entry in sorted(entry for entry in image.folder.iterdir() if entry.name not in _OWN_PLACES):
        how = ["--symlink", str(entry.readlink())] if entry.is_symlink() else ["--ro-bind", str(entry)]
        root += [*how, f"/{entry.name}"]
    return root


@cache
def _has_overlays() -> bool:
    overlay = ["--overlay-src", str(Path(__file__).parent), "--tmp-overlay", "/tmp"]
    if refusal := try_bubblewrap("--ro-bind", "/", "/", *overlay, "true"):
        log.warning(
            "Images stay read-only, so tasks that build with Maven, Go or Cargo will be quarantined (%s). "
            'Install bubblewrap 0.11 or later, or set engine.runtime to "podman" or "docker".',
            refusal,
        )
    return not refusal


def _programs(checkout: Path | None) -> list[Path]:
    """The sandbox's PATH. Our own environment comes last, for its pytest."""
    own = [checkout / name for name in OWN_ENVIRONMENTS] if checkout else []
    folders = [*(prefix / "bin" for prefix in own), *map(Path, os.environ.get("PATH", os.defpath).split(os.pathsep))]
    return [f for f in dict.fromkeys([*folders, Path(sys.prefix, "bin")]) if f.is_absolute() and f.is_dir()]


def lent_by(checkout: Path, visible: Sequence[Path]) -> list[Path]:
    """What git does not track in a checkout but its tests need, as paths from its top."""
    environments = [f.parent for f in _programs(checkout) if _is_environment(f.parent)]
    wanted = [*(checkout / name for name in OWN_ENVIRONMENTS), *environments, *visible]
    inside = (path for path in dict.fromkeys(wanted) if path.exists() and checkout in path.parents)
    return [path.relative_to(checkout) for path in inside]


def host_system(checkout: Path | None, tree: Path, visible: Sequence[Path] = (), hidden: Sequence[Path] = ()) -> System:
    """This machine's programs. Of `checkout` only what it lends shows, and its path leads to the working `tree`.

    So an editable install finds the actor's code, and the checkout's later commits are not there to be read.
    """
    programs = _programs(checkout)
    shown = [*map(Path, _SYSTEM), *(folder for own in programs for folder in _needed_by(own)), *visible]
    shown = [folder for folder in dict.fromkeys(shown) if not (checkout and folder.is_relative_to(checkout))]

    # /tmp is the actor's to rearrange. It cannot move a mount point, so these shield the paths that lead through it.
    through_tmp = [folder for folder in (*shown, *filter(None, [checkout])) if folder.parts[1:2] == ("tmp",)]
    shields = [str(Path(*folder.parts[:3])) for folder in through_tmp if folder.is_dir() and len(folder.parts) > 2]
    mounts = [part for shield in dict.fromkeys(shields) for part in ("--size", "4096", "--tmpfs", shield)]
    mounts += _read_only((folder, folder) for folder in shown if len(folder.parts) > 1 and folder != Path("/tmp"))
    key_files = (file for folder in shown if os.path.isfile(file := folder / ".env") and not file.is_symlink())  # noqa: PTH113
    for secret in (path for path in (*hidden, *key_files) if path.exists() and any(map(path.is_relative_to, shown))):
        mounts += (
            ["--size", "4096", "--tmpfs", str(secret)] if secret.is_dir() else ["--ro-bind", os.devnull, str(secret)]
        )
    if checkout:
        mounts += ["--bind", str(tree), str(checkout)]
        # A link that the actor put in the way would lead the mount elsewhere.
        lent = [path for path in lent_by(checkout, visible) if os.path.realpath(tree / path) == str(tree / path)]
        mounts += _read_only((checkout / path, place / path) for path in lent for place in (checkout, Path(TREE)))
    libraries = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
    return System(mounts, {"PATH": os.pathsep.join(map(str, programs)), **libraries})


def _is_environment(prefix: Path) -> bool:
    return (prefix / "pyvenv.cfg").exists() or (prefix / "conda-meta").is_dir()


def _needed_by(programs: Path) -> list[Path]:
    """A folder of programs; or the whole Python or conda environment that it is part of, with its interpreter's."""
    prefix, python = programs.parent, programs / "python"
    if not _is_environment(prefix):
        return [prefix if programs.name == "shims" else programs]  # Those of pyenv and its like call their siblings.
    needed = [prefix]
    while python.is_symlink() and python.exists():
        python = python.parent / python.readlink()
        needed.append(python.parent)
    return [*needed, python.resolve().parents[1]]


def _read_only(pairs: Iterable[tuple[Path, Path]]) -> list[str]:
    return [part for source, place in pairs for part in ("--ro-bind-try", str(source), str(place))]
