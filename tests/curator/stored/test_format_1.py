"""The folders in tests/stored/format_1 were written by releases before 0.2. Each must open whole, and continue."""

import json
import shutil
from pathlib import Path

import pytest

from benchmarks.rig import serve_chat
from curator.evaluation.pool import freeze, read_pool
from curator.training.label_files import Example, Preference
from replay.files import bundled
from replay.store.jsonl import read_records, write_records
from replay.store.migrate import as_hashed
from replay.store.run import read_run

STORED = bundled("tests/stored/format_1")
MADE_IN = "/stored"
"""Stands in the samples for the folder in which they were made."""


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A copy of the samples, as the working directory."""
    folder = shutil.copytree(STORED, tmp_path / "stored")
    for file in folder.rglob("*.json"):
        file.write_text(file.read_text().replace(MADE_IN, str(folder)))
    monkeypatch.chdir(folder)
    return folder


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def records_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.jsonl")}


@pytest.mark.parametrize("header", sorted(str(path.relative_to(STORED)) for path in STORED.rglob("run.json")))
def test_a_run_opens_whole(header):
    folder = (STORED / header).parent
    with read_run(folder) as run:
        assert run.header.model_dump(exclude_unset=True) == json.loads((STORED / header).read_text())
        assert len(run.trajectories)
        for name in ("trajectories", "branches", "proposals", "rows"):
            found = [record.model_dump(mode="json", exclude_unset=True) for record in getattr(run, name)]
            for record in found:
                as_hashed(record.get("steps", []))
            assert found == lines_of(folder / f"{name}.jsonl")


def test_a_pool_is_frozen_to_the_same_hash_again(stored):
    assert freeze([stored / "tool_run"], stored / "again").hash == read_pool(stored / "tool_pool").header.hash


@pytest.mark.parametrize(("name", "schema"), [("sft.jsonl", Example), ("dpo.jsonl", Preference)])
def test_labels_are_written_to_the_same_bytes_again(tmp_path, name, schema):
    (path,) = (STORED / "campaign").rglob(name)
    write_records(tmp_path / name, read_records(path, schema))
    assert (tmp_path / name).read_bytes() == path.read_bytes() != b""


def test_a_run_with_tool_calls_is_repaired_from_its_stored_work(stored, invoke):
    asked = []
    before = records_in(stored / "tool_run")
    header = stored / "tool_run/run.json"
    with serve_chat(asked.append) as url:
        played_at = json.loads(header.read_text())["settings"]["curator"]["url"]
        header.write_text(header.read_text().replace(played_at, url))
        result = json.loads(invoke("repair", "tool_run", "--json").stdout)
    assert result["systems"]["Joint zero-shot"]["macro"]["repair_at_3"] == 1
    assert not asked and records_in(stored / "tool_run") == before


def test_the_same_log_adds_nothing_to_its_import(stored, invoke):
    result = json.loads(invoke("import", "logs/chat.jsonl", "--out", "imported", "--json").stdout)
    assert (result["added"], result["known"]) == (0, 2)
    with read_run(stored / "imported") as run:
        assert [step.failed for step in run.find("sum").steps] == [True, False]


def test_a_training_goes_on_from_its_checkpoint(stored, invoke, interpreter):
    before = lines_of(Path("training/metrics.jsonl"))
    invoke("actor", "train", "training.toml", "--set", "train.steps=2", "--set", "include_held_out=true")
    first, second = lines_of(Path("training/metrics.jsonl"))
    assert [first] == before and second["tokens_total"] == first["tokens"] + second["tokens"]


@pytest.mark.slow
def test_a_finished_campaign_runs_no_stage_again(stored, invoke):
    before = records_in(stored / "campaign/stages")
    result = json.loads(invoke("campaign", "campaign.toml", "--json").stdout)
    assert (result["ran"], len(result["reused"]), result["chosen"]) == ([], 9, "Joint SFT")
    assert records_in(stored / "campaign/stages") == before
    invoke("adapters", "verify", result["release"])
