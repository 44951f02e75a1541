import json
import shutil

import pytest

from tests.command import Command


@pytest.fixture
def refusal():
    """Runs a command that must end with status 2 and print no result, and returns its stderr."""

    def run(*arguments):
        done = Command()(*arguments, status=2)
        assert done.stdout == ""
        return done.stderr

    return run


@pytest.fixture(scope="package")
def few(copy_root, tmp_path_factory):
    return copy_root(tmp_path_factory.mktemp("roots") / "données in memory")


@pytest.fixture(scope="package")
def collected(curator, few, solver_url, tmp_path_factory):
    """A run of an endpoint actor on a user's own root. Tests that write take `run`, a copy."""
    folder = tmp_path_factory.mktemp("collected") / "run"
    actor = ["--actor", "sloppy", "--actor-url", solver_url]
    tally = curator.json(
        "collect", "--tasks", "few", "--episodes", 2, "--out", folder, "--appworld-root", few.path, *actor
    )
    assert tally["trajectories"] == 12 and tally["failed"] >= 6 and tally["passed"] >= 1
    return folder


@pytest.fixture
def run(collected, tmp_path):
    return shutil.copytree(collected, tmp_path / "mon run à moi")


@pytest.fixture(scope="package")
def lines():
    def read(path):
        return sorted((json.loads(line) for line in path.read_text().splitlines()), key=json.dumps)

    return read


@pytest.fixture(scope="package")
def failure(collected, lines):
    return next(t for t in lines(collected / "trajectories.jsonl") if not t["verdict"]["passed"])
