"""The output folder of a training command."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from replay.errors import BadInput
from replay.protocols import Facts
from replay.records import Record
from replay.store.jsonl import read_record, write_record
from replay.store.output_folder import check_folder, claim, require_same

FILE = "training.json"


class Training(Record):
    arguments: Facts


@contextmanager
def training_folder(out: Path, arguments: Facts, checkpoints: str) -> Iterator[None]:
    """Refuses other arguments than those of the work in `out`, whose checkpoints match `checkpoints`."""
    with claim(out, FILE):
        if any(out.glob(checkpoints)):
            require_same(out, "other settings", read_record(out / FILE, Training).arguments, arguments)
        elif (out / "final").exists():
            raise BadInput(f"{out} is finished, and has no checkpoint to continue from. Choose a new folder.")
        else:
            write_record(out / FILE, Training(arguments=arguments))
        check_folder(out / "final")
        yield


def reserve(out: Path) -> None:
    """For what is kept in a training folder, perhaps before any training."""
    if not (out / FILE).exists():
        with claim(out, FILE):
            write_record(out / FILE, Training(arguments={}))
