"""The output folder of a training command."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from replay.errors import BadInput
from replay.protocols import Facts
from replay.records import Record
from replay.store.jsonl import read_record, write_record
from replay.store.output_folder import check_folder, claim, require_same
from replay.store.storable import storable

FILE = "training.json"
_DATA = ("the list of tasks", "the conversations", "labels")


class Training(Record):
    arguments: Facts


@contextmanager
def training_folder(out: Path, arguments: Facts, checkpoints: str) -> Iterator[None]:
    """Refuses other arguments than those of the work in `out`, whose checkpoints match `checkpoints`."""
    with claim(out, FILE):
        before = read_record(out / FILE, Training).arguments if (out / FILE).exists() else {}
        if any(out.glob(checkpoints)):
            advice = "Restore the setting, or choose a new folder."
            if any(before.get(key) != arguments.get(key) for key in _DATA):
                advice += " If it began on held-out or validation tasks, include_held_out=true continues it."
            require_same(out, "other settings", before, arguments, advice)
        elif (out / "final").exists():
            raise BadInput(f"{out} is finished, and has no checkpoint to continue from. Choose a new folder.")
        else:
            write_record(out / FILE, Training(arguments=storable(arguments)))
        check_folder(out / "final")
        yield


def reserve(out: Path) -> None:
    """For what is kept in a training folder, perhaps before any training."""
    if not (out / FILE).exists():
        with claim(out, FILE):
            write_record(out / FILE, Training(arguments={}))
