"""The tasks that a user means by `--tasks`."""

import difflib
import logging
import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from replay.errors import BadInput
from replay.files import expand, read_text
from replay.store.run import read_run

log = logging.getLogger(__name__)

_FAILED = "failed:"


def select_tasks(
    selection: str, known: Collection[str], splits: Mapping[str, Sequence[str] | Path], where: str
) -> list[str]:
    """The ids in a comma-separated list of splits, task ids, files that list ids and `failed:RUN`, each once."""
    ids: list[str] = []
    parts = [selection] if _is_place(selection) else [part.strip() for part in selection.split(",")]
    for name in (word for part in parts for word in ([part] if part in known or _is_place(part) else part.split())):
        if name in splits or (name not in known and _is_file(name)):
            members = splits.get(name, expand(name))
            ids += _known_in(members, known, where) if isinstance(members, Path) else members
        elif name in known:
            ids.append(name)
        elif folder := _run_in(name):
            ids += _failed_in(expand(folder), known, where)
        else:
            close = difflib.get_close_matches(name, [*splits, *sorted(known)], n=1)
            raise BadInput(
                f"{name!r} is neither a split nor a task of {where}. "
                + (f"Did you mean {close[0]}? " if close else "")
                + f"The splits are: {', '.join(splits) or 'none'}"
            )
    if not ids:
        raise BadInput(f"{selection!r} names no task. Give a split, or task ids separated by commas.")
    return list(dict.fromkeys(ids))


def _run_in(name: str) -> str | None:
    return name[len(_FAILED) :].strip() if name.casefold().startswith(_FAILED) else None


def _failed_in(folder: Path, known: Collection[str], where: str) -> list[str]:
    """The tasks that failed in any episode. One that was only quarantined is not known to have failed."""
    with read_run(folder) as run:
        failed = sorted({trajectory.task_id for trajectory in run.trajectories if trajectory.failed})
    if not failed:
        raise BadInput(f"no task failed in {folder}. See its episodes with: curator show {folder}")
    gone = [task_id for task_id in failed if task_id not in known]
    if len(gone) == len(failed):
        raise BadInput(f"the tasks that failed in {folder}, such as {gone[0]}, are not tasks of {where}")
    if gone:
        log.warning("Left out: %d failed task(s) that are no longer in %s, such as %s.", len(gone), where, gone[0])
    return [task_id for task_id in failed if task_id in known]


def _is_place(name: str) -> bool:
    """Its name may hold spaces and commas."""
    folder = _run_in(name)
    return os.path.isdir(expand(folder)) if folder else _is_file(name)  # noqa: PTH112


def _known_in(file: Path, known: Collection[str], where: str) -> list[str]:
    listed = listed_ids(file)
    for number, task_id in listed:
        if task_id not in known:
            raise BadInput(f"{file}, line {number} lists {task_id[:80]!r}, which is not in {where}")
    return [task_id for _, task_id in listed]


def _is_file(name: str) -> bool:
    """`Path.is_file` raises on a name that is too long, as a list of ids is."""
    return os.path.isfile(expand(name))  # noqa: PTH113


def listed_ids(file: Path) -> list[tuple[int, str]]:
    """The ids in a task list, with their lines. An id may have a `:tag`, and stand in quotes or a JSON array."""
    lines = enumerate(read_text(file).splitlines(), start=1)
    words = (
        (number, word) for number, line in lines for word in re.findall(r"""[^\s,;"'\[\]]+""", line.partition("#")[0])
    )
    return [(number, word.partition(":")[0]) for number, word in words]
