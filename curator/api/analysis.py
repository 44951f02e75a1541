"""Reading runs and summarising rows. Nothing here plays an episode or writes a file."""

import os
import weakref
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from curator.commands.compare import compare_runs
from curator.evaluation import summary
from curator.evaluation.metrics import row_utility
from curator.repair.repeats import rows_of
from curator.report.answers import counted, describe_row
from curator.report.findings import Findings
from curator.report.frame import to_frame
from replay.errors import BadInput
from replay.files import expand
from replay.notebook import html_table
from replay.records import Branch, Row, Trajectory
from replay.store import run as store

Place = str | os.PathLike[str]
_SHOWN_ROWS = 30


def read_run(folder: Place) -> "StoredRun":
    """Read a run as it is now. This takes no lock and writes nothing, so a command may be at work on the run.

    Args:
        folder: The run.

    Raises:
        BadInput: If the folder is not a run.

    Example:
        ```python
        frame = curator.read_run("runs/demo").frame()
        print(frame.groupby("system").u.mean())
        ```
    """
    with ExitStack() as stack:
        return StoredRun(stack.enter_context(store.read_run(expand(Path(folder)))), stack.pop_all())


def compare(old: Place, new: Place) -> dict[str, Any]:
    """Pair two runs by task, and give the figures that `curator compare --json` prints.

    Args:
        old: A run of the earlier version.
        new: A run of the changed one.

    Example:
        ```python
        result = curator.compare("runs/old", "runs/new")
        assert result["gate"]["passed"], (result["gate"]["reasons"], result["regressed"])
        ```
    """
    return compare_runs(expand(Path(old)), expand(Path(new)))


def summarise(rows: Iterable[Row | Mapping[str, Any]]) -> dict[str, Any]:
    """Work out the figures that `curator report --json` prints.

    Args:
        rows: Each is a `Row`, or a line of rows.jsonl that `json.loads` has parsed.

    Example:
        ```python
        rows = curator.read_run("runs/demo").rows()
        print(curator.summarise(rows)["systems"]["Joint SFT"]["macro"]["repair_at_3"])
        ```
    """
    return summary.summarise(map(_as_row, rows)).model_dump()


def utility(row: Row | Mapping[str, Any]) -> float | None:
    """U: what a row's hint gained over no hint, from -1.25 to +1.25. None unless every seed has both its replays.

    Args:
        row: A `Row`, or a line of rows.jsonl that `json.loads` has parsed.

    Example:
        ```python
        helped = [row for row in curator.read_run("runs/demo").rows() if (curator.utility(row) or 0) > 0]
        ```
    """
    return row_utility(_as_row(row))


class StoredRun:
    """A run as it was when `read_run` read it. A notebook shows it as each system's result, in words.

    Example:
        ```python
        run = curator.read_run("runs/demo")
        print(len(run.failures()), len(run.rows()))
        ```
    """

    def __init__(self, run: store.Run, stack: ExitStack) -> None:
        self._run, self._closer = run, weakref.finalize(self, stack.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        sizes = (f"{len(getattr(self._run, part))} {part}" for part in ("trajectories", "branches", "rows"))
        return f"<{type(self).__name__} {self._run.folder}: {', '.join(sizes)}>"

    def _repr_html_(self) -> str | None:
        if self._closed:
            return None
        findings = Findings(self.rows(), [self._run])
        lines = [(f"{one.system}: {one.headline}", " ".join(findings.paragraphs(one))) for one in findings.answers]
        lines.append(("quarantined", "\n".join(findings.quarantined.lines())))
        return html_table(repr(self)[1:-1], [*lines, *(("note", text) for text in self._run.header.notes.values())])

    def close(self) -> None:
        """Let go of the run's files. That happens anyway once the object is no longer used.

        Example:
            ```python
            run.close()
            ```
        """
        self._closer()

    def trajectories(self) -> list[Trajectory]:
        """Every episode that was played from the start of its task, passed or not, in the order of their ids.

        Example:
            ```python
            lengths = [len(trajectory.steps) for trajectory in run.trajectories()]
            ```
        """
        self._require_open()
        return sorted(self._run.trajectories, key=lambda trajectory: trajectory.id)

    def failures(self) -> list[Trajectory]:
        """The trajectories that were judged and did not pass.

        Example:
            ```python
            print(run.failures()[0].instruction)
            ```
        """
        return [trajectory for trajectory in self.trajectories() if trajectory.failed]

    def branches(self, trajectory: Trajectory | str | None = None) -> list[Branch]:
        """The replays.

        Each has `trajectory_id`, `step_id`, `seed`, `steps`, `verdict` and `hint`, which is None for BASE.

        Args:
            trajectory: Only those of this trajectory, or of the one with this id.

        Example:
            ```python
            hinted = [branch for branch in run.branches(run.failures()[0]) if branch.hint]
            ```
        """
        self._require_open()
        found = self._run.find(trajectory) if isinstance(trajectory, str) else trajectory
        chosen = (branch for branch in self._run.branches if found is None or branch.trajectory_id == found.id)
        return sorted(chosen, key=lambda b: (b.trajectory_id, b.step_id, b.hint or "", b.seed))

    def rows(self) -> list[Row]:
        """One for each system and each failure that it tried, by system.

        Example:
            ```python
            invalid = [row.raw for row in run.rows() if row.status == "invalid"]
            ```
        """
        self._require_open()
        return RowList(sorted(rows_of(self._run), key=lambda row: (row.system, row.trajectory_id)))

    def frame(self) -> Any:
        """A pandas DataFrame with one flat line for each row. What was not measured is missing, and never zero.

        Example:
            ```python
            print(run.frame().groupby("kind").repaired.mean())
            ```
        """
        return to_frame(Findings(self.rows(), [self._run]))

    @property
    def _closed(self) -> bool:
        return not self._closer.alive

    def _require_open(self) -> None:
        if self._closed:
            raise BadInput(f"{self._run.folder} is closed. Open it again with open_run or read_run.")


def _as_row(given: object) -> Row:
    try:
        return Row.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"])) or f"it is a {type(given).__name__}"
        raise BadInput(f"that is not a Row, or a parsed line of rows.jsonl: {where}: {problem['msg']}") from error


class RowList(list[Row]):
    """A list that a notebook shows as a table."""

    def _repr_html_(self) -> str:
        lines = [(f"{row.system} on {row.trajectory_id}", describe_row(row)) for row in self[:_SHOWN_ROWS]]
        return html_table(counted(len(self), "row") + f", the first {len(lines)}" * (len(lines) < len(self)), lines)
