"""An AppWorld experiment folder: tasks/<id>/{logs,dbs,evaluation,version} beside evaluations/<split>.json."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from replay.errors import BadInput
from replay.files import read_text
from replay.importers.detect import Found, read_file
from replay.importers.formats.appworld_lm_calls import bare, readings
from replay.importers.transcript import Skipped, Transcript, Turn, first, official_id_in, read_verdict
from replay.records import Verdict
from replay.store.json_documents import read_items, read_values

CONVERSATIONS = ("lm_calls.jsonl", "episode.json", "logger.jsonl")
"""Best first."""
EXECUTIONS = "environment_io.md"
LOGS = (*CONVERSATIONS, EXECUTIONS)
_COUNT = re.compile(r"^Num (Passed|Total) +Tests *: *(\d{1,9})", re.MULTILINE)
_TASK_COLUMNS = re.compile(r"INSERT INTO tasks \(([^)]*)\)")
_LOOKAHEAD = 20


class Experiments:
    """Reads episodes, and each experiment's evaluations once."""

    def __init__(self) -> None:
        self._folder: Path | None = None
        self._evaluated: dict[str, tuple[str, Verdict | None]] = {}
        self._example: Transcript | None = None

    def read(self, logs: Path) -> Found:
        """The episode whose logs are in this folder."""
        absolute = logs.absolute()
        task = absolute.parent if absolute.name == "logs" else absolute
        in_experiment = task.parent.name == "tasks"
        if task.parent.parent != self._folder or not in_experiment:
            self._folder, self._evaluated, self._example = task.parent.parent, {}, None
            yield from self._read_evaluations(self._folder / "evaluations") if in_experiment else ()

        executions = list(read_file(logs / EXECUTIONS)) if (logs / EXECUTIONS).is_file() else []
        executed = [turn for part in executions if isinstance(part, Transcript) for turn in part.turns]
        found: list[Transcript] = []
        for name in LOGS:
            if (logs / name).is_file() and (not found or name == EXECUTIONS):
                for part in executions if name == EXECUTIONS else read_file(logs / name, executed):
                    if isinstance(part, Skipped):
                        yield part
                    elif part.turns:
                        found.append(part)
                    else:
                        yield Skipped(logs / name, f"{part.source} holds no step")
        if len(found) == 2 and found[1].kind == "environment_io":
            found[0].interruption = found[0].interruption or found[1].interruption
            _align(found[0], found.pop().turns)
        for transcript in found:
            transcript.task_id = transcript.task_id or (task.name if in_experiment else None)
            transcript.find_task_in(task.name, official_id_in(task.parent.name) or "")
            yield self._describe(transcript, task)

    def _describe(self, transcript: Transcript, task: Path) -> Transcript:
        transcript.split, evaluated = self._evaluated.get(task.name, (transcript.split, None))
        transcript.verdict = transcript.verdict or evaluated or _reported(task / "evaluation" / "report.md")
        transcript.instruction = _instruction(task / "dbs" / "supervisor.jsonl") or transcript.instruction
        transcript.engine_version, transcript.data_version = (
            _small_text(task / "version" / name).strip()[:100] or None for name in ("code.txt", "data.txt")
        )
        # One agent made the whole experiment, so a task that lacks the log which names it is that agent's too.
        if transcript.model:
            self._example = transcript
        elif self._example:
            transcript.assumed_model, transcript.sampling = self._example.model, self._example.sampling
        return transcript

    def _read_evaluations(self, folder: Path) -> Iterator[Skipped]:
        for path in sorted(file for file in folder.glob("*.json") if file.is_file()):
            try:
                for _, evaluation in read_values(path):
                    for task_id, result in (first(evaluation, dict, "individual") or {}).items():
                        # AppWorld also names such a file after a single task.
                        split = self._evaluated.get(task_id, ("",))[0] if path.stem.startswith("on_only") else ""
                        self._evaluated[task_id] = split or path.stem, read_verdict(result)
            except BadInput as error:
                yield Skipped(path, str(error))


def _align(transcript: Transcript, executed: Sequence[Turn]) -> None:
    """Give each reply the code that ran for it, and its whole output."""
    turns, at, foreign = transcript.turns, 0, 0
    unexplained = 0
    for turn in turns:
        codes = readings(turn.reply)
        ahead = range(at, min(at + (_LOOKAHEAD if "" not in codes else 1), len(executed)))
        match = next((index for index in ahead if bare(executed[index].code or "") in codes), None)
        if match is None and at < len(executed) and bare(executed[at].code or "") in bare(turn.reply):
            match, unexplained = at, unexplained + bool(executed[at].code)
        if match is not None:
            turn.code, turn.output = executed[match].code, executed[match].output
            at, foreign = match + 1, foreign + match - at
    if executed and not at:
        transcript.doubts.append(f"its {EXECUTIONS} is of another attempt, and was not used")
        return
    if 2 * unexplained > len(turns):
        transcript.obstacle = "its harness takes code from a reply by a rule that is not among those of actor.code_rule"
    if foreign:
        transcript.doubts.append(f"its harness ran {foreign} piece(s) of code between the replies, which are left out")
    if rest := executed[at:]:
        transcript.doubts.append(f"its last {len(rest)} step(s) are only in {EXECUTIONS}")
        turns += rest


def _small_text(path: Path) -> str:
    with suppress(BadInput):
        return read_text(path) if path.is_file() else ""
    return ""


def _reported(path: Path) -> Verdict | None:
    counts = {name: int(count) for name, count in _COUNT.findall(_small_text(path))[:2]}
    passed, total = counts.get("Passed"), counts.get("Total")
    if passed is None or not total or passed > total:
        return None
    return Verdict(passed=passed == total, score=passed / total)


def _instruction(changes: Path) -> str | None:
    """The supervisor app's saved changes begin with the task's own records."""
    with suppress(BadInput, OSError, TypeError, ValueError, RecursionError):
        for item in read_items(changes) if changes.is_file() else ():
            statement, values, _ = item.value
            if not item.damage and (columns := _TASK_COLUMNS.match(statement)):
                found: str | None = first(dict(zip(columns[1].split(", "), values, strict=True)), str, "instruction")
                return found
    return None
