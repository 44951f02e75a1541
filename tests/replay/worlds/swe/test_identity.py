"""What makes stored SWE results stale, and what does not."""

import json
import os
import shutil

import pytest

from curator.session.older_identities import as_begun
from replay.errors import BadInput
from replay.records import FAILED, Message, Trajectory
from replay.store.run import ActorEntry, write_run
from replay.worlds.swe.trees import git
from tests.replay.worlds.swe.archives import archive_of, commit

pytestmark = pytest.mark.usefixtures("own_cache")

ROW = {"instance_id": "bug", "repo": "o/shop", "base_commit": "0a1b2c3", "problem_statement": "Fix it."}
ROW |= {"test_patch": "", "FAIL_TO_PASS": ["tests/t.py::a"], "PASS_TO_PASS": []}
REBENCH = {"test_cmd": "pytest", "install": "pip install ."}


@pytest.fixture
def stated(swe_tasks, tmp_path):
    def state(settings=None, **columns):
        (tmp_path / "t.jsonl").write_text(json.dumps(ROW | columns))
        return swe_tasks(tmp_path / "t.jsonl", **settings or {})

    return state


@pytest.fixture
def runtime(tmp_path, monkeypatch):
    """A docker that only says what it has: each answer is a file."""
    (folder := tmp_path / "bin").mkdir()
    (folder / "docker").write_text(f'#!/bin/sh\ncat "{folder}/$1"\n')
    (folder / "docker").chmod(0o755)
    (folder / "info").write_text('{"MemoryLimit": false}')
    (folder / "images").write_text("")
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    return folder


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"image": "o/shop:1"}, {"image": "o/shop:2"}),
        ({"docker_image": "o/shop:1"}, {"docker_image": "o/shop:2"}),
        ({}, {"workdir": "/shop"}),
        ({"install_config": REBENCH}, {"install_config": REBENCH | {"test_cmd": "true"}}),
        ({"install_config": REBENCH}, {"install_config": REBENCH | {"install": "true"}}),
        ({"selected_test_files_to_run": ["a.js"]}, {"selected_test_files_to_run": ["b.js"]}),
    ],
)
def test_a_column_that_decides_the_verdict_is_in_the_identity(stated, before, after):
    facts = stated(**before).facts()
    assert stated(**after).facts() != facts
    assert stated(**before, difficulty=3, hints_text="Look.").facts() == facts


def test_a_saved_image_counts_by_its_content(stated, tmp_path):
    (tmp_path / "a.tar").write_bytes(archive_of([{"testbed/t.py": b"assert 1"}], "docker"))
    facts = stated(image="a.tar").facts()
    (tmp_path / "b.tar").write_bytes(archive_of([{"testbed/t.py": b"assert 1"}], "oci"))
    assert stated(image="b.tar").facts() == facts
    (tmp_path / "a.tar").write_bytes(archive_of([{"testbed/t.py": b"assert 0"}], "docker"))
    assert stated(image="a.tar").facts() != facts


def test_an_image_that_is_rebuilt_counts_and_one_that_is_pulled_does_not(stated, runtime):
    def facts(listing):
        (runtime / "images").write_text(listing)
        return stated({"runtime": "docker"}, image="o/shop").facts()

    assert facts("") == facts("o/shop:latest sha256:aa") != facts("o/shop:latest sha256:bb") == facts("")


def test_a_memory_limit_that_the_runtime_would_ignore_is_refused(stated, runtime):
    with pytest.raises(BadInput, match="memory_mb cannot be honoured"):
        stated({"runtime": "docker", "memory_mb": 100})


def test_a_checkout_counts_by_its_branch_its_packages_and_what_is_visible(stated, tmp_path):
    commit(tmp_path / "shop", {"tests/t.py": "assert 1"})
    git(tmp_path / "shop", "branch", "-M", "main")
    (tmp_path / "data.csv").write_text("1")
    seen = []
    for change in (
        lambda: None,
        lambda: commit(tmp_path / "shop", {"tests/t.py": "assert 0"}),
        lambda: (tmp_path / "shop/.venv/lib/python3.11/site-packages/tax-2.0.dist-info").mkdir(parents=True),
        lambda: (tmp_path / "data.csv").write_text("22"),
    ):
        change()
        seen.append(stated({"visible": [str(tmp_path / "data.csv")]}, repo="./shop", base_commit="main").facts())
    assert len({facts["engine.testbed"] for facts in seen}) == 4


def test_a_run_without_the_digest_goes_on_until_a_file_changes(stated, swe_tasks, tmp_path, caplog):
    (tmp_path / "a.tar").write_bytes(archive_of([{"testbed/t.py": b"assert 1"}], "docker"))
    tasks = stated(image="a.tar")
    older = {key: value for key, value in tasks.facts().items() if key != "engine.testbed"}
    entry = ActorEntry(identity="i", facts=older, settings={"engine": {"root": str(tmp_path / "t.jsonl")}})
    with write_run(run := tmp_path / "run") as stored:
        known = {"instruction": "", "messages": [Message(role="user", content="Go.")], "steps": [], "verdict": FAILED}
        stored.trajectories.put(Trajectory(id="t", task_id="bug", actor="a", **known))
    assert tasks.as_recorded(tasks.facts(), entry, run) == older
    (run / "training.json").write_text(json.dumps({"format": 1, "arguments": older}))
    assert as_begun(tasks, tasks.facts(), run) == older

    elsewhere = swe_tasks(shutil.copy2(tmp_path / "t.jsonl", tmp_path / "other.jsonl"))
    assert elsewhere.as_recorded(elsewhere.facts(), entry, run) != older
    for moment, name in enumerate(["t.jsonl", "run/trajectories.jsonl", "a.tar"]):
        os.utime(tmp_path / name, (moment, moment))
    with write_run(run):
        assert tasks.as_recorded(tasks.facts(), entry, run) != older
    assert "a.tar has changed since it was played" in caplog.text
