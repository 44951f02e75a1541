import json
import signal
from pathlib import Path

import pytest
from typer.testing import CliRunner

from curator.campaign.recipe import SYSTEMS
from curator.cli.main import app
from curator.curators.from_settings import find_curator
from curator.curators.protocol import APPWORLD_PROMPTS

CONFIG = Path(__file__).with_name("miniature.toml")


def command(*arguments, status=0):
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == status, done.stderr
    return done


def test_a_miniature_campaign(tmp_path, memo_path, monkeypatch):
    flags = [CONFIG, "--out", tmp_path / "campaign", "--set", f"engine.memo={memo_path}", "--json"]
    with monkeypatch.context() as patch:
        patch.setattr("curator.training.lineage.write_card", lambda *_: signal.raise_signal(signal.SIGINT))
        assert "run the same command again" in command("campaign", *flags, status=130).stderr
    result = json.loads(command("campaign", *flags).stdout)
    assert result["ran"][0] == "joint_sft" and result["ran"][-1] == "dev"

    release = Path(result["release"]).rename(tmp_path / "moved")
    command("adapters", "verify", release)
    listed = json.loads(command("adapters", "list", release, "--json").stdout)["adapters"]
    assert len(listed) == 12 and str(tmp_path) not in json.dumps(listed)
    assert find_curator({"name": str(release / "adapters/step3_grpo/R4-SFT")}, APPWORLD_PROMPTS).system == "GRPO R4-SFT"
    validation, dev = (
        json.loads(command("report", release / f"results/{split}/rows.jsonl", "--json").stdout)["systems"]
        for split in ("validation", "dev")
    )
    assert set(validation) == set(SYSTEMS) < set(dev) and len(dev) == 16
    trained = {name: own["macro"] for name, own in validation.items() if own["parent"]}
    worth = {name: macro["mean_pass_at_3"] for name, macro in trained.items()}
    assert worth[result["chosen"]] == max(worth.values())
    assert {own["control_of"] for own in dev.values()} == {None, result["chosen"]}
    assert set(dev["Joint DPO"]["actors"]) == {"Before RL", "CANOPY step 1"}

    with monkeypatch.context() as patch:  # As if U had made that choice, and mean-pass@3 would make another.
        choices = iter([result["chosen"], next(name for name in trained if name != result["chosen"])])
        patch.setattr("curator.campaign.campaign.Campaign.best", lambda *_: next(choices))
        again = json.loads(command("campaign", *flags, "--concurrency", 7).stdout)
    assert (again["ran"], again["chosen"]) == ([], result["chosen"]) and "dev" in again["reused"]
    changed = command("campaign", *flags, "--set", "dpo.beta=0.5", "--stage", "decoder_dpo")
    assert json.loads(changed.stdout)["ran"] == ["decoder_dpo"]

    (card := Path(again["release"], "adapters/step2_supervision/joint_dpo/README.md")).write_text("My notes")
    assert "has been changed" in " ".join(command("campaign", *flags, "--set", "dpo.beta=0.7", status=2).stderr.split())
    assert card.read_text() == "My notes" and len([*tmp_path.glob("campaign/stages/joint_dpo-*.json")]) == 1


def test_our_own_recipe_under_two_training_seeds(tmp_path, memo_path):
    changes = {"systems": '["Recommended", "Teacher"]', "training_seeds": [1, 2], "recommended.rounds": 1}
    changes |= {"actors.'CANOPY step 1'.step": 0, "engine.memo": memo_path, "eval.controls.kinds": '["plain restart"]'}
    flags = [f"--set={key}={value}" for key, value in changes.items()]
    release = Path(json.loads(command("campaign", CONFIG, "--out", tmp_path, *flags, "--json").stdout)["release"])
    command("adapters", "verify", release)
    assert find_curator({"name": str(release / "adapters/recommended")}, APPWORLD_PROMPTS).system == "Recommended"
    dev = json.loads(command("report", release / "results/dev/rows.jsonl", "--json").stdout)["systems"]
    assert dev["Recommended"]["training_seeds"] == ["Recommended, seed 1", "Recommended, seed 2"]
    assert dev["Teacher"]["macro"]["paired"] and "Recommended, seed 1 / plain restart" in dev


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("grpo.R2-DPO.train.gates=false", "under grpo.R2-DPO: unknown key train.gates"),
        ("tasks.dev=notes-08_2", "shares scenarios with training"),
        ("tasks.include_held_out=false tasks.train=dev", "every task of dev is held out"),
        ("tasks.include_held_out=false tasks.validation=notes-01_1", "tasks.validation has held-out tasks"),
        ("training_seeds=[1,1]", "a seed twice"),
        ("recommended.label.baseline=none", "under recommended.label"),
        ("grpo.R9.system=x", "a table for each of"),
    ],
)
def test_a_mistake_is_found_before_any_stage_runs(tmp_path, override, message):
    flags = [f"--set={setting}" for setting in override.split()]
    assert message in command("campaign", CONFIG, "--out", tmp_path / "out", *flags, status=2).stderr
    assert not (tmp_path / "out").exists()
