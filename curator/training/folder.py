"""The output folder of a training command."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from replay.folder import claim, require_same
from replay.jsonl import read_record, write_record
from replay.protocols import Facts
from replay.records import Record

FILE = "training.json"


class Training(Record):
    arguments: Facts


@contextmanager
def training_folder(out: Path, arguments: Facts) -> Iterator[None]:
    """Checkpoints in `out` are resumed, so it is refused if it was started with other arguments."""
    with claim(out, FILE):
        if (out / FILE).exists():
            require_same(out, "other settings", read_record(out / FILE, Training).arguments, arguments)
        else:
            write_record(out / FILE, Training(arguments=arguments))
        yield
