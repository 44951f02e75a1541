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
def training_folder(out: Path, arguments: Facts, checkpoints: str) -> Iterator[None]:
    """Refuses other arguments than those of the work in `out`: its final/, or what matches `checkpoints`."""
    with claim(out, FILE):
        if (out / "final").exists() or any(out.glob(checkpoints)):
            require_same(out, "other settings", read_record(out / FILE, Training).arguments, arguments)
        else:
            write_record(out / FILE, Training(arguments=arguments))
        yield
