"""A task's image, unpacked from a saved Docker or OCI archive into the cache. No container engine is needed."""

import hashlib
import json
import os
import posixpath
import shutil
import stat
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any, cast

from filelock import FileLock

from replay.errors import TaskFault
from replay.files import cache_folder, digest
from replay.worlds.swe.instances import Instance

_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"
_MOST_LINKS = 40
_DAMAGE = (OSError, EOFError, ValueError, LookupError, TypeError, tarfile.TarError)
_Opener = Callable[[str], IO[bytes]]


@dataclass(frozen=True)
class Image:
    folder: Path
    environment: dict[str, str]

    def path(self, name: str) -> Path:
        return _within(self.folder, name)


def image_name(instance: Instance, registry: str = "") -> str:
    """What a container runtime calls the task's image. `registry` goes before a name that has no host."""
    published = f"swebench/sweb.eval.x86_64.{instance.instance_id.replace('__', '_1776_').lower()}:latest"
    name = instance.image or instance.image_name or published
    first, slash, _ = name.partition("/")
    has_host = slash and (first == "localhost" or "." in first or ":" in first)
    return f"{registry.rstrip('/')}/{name}" if registry and not has_host else name


def find_archive(instance: Instance, folder: Path | None) -> Path | None:
    """The task's own `image` if that is a path, else the archive in `folder` that is named after it."""
    if Path(instance.image).is_absolute():
        return Path(instance.image)
    name = instance.instance_id
    # Image names cannot hold two underscores in a row, so SWE-bench writes them as _1776_.
    own = (name, name.replace("__", "_1776_").lower())
    short_name = image_name(instance).rpartition("/")[2].partition(":")[0]
    stems = [*own, *(f"sweb.eval.x86_64.{spelling}" for spelling in own), short_name]
    for stem in filter(None, stems) if folder else ():
        for suffix in (".tar", ".tar.gz", ".tgz", ""):
            if folder and (folder / f"{stem}{suffix}").exists():
                return folder / f"{stem}{suffix}"
    return None


def image_id(archive: Path) -> str:
    """The same for each copy of an image, however it was saved."""
    try:
        with _opened(archive) as read:
            return _name_of(read, *_contents(read))
    except _DAMAGE:
        return "damaged"  # Unpacking it reports how.


def _name_of(read: _Opener, config: Any, layers: list[str]) -> str:
    """A config lists the digests of its layers, unless it was written by hand."""
    if isinstance(config, dict) and "rootfs" in config:
        return digest(config)[:16]
    return digest([config, [hashlib.file_digest(cast(Any, read(layer)), "sha256").hexdigest() for layer in layers]])[
        :16
    ]


def unpack(archive: Path) -> Image:
    # The well-kept unpackers (umoci, Podman) are programs to install, and this path is for machines that have none.
    try:
        with _opened(archive) as read:
            config, layers = _contents(read)
            folder = cache_folder() / "images" / _name_of(read, config, layers)
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                if not folder.exists():
                    shutil.rmtree(draft := folder.with_suffix(".draft"), ignore_errors=True)
                    draft.mkdir()
                    for layer in layers:
                        with tarfile.open(fileobj=read(layer), mode="r|*") as changes:
                            _apply(changes, draft)
                    # A container engine supplies this file, so an image has none.
                    (hosts := _within(draft, "/etc/hosts")).parent.mkdir(parents=True, exist_ok=True)
                    hosts.write_text("127.0.0.1 localhost\n::1 localhost\n")
                    draft.rename(folder)
    except _DAMAGE as error:
        raise TaskFault(
            f"{archive} cannot be unpacked as a Docker or OCI image with plain or gzip layers: {error}"
        ) from error
    pairs = (entry.partition("=") for entry in config.get("config", {}).get("Env") or ())
    return Image(folder, {name: value for name, _, value in pairs})


@contextmanager
def _opened(archive: Path) -> Iterator[_Opener]:
    if archive.is_dir():
        yield lambda name: _within(archive, name).open("rb")
        return
    with tarfile.open(archive) as outer:
        members = {posixpath.normpath(member.name): member for member in outer}

        def read(name: str) -> IO[bytes]:
            if name not in members or (file := outer.extractfile(members[name])) is None:
                raise FileNotFoundError(f"it has no {name}")
            return file

        yield read


def _contents(read: _Opener) -> tuple[Any, list[str]]:
    """The image's config, and its layers from the bottom up."""

    def blob(entry: Any) -> str:
        return "blobs/" + str(entry["digest"]).replace(":", "/")

    try:
        saved = json.load(read("manifest.json"))
    except FileNotFoundError:
        manifest = json.load(read("index.json"))
        while "manifests" in manifest:
            # An index may also list attestations, whose platform is unknown.
            entries = [entry for entry in manifest["manifests"] if entry.get("platform", {}).get("os") != "unknown"]
            manifest = json.load(read(blob(entries[0])))
        return json.load(read(blob(manifest["config"]))), [blob(layer) for layer in manifest["layers"]]
    if len(saved) != 1:
        raise ValueError(f"it holds {len(saved)} images, and not one")
    return json.load(read(saved[0]["Config"])), saved[0]["Layers"]


def _apply(layer: tarfile.TarFile, root: Path) -> None:
    """Tar's own extraction knows no whiteouts, and would follow the image's absolute links out of `root`."""
    written: set[Path] = set()
    for member in layer:
        name = PurePosixPath("/", member.name)
        if name.name in ("", ".."):
            continue
        parent = _within(root, str(name.parent))
        parent.mkdir(parents=True, exist_ok=True)
        path = parent / name.name
        if name.name == _OPAQUE:
            for lower in set(parent.iterdir()) - written:
                _remove(lower)
        elif name.name.startswith(_WHITEOUT):
            if (gone := name.name.removeprefix(_WHITEOUT)) not in ("", ".", ".."):
                _remove(parent / gone)
        else:
            _write(layer, member, path, root)
            written.add(path)


def _write(layer: tarfile.TarFile, member: tarfile.TarInfo, path: Path, root: Path) -> None:
    if not member.isdir() or path.is_symlink() or not path.is_dir():
        _remove(path)
    if member.isdir():
        path.mkdir(exist_ok=True)
    elif member.issym():
        path.symlink_to(member.linkname)
    elif member.islnk():
        path.hardlink_to(_within(root, member.linkname))
    elif member.isfile() and (content := layer.extractfile(member)):
        with path.open("wb") as file:
            shutil.copyfileobj(content, file)
        path.chmod(member.mode & 0o755 | stat.S_IRUSR | stat.S_IWUSR)
        os.utime(path, (member.mtime, member.mtime))


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _within(root: Path, name: str) -> Path:
    """Where `name` leads if `root` is /."""
    place, waiting, links = root, list(PurePosixPath("/", name).parts), 0
    while waiting:
        part = waiting.pop(0)
        if part.startswith("/"):
            place = root
        elif part == "..":
            place = root if place == root else place.parent
        elif (place / part).is_symlink():
            if (links := links + 1) > _MOST_LINKS:
                raise ValueError(f"{name} is a loop of links")
            waiting[:0] = (place / part).readlink().parts
        else:
            place /= part
    return place
