import itertools

import pytest

from benchmarks.logs import Played
from replay.importers.trajectories import import_paths
from replay.store.run import read_run
from tests.replay.importers.writers import save


@pytest.fixture(scope="package")
def played():
    codes = ["print('é')", "x = 1", "print(1 / 0)", "apis.supervisor.complete_task()"]
    outputs = [
        "é\n",
        "Execution successful.",
        "Execution failed. Traceback:\nZeroDivisionError",
        "Execution successful.",
    ]
    return Played("Count my notes.", codes, outputs)


@pytest.fixture(scope="package")
def imported(tmp_path_factory):
    """Imports into a new run. Returns its trajectories, the messages about what was skipped, and its agents."""
    folder, numbers = tmp_path_factory.mktemp("imports"), itertools.count()

    def bring(*paths, **options):
        out = folder / str(next(numbers))
        skipped = [left.message for left in import_paths(paths, out, **options).skipped]
        if not out.exists():
            return [], skipped, {}
        with read_run(out) as run:
            return list(run.trajectories), skipped, run.header.agents

    return bring


@pytest.fixture
def one(imported, tmp_path):
    """Saves a log of one episode, and imports it with nothing skipped."""

    def bring(log, name="log.json", **options):
        (trajectory,), skipped, _ = imported(save(tmp_path / name, log), **options)
        assert skipped == []
        return trajectory

    return bring
