"""What decides a verdict besides the columns that every task has: images, commands, and files that the tests read."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from replay.errors import TaskFault
from replay.files import cache_folder, digest, expand, file_digest, tree_digest, write_atomically
from replay.settings.engines import SweSettings
from replay.worlds.swe.containers import rebuilt_images
from replay.worlds.swe.harnesses import needs_harness
from replay.worlds.swe.images import find_archive, image_id, image_name
from replay.worlds.swe.instances import Instance
from replay.worlds.swe.systems import OWN_ENVIRONMENTS
from replay.worlds.swe.trees import git

# Stored identities hash exactly these columns, so none may be added.
_COMMON = {"instance_id", "base_commit", "problem_statement", "patch", "test_patch", "FAIL_TO_PASS", "PASS_TO_PASS"}
_COMMON |= {"test_cmd", "eval_script", "log_parser", "eval_type", "version"}
_PLACES = {"repo", "checkout", "harness", "image", "image_name"}
_LABELS = {"difficulty", "split"}
_COMMIT = re.compile("[0-9a-f]{7,64}")


def data_digest(instances: Collection[Instance]) -> str:
    return digest({task.instance_id: [task.scenario, task.model_dump(include=_COMMON)] for task in instances})


def testbed_digest(instances: Collection[Instance], settings: SweSettings) -> str | None:
    """None for plain checkouts at fixed commits, where there is nothing to add. Files count by their content."""
    columns = _COMMON | _PLACES | _LABELS
    checkouts = {task.checkout for task in instances if task.checkout}
    parts: dict[str, Mapping[str, object]] = {
        "columns": {task.instance_id: task.model_dump(exclude=columns, exclude_defaults=True) for task in instances},
        "commits": {task.instance_id: _moving_commit(task) for task in instances},
        "images": _images([task for task in instances if not task.checkout], settings),
        "packages": {checkout.name: _packages(checkout) for checkout in checkouts},
        "visible": {
            str(n): _cached(_content, expand(path)) for n, path in enumerate(settings.visible if checkouts else ())
        },
        "parsers": _parsers(instances, settings),
    }
    found = {f"{part} {name}": value for part, values in parts.items() for name, value in values.items() if value}
    return digest(found) if found else None


def changed_since(moment: float, instances: Collection[Instance], settings: SweSettings) -> Iterator[str]:
    """For a run that has no digest: the files that were written after `moment`, and the images that were rebuilt."""
    archives = {task.instance_id: _archive(task, settings) for task in instances if not task.checkout}
    places = [Path(settings.root), *filter(None, archives.values()), *map(expand, settings.visible)]
    for checkout in {task.checkout for task in instances if task.checkout and _moving_commit(task)}:
        places += [checkout / ".git/refs/heads", checkout / ".git/refs/tags", checkout / ".git/packed-refs"]
    for checkout in {task.checkout for task in instances if task.checkout}:
        places += _installed(checkout)
    yield from (str(file) for place in places for file in _files(place) if file.stat().st_mtime > moment)
    pulled = [task for task in instances if not task.checkout and not archives[task.instance_id]]
    yield from rebuilt_images(settings.runtime, [image_name(task, settings.registry) for task in pulled])


def _archive(task: Instance, settings: SweSettings) -> Path | None:
    return find_archive(task, expand(settings.images) if settings.images else None)


def _images(instances: Collection[Instance], settings: SweSettings) -> dict[str, str]:
    saved, names = {}, {}
    for task in instances:
        if archive := _archive(task, settings):
            saved[task.instance_id] = _cached(image_id, archive)
        else:
            names[task.instance_id] = image_name(task, settings.registry)
    rebuilt = rebuilt_images(settings.runtime, names.values())
    return saved | {task_id: name + rebuilt.get(name, "") for task_id, name in names.items()}


def _moving_commit(task: Instance) -> str:
    """Where a branch or a tag leads now."""
    if task.checkout and not _COMMIT.fullmatch(task.base_commit):
        with suppress(TaskFault):  # The task is broken, which opening it reports.
            wanted = f"{task.base_commit}^{{tree}}"
            return git(task.checkout, "rev-parse", "--verify", wanted, GIT_DIR=".git").decode().strip()
    return ""


def _installed(checkout: Path) -> Iterator[Path]:
    """What tells the names and versions of the packages that are installed in the checkout."""
    for folder in (checkout / name for name in OWN_ENVIRONMENTS):
        yield from folder.glob("lib/*/site-packages/*.dist-info")
        yield from folder.glob(".package-lock.json")


def _packages(checkout: Path) -> list[str]:
    return sorted(file_digest(path) if path.is_file() else path.name for path in _installed(checkout))


def _parsers(instances: Collection[Instance], settings: SweSettings) -> dict[str, str]:
    found = {}
    if any((task.parser or not task.checkout) and not needs_harness(task) for task in instances):
        with suppress(metadata.PackageNotFoundError):
            found["swebench"] = metadata.version("swebench")
    if settings.harness and any(needs_harness(task) and not task.pro for task in instances):
        found["harness"] = _cached(_content, Path(settings.harness, "lib"))
    return found


def _files(path: Path) -> list[Path]:
    paths = path.rglob("*") if path.is_dir() else [path]
    return sorted(file for file in paths if file.is_file() and file.suffix != ".pyc" and os.access(file, os.R_OK))


def _content(path: Path) -> str:
    return tree_digest(path, _files(path))


def _cached(read: Callable[[Path], str], path: Path) -> str:
    """An image or a toolchain takes long to read, so it is read again only after one of its files was touched."""
    stamps = [(ascii(file), file.stat().st_size, file.stat().st_ctime_ns) for file in _files(path)]
    entry = cache_folder() / "digests" / digest([read.__name__, ascii(path), stamps])
    if entry.is_file():
        return entry.read_text()
    found = read(path)
    with suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(entry, [found.encode()])
    return found
