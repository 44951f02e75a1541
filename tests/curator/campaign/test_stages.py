from pathlib import Path

import pytest

from curator.campaign.stages import VERSIONS, Stages
from curator.curators.protocol import GENERAL_PROMPTS
from replay.errors import BadInput
from replay.files import bundled, file_digest
from replay.settings.engines import EngineSettings
from replay.worlds.footprint import Footprint, Input, Ledger


def run_two(out):
    def work(table):
        Path(table["out"]).mkdir(parents=True)
        return 0

    stages = Stages(out)
    folders = [stages.run(kind, f"joint_{kind}", {"seed": 3, "train": {"steps": 2}}, work) for kind in ("sft", "dpo")]
    return stages.ran, [folder.name for folder in folders]


def test_a_stage_runs_again_when_its_code_has_a_new_version(tmp_path, monkeypatch):
    for kind in ("sft", "dpo"):
        monkeypatch.setitem(VERSIONS, kind, 1)
    as_released = ["joint_sft-afe35593ba", "joint_dpo-afe35593ba"]
    assert run_two(tmp_path) == (["joint_sft", "joint_dpo"], as_released)
    assert run_two(tmp_path) == ([], as_released)
    monkeypatch.setitem(VERSIONS, "dpo", 2)
    ran, folders = run_two(tmp_path)
    assert ran == ["joint_dpo"] and folders[0] == as_released[0] and folders[1] != as_released[1]


def test_a_stage_depends_on_the_curator_prompts_of_its_own_world(tmp_path, monkeypatch):
    def folder():
        table = {"systems": {"Zero-shot": {"name": "m", "url": "http://127.0.0.1:1/v1"}}}
        return Stages(tmp_path, EngineSettings(world="world.py:Shop")).run("eval", "dev", table, lambda _: 0)

    (prompt := tmp_path / "prompt.txt").write_text(text := bundled(GENERAL_PROMPTS["prompt"]).read_text())
    monkeypatch.setitem(GENERAL_PROMPTS, "prompt", str(prompt))
    before = folder()
    prompt.write_text(f"Be brief. {text}")
    assert folder() != before


def test_a_stage_that_asked_another_address_is_not_taken_as_done(tmp_path):
    def work(table):
        Path(table["out"]).mkdir(parents=True, exist_ok=True)
        return 0

    def reused(port):
        stages = Stages(tmp_path)
        stages.run("grpo", "R6-SFT", {"actors": {"A": {"url": f"http://127.0.0.1:{port}/v1"}}}, work)
        return stages.reused

    assert [reused(port) for port in (1, 1, 2)] == [[], ["R6-SFT"], []]


def test_a_stage_is_not_reused_once_a_file_that_its_world_read_has_changed(tmp_path):
    (prices := tmp_path / "prices.csv").write_text("1")
    engine = EngineSettings(world=f"{tmp_path}/world.py:Shop")

    def work(table):
        (folder := Path(table["out"])).mkdir(parents=True)
        read = Input(path=str(prices), aspect="content", state=file_digest(prices))
        Ledger(folder, engine).add(Footprint(start=str(tmp_path), home=str(tmp_path), inputs=[read]))
        return 0

    for _ in range(2):
        Stages(tmp_path, engine).run("episodes", "dev", {}, work)
    prices.write_text("2")
    with pytest.raises(BadInput, match=r"prices\.csv, which the world reads, changed"):
        Stages(tmp_path, engine).run("episodes", "dev", {}, work)
