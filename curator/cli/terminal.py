"""Results go to stdout; progress and logs go to stderr. Nothing that a model or an app wrote is read as markup."""

import logging
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import orjson
import rich.progress
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from replay.progress import Progress
from replay.secrets import mask

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_PLAIN_INTERVAL_SECONDS = 15

out = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 160)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)


def plain(text: str, style: str = "") -> Text:
    """Escape sequences are shown, not obeyed."""
    text = mask(text)
    visible = _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text.replace("\r\n", "\n"))
    return Text(visible, style=style)


def say(text: str, style: str = "") -> None:
    out.print(plain(text, style), soft_wrap=True)


def note(text: str, style: str = "") -> None:
    err.print(plain(text, style), soft_wrap=True)


def new_table(*columns: str | Column) -> Table:
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False)


def figure_columns(*titles: str) -> list[Column]:
    return [Column(title, justify="right") for title in titles]


def print_json(value: object) -> None:
    sys.stdout.write(mask(orjson.dumps(value, option=orjson.OPT_INDENT_2).decode()) + "\n")


class LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warns = record.levelno >= logging.WARNING
        note(f"warning: {record.getMessage()}" if warns else record.getMessage(), "yellow" if warns else "dim")


class _Bars(Progress):
    def __init__(self, bars: rich.progress.Progress) -> None:
        self._bars = bars

    def stage(self, name: str, total: int) -> Callable[[int], None]:
        task = self._bars.add_task(name, total=total)
        return lambda units: self._bars.advance(task, units)


class _Lines(Progress):
    """For a log file, where a bar cannot be redrawn."""

    def stage(self, name: str, total: int) -> Callable[[int], None]:
        done, last = 0, time.monotonic()
        note(f"{name}: 0/{total}")

        def advance(units: int) -> None:
            nonlocal done, last
            done += units
            if units and (done == total or time.monotonic() - last > _PLAIN_INTERVAL_SECONDS):
                note(f"{name}: {done}/{total}")
                last = time.monotonic()

        return advance


@contextmanager
def progress_bars() -> Iterator[Progress]:
    if not err.is_terminal:
        yield _Lines()
        return
    columns = (
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with rich.progress.Progress(*columns, console=err, refresh_per_second=4, redirect_stdout=False) as bars:
        yield _Bars(bars)
