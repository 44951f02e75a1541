"""A run is continued only while all that its world reads is unchanged."""

import shutil
import sqlite3
from contextlib import closing
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from typer.testing import CliRunner

import curator
from curator.cli.main import app
from replay.settings.engines import EngineSettings
from replay.worlds.footprint import Ledger
from replay.worlds.tools.definition import Definition
from replay.worlds.tools.source import source_hash


def reused(project):
    project.collect()
    return project.actor.asked == 0


@pytest.mark.parametrize(
    ("top", "check", "changed"),
    [
        ("import sys; sys.path.insert(0, 'lib'); from rules import GOAL", "GOAL", "lib/rules.py"),
        ("import importlib, sys; sys.path.append('lib')", "importlib.import_module('rules').GOAL", "lib/rules.py"),
        ("GOAL = open('data/goal.txt').read()", "GOAL", "data/goal.txt"),
        ("", "open(__file__.replace('tally.py', 'data/goal.txt')).read()", "data/goal.txt"),
        ("import os", "os.listdir('data')", "data/more.txt"),
        ("import os", "os.path.exists('override.json')", "override.json"),
        ("import glob", "[open(name).read() for name in glob.glob('*.md')]", "second.md"),
    ],
    ids=["code elsewhere", "code by name", "data at import", "data in the check", "a folder", "a new file", "a glob"],
)
def test_a_change_to_what_the_world_reads_is_refused(project, top, check, changed):
    for name in ("lib/rules.py", "data/goal.txt", "first.md"):
        (project.folder / name).parent.mkdir(exist_ok=True)
        (project.folder / name).write_text("GOAL = 2")
    project.write(top, check=f"return self.count == {check}", tasks=1)
    project.collect()
    for unrelated in ("notes.txt", "script.py", "lib/other.py", "data/.DS_Store"):
        (project.folder / unrelated).write_text("")
    assert reused(project)
    (project.folder / changed).write_text("GOAL = 30")
    with pytest.raises(curator.BadInput, match=r"engine\.source|which the world reads, changed"):
        project.collect()


def test_a_new_file_beside_a_data_file_changes_nothing(project):
    (project.folder / "goal.json").write_text("2")
    (project.folder / "rules.py").write_text("import importlib.metadata\nimportlib.metadata.version('pytest')")
    project.write("import rules\nGOAL = open('goal.json').read()", tasks=1)
    project.collect()
    (project.folder / "lessons.json").write_text("")
    assert reused(project)


def test_a_database_that_is_only_read_is_an_input(project):
    with closing(sqlite3.connect("goal.db", isolation_level=None)) as database:
        database.execute("CREATE TABLE goal AS SELECT 2")
        project.write(
            "import sqlite3", "self.goal = sqlite3.connect('goal.db').execute('SELECT * FROM goal').fetchall()"
        )
        project.collect()
        assert reused(project)
        database.execute("INSERT INTO goal VALUES (3)")
    with pytest.raises(curator.BadInput, match=r"goal\.db"):
        project.collect()


def test_a_file_that_only_some_episodes_write_is_no_input(project):
    (project.folder / "cache.json").write_text("{}")
    add = "self.count += 1; self.count == 2 and open('cache.json', 'w').write('[]'); return self.count"
    project.write(init="open('cache.json').read()", add=add)
    project.collect()
    assert project.repair() == (12, 0) and reused(project)


def test_a_file_that_the_world_left_in_another_run_is_no_change(project):
    add = "self.count += 1; self.count == 2 and open('out', 'w').close(); return self.count"
    project.write("import os", "os.path.exists('out') and os.remove('out')", add, tasks=1)
    project.collect()
    first, project.run = project.run, project.folder / "second"
    project.collect(perfect=True)
    project.run = first
    assert (project.folder / "out").exists() and reused(project)


def test_a_project_that_has_moved_is_compared_where_it_is_now(project, tmp_path_factory, monkeypatch):
    (project.folder / "goal.txt").write_text("2")
    project.write("GOAL = open(__file__.replace('tally.py', 'goal.txt')).read()", tasks=1)
    project.collect()
    copy = type(project)(shutil.copytree(project.folder, tmp_path_factory.mktemp("moved") / "project"))
    monkeypatch.chdir(copy.folder)
    assert reused(copy)
    (copy.folder / "goal.txt").write_text("3")
    with pytest.raises(curator.BadInput, match=r"goal\.txt"):
        copy.collect()


def test_a_pool_holds_only_for_the_files_that_its_failures_were_judged_by(project):
    def command(*arguments):
        return CliRunner().invoke(app, arguments, catch_exceptions=False)

    project.write(check="return self.count == int(open('goal.txt').read())", tasks=1)
    for goal in ("2", "3"):
        (project.folder / "goal.txt").write_text(goal)
        project.run = project.folder / goal
        project.collect()
    joined = command("pool", "2", "3", "--out", "pool")
    assert joined.exit_code == 2 and "goal.txt changed between them" in " ".join(joined.output.split())
    assert command("pool", "2", "--out", "pool").exit_code == 0
    with pytest.raises(curator.BadInput, match=r"goal\.txt"):
        Ledger(project.folder / "pool", EngineSettings(world=project.world)).require_same()


def test_a_world_that_changes_the_working_directory_leaves_the_users_alone(project, monkeypatch):
    (project.folder / "data").mkdir()
    (project.folder / "data/goal.txt").write_text("1")
    project.write(f"import os; os.chdir('{project.folder}/data')", "open('goal.txt').close()", tasks=1)
    project.collect()
    assert Path.cwd() == project.folder
    monkeypatch.chdir(project.run)
    assert reused(project)


def test_a_memo_gives_no_stale_result(project):
    project.write(check="return self.count == int(open('goal.txt').read())", tasks=1)
    for goal, passed in (("1", True), ("2", False)):
        (project.folder / "goal.txt").write_text(goal)
        project.run = project.folder / goal
        assert project.collect(memo="memo")[0].verdict.passed is passed


def frame(n):
    return pytest.importorskip("pandas").DataFrame({"name": ["a", "b"], "price": [1, n]})


VALUES = {
    "numpy number": np.int64,
    "long array": lambda n: np.insert(np.zeros(5000), 2500, n),
    "array of objects": lambda n: np.array([{"a": n}]),
    "data frame": frame,
    "series": lambda n: frame(0)["name"].set_axis([0, n]),
    "object": lambda n: SimpleNamespace(inner={SimpleNamespace.__name__, n}),
    "fraction": lambda n: Fraction(n, 7),
    "closure": lambda n: lambda state: state == n,
    "method": lambda n: Fraction(n).limit_denominator,
}


@pytest.mark.parametrize("kind", VALUES)
def test_every_value_of_a_task_and_of_a_class_in_a_script_counts(kind):
    one, same, other = (Definition(object, {}, {"t": {"own": VALUES[kind](n)}}, {}).data_hash for n in (1, 1, 2))
    assert one == same != other
    one, same, other = (source_hash("python:W", type("W", (), {"own": VALUES[kind](n)})) for n in (1, 1, 2))
    assert one == same != other


def test_a_footprint_that_a_crash_cut_short_is_written_on(project):
    project.write(check="return open(self.task).read()[:0] == 'x'", tasks=2)
    for name in ("t0", "t1"):
        (project.folder / name).write_text("")
    with project.open() as run:
        run.collect("t0")
    with (project.run / "footprint.jsonl").open("a") as file:
        file.write('{"format":1,"sta')
    project.collect()
    (project.folder / "t1").write_text("changed")
    with pytest.raises(curator.BadInput, match="t1, which the world reads"):
        project.collect()
