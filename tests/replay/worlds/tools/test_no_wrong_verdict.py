"""A user's world gets no verdict that it did not give. These tests use the public API alone."""

import pytest

import curator


@pytest.mark.parametrize(
    ("part", "code", "cause"),
    [
        ("check", "return self.count == 2 and self.cuont", "cuont"),
        ("check", "if self.count: raise curator.Fault('the judge said 429')\n        return False", "429"),
        ("add", "raise curator.Fault('the backend is down')", "the backend is down"),
    ],
    ids=["a typo in the check", "a fault in the check", "a fault in a tool"],
)
def test_a_perfect_actor_is_not_failed_by_a_broken_world(project, part, code, cause):
    project.write(tasks=1, **{part: code})
    (played,) = project.collect(perfect=True)
    assert played.verdict is None and cause in played.fault


@pytest.mark.parametrize(
    ("top", "changed"),
    [
        ("import sys; sys.path.insert(0, '{}'); from rules import GOAL", "rules.py"),
        ("GOAL = int(open('{}/goal.txt').read())", "goal.txt"),
    ],
    ids=["code in another folder", "a data file"],
)
def test_an_old_pass_is_not_given_for_a_changed_world(project, tmp_path_factory, top, changed):
    elsewhere = tmp_path_factory.mktemp("src")
    (elsewhere / "rules.py").write_text("GOAL = 1")
    (elsewhere / "goal.txt").write_text("1")
    project.write(top.format(elsewhere), check="return self.count == GOAL", tasks=1)
    assert project.collect()[0].verdict.passed
    (elsewhere / changed).write_text((elsewhere / changed).read_text().replace("1", "30"))
    with pytest.raises(curator.BadInput, match=r"engine\.source|which the world reads, changed"):
        project.collect()


@pytest.mark.parametrize(
    ("library", "value", "goal"),
    [("numpy", "numpy.int64(GOAL)", "self.goal"), ("pandas", "pandas.DataFrame({'n': [GOAL]})", "self.goal.n[0]")],
    ids=["a numpy number", "a data frame"],
)
def test_an_old_pass_is_not_given_for_a_changed_task(project, monkeypatch, library, value, goal):
    pytest.importorskip(library)
    top = f"import os, {library}\nGOAL = int(os.environ['GOAL'])"
    project.write(top, init="self.goal = task['goal']", check=f"return bool(self.count == {goal})", tasks=1)
    source = project.folder / "tally.py"
    source.write_text(source.read_text().replace('"instruction":', f'"goal": {value}, "instruction":'))
    monkeypatch.setenv("GOAL", "1")
    assert project.collect()[0].verdict.passed
    monkeypatch.setenv("GOAL", "30")
    with pytest.raises(curator.BadInput, match=r"engine\.data"):
        project.collect()
