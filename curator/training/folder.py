"""The output folder of a training command."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import Field

from replay.endpoints.addresses import base_of
from replay.errors import BadInput
from replay.protocols import Facts
from replay.records import Record
from replay.settings.schema import ModelSettings
from replay.store.jsonl import read_record, write_record
from replay.store.migrate import with_what_was_read
from replay.store.output_folder import check_folder, claim, require_same
from replay.store.storable import storable

FILE = "training.json"
_DATA = ("the list of tasks", "the conversations", "labels")


class Training(Record):
    arguments: Facts
    guide_url: str = Field(default="", exclude_if=lambda url: not url)


def stored_arguments(out: Path, checkpoints: str = FILE) -> Facts:
    """Those of the training in `out`, if it has a file that matches `checkpoints` to continue from."""
    return read_record(out / FILE, Training).arguments if (out / FILE).is_file() and any(out.glob(checkpoints)) else {}


@contextmanager
def training_folder(
    out: Path, arguments: Facts, checkpoints: str, guide: ModelSettings | None = None
) -> Iterator[None]:
    """Refuses other arguments than those of the work in `out`, whose checkpoints match `checkpoints`."""
    with claim(out, FILE):
        stored = read_record(out / FILE, Training) if (out / FILE).exists() else Training(arguments={})
        before, url = stored.arguments, base_of(guide.url) if guide else ""
        if any(out.glob(checkpoints)):
            advice = "Restore the setting, or choose a new folder."
            if any(before.get(key) != arguments.get(key) for key in _DATA):
                advice += " If it began on held-out or validation tasks, include_held_out=true continues it."
            require_same(out, "other settings", with_what_was_read(before, arguments), arguments, advice)
            if guide and url != stored.guide_url:
                if stored.guide_url not in ("", base_of(guide.moved_from)):
                    raise BadInput(
                        f"{out} was guided from {stored.guide_url}, and {url} may serve another model. Choose a new "
                        f"folder, or if the server has only moved, set guide.curator.moved_from={stored.guide_url}"
                    )
                write_record(out / FILE, stored.model_copy(update={"guide_url": url}))
        elif (out / "final").exists():
            raise BadInput(f"{out} is finished, and has no checkpoint to continue from. Choose a new folder.")
        else:
            write_record(out / FILE, Training(arguments=storable(arguments), guide_url=url))
        check_folder(out / "final")
        yield


def reserve(out: Path) -> None:
    """For what is kept in a training folder, perhaps before any training."""
    if not (out / FILE).exists():
        with claim(out, FILE):
            write_record(out / FILE, Training(arguments={}))
