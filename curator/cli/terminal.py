"""Results go to stdout; progress and logs go to stderr. Nothing that a model or an app wrote is read as markup."""

import logging
import re
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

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


@dataclass(eq=False)
class _Stage:
    name: str
    total: int | None
    done: int = 0
    branches: int = 0

    @property
    def played(self) -> str:
        return f", {self.branches:,} branch{'es' if self.branches > 1 else ''} played" if self.branches else ""

    def __str__(self) -> str:
        return f"{self.name}{'' if self.total is None else f': {self.done}/{self.total}'}{self.played}"


class _Shown(Progress, ABC):
    def __init__(self) -> None:
        self._latest = _Stage("Replaying", None)
        """The stage that branches count towards. A command that replays one repair starts none."""

    def stage(self, name: str, total: int) -> Callable[[int], None]:
        self._latest = stage = _Stage(name, total)
        self._show(stage)

        def advance(units: int) -> None:
            stage.done += units
            self._show(stage)

        return advance

    def branch_played(self) -> None:
        self._latest.branches += 1
        self._show(self._latest)

    @abstractmethod
    def _show(self, stage: _Stage) -> None: ...


class _Bars(_Shown):
    def __init__(self, bars: rich.progress.Progress) -> None:
        super().__init__()
        self._bars, self._tasks = bars, dict[_Stage, rich.progress.TaskID]()

    def _show(self, stage: _Stage) -> None:
        if stage not in self._tasks:
            self._tasks[stage] = self._bars.add_task(stage.name, total=stage.total)
        done = stage.branches if stage.total is None else stage.done
        self._bars.update(self._tasks[stage], completed=done, description=stage.name + stage.played)


class _Lines(_Shown):
    """For a log file, where a bar cannot be redrawn. A stage's start and end are written at once, and news between
    them at the next `flush`."""

    def __init__(self) -> None:
        super().__init__()
        self._written, self._lock = dict[_Stage, str](), threading.RLock()

    def _show(self, stage: _Stage) -> None:
        with self._lock:
            is_new = stage not in self._written
            self._written.setdefault(stage, "")
            if stage.done == stage.total or (is_new and stage.total is not None):
                self._write(stage)

    def flush(self) -> None:
        with self._lock:
            for stage in self._written:
                self._write(stage)

    def _write(self, stage: _Stage) -> None:
        if self._written[stage] != (line := str(stage)):
            self._written[stage] = line
            note(line)


@contextmanager
def _progress_lines() -> Iterator[Progress]:
    lines, ended = _Lines(), threading.Event()

    def keep_writing() -> None:
        while not ended.wait(_PLAIN_INTERVAL_SECONDS):
            lines.flush()

    threading.Thread(target=keep_writing, daemon=True).start()
    try:
        yield lines
    finally:
        ended.set()


@contextmanager
def progress_bars() -> Iterator[Progress]:
    if not err.is_terminal:
        with _progress_lines() as lines:
            yield lines
        return
    columns = (
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with rich.progress.Progress(*columns, console=err, refresh_per_second=4, redirect_stdout=False) as bars:
        yield _Bars(bars)
