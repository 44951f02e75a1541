"""A trainer's metrics: metrics.jsonl, curves.png, and any of accelerate's trackers."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import orjson

from replay.errors import BadInput
from replay.files import write_atomically
from replay.store.output_folder import write_view

log = logging.getLogger(__name__)

METRICS, CURVES = "metrics.jsonl", "curves.png"
Metrics = dict[str, Any]


class MetricsLog:
    """Use `open_journal` to get one."""

    def __init__(self, folder: Path, tracker: Any) -> None:
        self._folder, self._tracker = folder, tracker
        self.lines: list[Metrics] = []

    def rewind(self, lines: Sequence[Metrics]) -> None:
        """Go back to the lines that a checkpoint holds. A file that the user has changed is kept beside the new one."""
        self.lines = list(lines)
        path, encoded = self._folder / METRICS, [*map(_encode, lines)]
        if path.is_file() and _was_changed(path.read_bytes().splitlines(keepends=True), encoded):
            names = (path.with_stem(f"{path.stem}-old-{number}") for number in itertools.count(1))
            kept = path.rename(next(name for name in names if not name.exists()))
            log.info("%s has been changed, and is kept as %s", METRICS, kept)
        write_atomically(path, encoded)

    def add(self, line: Metrics) -> None:
        self.lines.append(line)
        with (self._folder / METRICS).open("ab") as file:
            file.write(_encode(line))
        if self._tracker:
            values = {key: value for key, value in line.items() if key != "step" and isinstance(value, int | float)}
            self._tracker.log(values, step=line["step"])

    def draw(self) -> None:
        from actor_rl.trainer.curves import draw_curves

        write_view(self._folder / CURVES, [draw_curves({"": self.lines})], keep_older=True)


def check_trackers(names: Sequence[str]) -> None:
    """Accelerate would silently leave out a tracker that is not installed."""
    if not names:
        return
    from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

    for name in names:
        if name not in LOGGER_TYPE_TO_CLASS:
            raise BadInput(f"trackers: accelerate has no {name!r}, only {', '.join(LOGGER_TYPE_TO_CLASS)}")
        if name not in map(str, get_available_trackers()):
            raise BadInput(f"trackers: {name} is not installed. Install it with: pip install {name}")


@contextmanager
def open_journal(folder: Path, trackers: Sequence[str]) -> Iterator[MetricsLog]:
    if not trackers:
        yield MetricsLog(folder, None)
        return
    from accelerate import Accelerator

    accelerator = Accelerator(log_with=list(trackers), project_dir=folder / "trackers")
    accelerator.init_trackers("canopy-curator")
    try:
        yield MetricsLog(folder, accelerator)
    finally:
        for tracker in accelerator.trackers:
            tracker.finish()


def _was_changed(found: Sequence[bytes], known: Sequence[bytes]) -> bool:
    """After the lines that are `known` come those of steps that no checkpoint holds. The last may be cut short."""
    start = _encode({}).removesuffix(b"}\n")
    try:  # TRL's checkpoints sort the keys, so values are compared.
        same = [*map(orjson.loads, found[: len(known)])] == [*map(orjson.loads, known)]
    except orjson.JSONDecodeError:
        same = False
    return not same or not all(start.startswith(line[: len(start)]) for line in found)


def _encode(line: Metrics) -> bytes:
    return orjson.dumps({"format": 1, **line}, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE)
