"""The tasks that a user means by `--tasks`."""

import difflib
import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from replay.errors import BadInput
from replay.files import expand, read_text


def select_tasks(
    selection: str, known: Collection[str], splits: Mapping[str, Sequence[str] | Path], where: str
) -> list[str]:
    """The ids in a comma-separated list of splits, task ids and files that list ids, in order and each once."""
    ids: list[str] = []
    parts = [selection] if _is_file(selection) else [part.strip() for part in selection.split(",")]
    for name in (word for part in parts for word in ([part] if part in known or _is_file(part) else part.split())):
        if name in splits or (name not in known and _is_file(name)):
            members = splits.get(name, expand(name))
            ids += _known_in(members, known, where) if isinstance(members, Path) else members
        elif name in known:
            ids.append(name)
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
