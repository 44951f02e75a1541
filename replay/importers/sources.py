"""Finds the logs under the paths that a user gives. They are only ever read."""

import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path

from replay.errors import BadInput
from replay.importers.detect import Found, read_file
from replay.importers.experiment_folder import CONVERSATIONS, EXECUTIONS, LOGS, Experiments
from replay.importers.formats.atif import TRIAL_RESULT, logs_of_trial
from replay.importers.transcript import Skipped, Transcript, valid_task_id

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".md", ".txt", ".log", ".traj", ".eval", ".zst", ".gz")
_EVENT = re.compile(r"(?:event-)?(\d{1,9})(?:-[\w-]+)?\.json")
_TASK_PARTS = {"dbs", "checkpoints", "evaluation", "version", "misc"}


def read_sources(paths: Sequence[Path], run: Path) -> Found:
    """Each file once. The run itself may lie under one of the paths."""
    for path in paths:
        if not path.is_dir() and not path.is_file():
            raise BadInput(f"{path} is not a file or a folder")
    return _Walk(run).read(paths)


class _Walk:
    def __init__(self, run: Path) -> None:
        self._experiments, self._seen = Experiments(), {os.path.realpath(run)}

    def read(self, paths: Sequence[Path]) -> Found:
        for path in paths:
            if path.is_dir():
                yield from self._folder(path)
            elif path.name in LOGS and path.absolute().parent.name == "logs":
                yield from self._episode(path.parent)
            elif self._is_new(path):
                yield from _named(path)

    def _is_new(self, path: Path) -> bool:
        real = os.path.realpath(path)
        new = real not in self._seen
        self._seen.add(real)
        return new

    def _episode(self, logs: Path) -> Found:
        if self._is_new(logs / EXECUTIONS):
            yield from self._experiments.read(logs)

    def _folder(self, folder: Path) -> Found:
        if not self._is_new(folder):
            return
        try:
            entries = sorted((p for p in folder.iterdir() if not p.name.startswith(".")), key=_named_agents_first)
        except OSError as error:
            yield Skipped(folder, f"cannot read {folder}: {error.strerror}")
            return
        names = {entry.name for entry in entries}
        if {"base_dbs", "api_docs"} <= names:
            yield Skipped(folder, f"{folder} holds task data, not logs")
            return
        events = sorted((int(found[1]), entry) for entry in entries if (found := _EVENT.fullmatch(entry.name)))
        if folder.absolute().name == "events" and events and len(events) == len(entries):
            yield from _named(folder, [file for _, file in events])
            return
        if TRIAL_RESULT in names and (own_logs := logs_of_trial(folder)):
            yield from self.read(own_logs)
            return
        own: set[str] = set()
        if names & set(LOGS):
            own = {*LOGS, "api_calls.jsonl", "logger.log"}
            yield from self._episode(folder)
        elif "logs" in names and folder.absolute().parent.name == "tasks":
            own = _TASK_PARTS
        elif {"tasks", "evaluations"} <= names:
            own = {"evaluations"}
        elif {"output.jsonl", "llm_completions"} <= names:
            own, calls = {"llm_completions"}, folder / "llm_completions"
            yield Skipped(calls, f"{calls} repeats output.jsonl, call by call")
        for entry in (entry for entry in entries if entry.name not in own):
            if os.path.isdir(entry):  # noqa: PTH112 (Path.is_dir raises where it may not look)
                yield from self._folder(entry)
            elif entry.suffix.lower() not in _SUFFIXES or not os.path.isfile(entry):  # noqa: PTH113
                yield Skipped(entry, f"{entry} is not a JSON, JSON Lines, Markdown, .traj or .eval file")
            elif self._is_new(entry):
                yield from _named(entry)


def _named_agents_first(path: Path) -> tuple[bool, str]:
    return not os.path.isfile(path / "logs" / CONVERSATIONS[0]), path.name  # noqa: PTH113


def _named(path: Path, events: Sequence[Path] = ()) -> Found:
    """A single episode that does not name its task has it in the name of its file, or of its folder."""
    parts, head, episodes = read_file(path, events=events), [], list[Transcript]()
    while len(episodes) < 2 and (part := next(parts, None)):
        head.append(part)
        episodes += [part] if isinstance(part, Transcript) else []
    if len(episodes) == 1:
        episodes[0].find_task_in(path.name, path.absolute().parent.name)
        if ".traj" in path.suffixes:
            episodes[0].guessed_task_id = valid_task_id(path.name.partition(".traj")[0])
    return itertools.chain(head, parts)
