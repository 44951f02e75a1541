import json

import pytest
from typer.testing import CliRunner

from curator.cli.main import app


def check(name):
    done = CliRunner().invoke(app, ["world", "check", name, "--json"], catch_exceptions=False)
    return done.exit_code, json.loads(done.stdout)["problems"]


@pytest.mark.parametrize("name", ["Counter", "InSqlite", "InLaterFile", "InOneFile", "UnderLaterName"])
def test_a_sound_world_is_fit(world, name):
    assert check(world(name)) == (0, [])


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("OnTheClass", "state leaks between branches: playing changes the class attribute OnTheClass.added"),
        ("Random", "add does not reproduce"),
        ("Unseeded", "roll does not reproduce"),
        ("InTwoSplits", "has tasks in both train and dev"),
        ("Lenient", "the check passes on the untouched task to_2"),
        ("BrokenCheck", "check must return true, false or a number"),
        ("BrokenInit", "KeyError: 'target'"),
        ("Untyped", "gives no type for `value`"),
        ("NoSchema", "NoSchema.attach has no schema"),
        ("Twins", "has the id '1', as an earlier task does"),
        ("NoInstruction", "`instruction`: Field required"),
        ("Restless", "gives other tasks each time"),
        ("Unit", "has no method `tasks`"),
        ("Conter", "has no class Conter"),
    ],
)
def test_each_flaw_is_named(world, name, problem):
    status, problems = check(world(name))
    assert status == 2 and any(problem in found for found in problems), problems


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("{}/bad.py:World", "bad.py, line 2"),
        ("{}/none.py:World", "does not exist"),
        ("no_such_module:World", "No module named"),
        ("{}/bad.py", "FILE.py:CLASS"),
    ],
)
def test_a_world_that_cannot_be_loaded(tmp_path, name, problem):
    (tmp_path / "bad.py").write_text("print('noise')\n1 / 0\n")
    status, problems = check(name.format(tmp_path))
    assert status == 2 and problem in problems[0]
