"""One arm is trained and evaluated for real. What the campaign decides is tested with stub stages."""

import json
import signal
from pathlib import Path

import pytest

from curator.campaign.recipe import SYSTEMS
from curator.curators.from_settings import find_curator
from curator.curators.protocol import APPWORLD_PROMPTS
from tests.curator.campaign.stubs import Stubs, stage_of

CONFIG = Path(__file__).with_name("miniature.toml")
FEW_EPISODES = {
    "tasks.train": "notes-06_1",
    "label.candidates": 1,
    "actors.'Before RL'.label_episodes": 2,
    "actors.'CANOPY step 1'.step": 0,
}


@pytest.fixture
def campaign(invoke, root, memo_path, tmp_path):
    def run(settings, *flags, status=0):
        flags += tuple(f"--set={key}={value}" for key, value in ({"engine.memo": memo_path} | settings).items())
        done = invoke("campaign", CONFIG, "--out", tmp_path / "campaign", *flags, "--json", status=status)
        return " ".join(done.stderr.split()) if status else json.loads(done.stdout)

    return run


@pytest.fixture
def systems_in(invoke):
    return lambda results: json.loads(invoke("report", results / "rows.jsonl", "--json").stdout)["systems"]


@pytest.fixture
def stubs(monkeypatch):
    return Stubs(monkeypatch)


def test_one_arm_from_the_actor_to_its_release(campaign, invoke, systems_in, tmp_path, monkeypatch):
    arm = {"systems": '["GRPO R2-DPO", "Teacher"]'}
    with monkeypatch.context() as patch:
        patch.setattr("curator.training.lineage.write_card", lambda *_: signal.raise_signal(signal.SIGINT))
        assert "run the same command again" in campaign(arm, status=130)
    result = campaign(arm)
    assert result["ran"][:4] == ["selector_sft", "decoder_sft", "decoder_dpo", "R2-DPO"] and result["ran"][-1] == "dev"

    release = Path(result["release"]).rename(tmp_path / "moved")
    invoke("adapters", "verify", release)
    listed = json.loads(invoke("adapters", "list", release, "--json").stdout)["adapters"]
    assert len(listed) == 5 and str(tmp_path) not in json.dumps(listed)
    trained = find_curator({"name": str(release / "adapters/step3_grpo/R2-DPO")}, APPWORLD_PROMPTS)
    assert (trained.system, trained.parent) == ("GRPO R2-DPO", "Factorized SFT + DPO decoder")
    dev = systems_in(release / "results/dev")
    assert len(dev) == 8 and {own["control_of"] for own in dev.values()} == {None, "GRPO R2-DPO"}
    assert set(dev["GRPO R2-DPO"]["actors"]) == {"Before RL", "CANOPY step 1"} and dev["Teacher"]["macro"]["paired"]
    assert campaign(arm, "--concurrency", 7)["ran"] == []


def test_ten_systems_are_trained_chosen_among_released_and_reused(campaign, stubs, invoke, systems_in, monkeypatch):
    result = campaign(FEW_EPISODES)
    release = Path(result["release"])
    invoke("adapters", "verify", release)
    assert len(json.loads(invoke("adapters", "list", release, "--json").stdout)["adapters"]) == 12
    assert find_curator({"name": str(release / "adapters/step3_grpo/R4-SFT")}, APPWORLD_PROMPTS).system == "GRPO R4-SFT"
    starts = {
        "joint_dpo": ["joint_sft"],
        "decoder_dpo": ["decoder_sft"],
        "r6-sft": ["joint_sft"],
        "r2-sft": ["selector_sft", "decoder_sft"],
        "r4-sft": ["selector_sft", "decoder_sft"],
        "r2-dpo": ["selector_sft", "decoder_dpo"],
    }
    for stage, parts in starts.items():
        start = stubs.given[stage].curator
        assert [stage_of(name) for name in (start.name, start.decoder) if name] == parts
    assert (stubs.given["r2-sft"].train.gate, stubs.given["r4-sft"].train.gate) == (True, False)

    validation, dev = (systems_in(release / "results" / split) for split in ("validation", "dev"))
    assert set(validation) == set(SYSTEMS) < set(dev) and len(dev) == 16
    assert result["chosen"] == "GRPO R4-SFT", "by mean-pass@3, although another has a higher U"
    assert {own["control_of"] for own in dev.values()} == {None, result["chosen"]}

    again = campaign(FEW_EPISODES, "--concurrency", 7)
    assert (again["ran"], again["chosen"]) == ([], result["chosen"]) and "dev" in again["reused"]
    assert campaign(FEW_EPISODES | {"dpo.beta": 0.5}, "--stage", "decoder_dpo")["ran"] == ["decoder_dpo"]

    (card := release / "adapters/step2_supervision/joint_dpo/README.md").write_text("My notes")
    assert "has been changed" in campaign(FEW_EPISODES | {"dpo.beta": 0.7}, status=2)
    assert card.read_text() == "My notes" and len([*release.parent.glob("stages/joint_dpo-*.json")]) == 1


def test_our_own_recipe_under_two_training_seeds(campaign, stubs, invoke, systems_in):
    changes = {"systems": '["Recommended"]', "training_seeds": [1, 2], "recommended.rounds": 1}
    changes |= {"recommended.sft.seed": 7, "label.student.name": "adapters/base", "label.student.temperature": 0.3}
    changes |= {"recommended.label.student_candidates": 1, "eval.controls.kinds": '["plain restart"]'}
    release = Path(campaign(FEW_EPISODES | changes)["release"])
    invoke("adapters", "verify", release)
    assert find_curator({"name": str(release / "adapters/recommended")}, APPWORLD_PROMPTS).system == "Recommended"
    for seed, suffix in ((1, ""), (2, "-seed-2")):
        sft, dpo = (stubs.given[f"recommended-{name}{suffix}"] for name in ("sft", "round-1"))
        assert (sft.seed, dpo.seed, dpo.curator.name) == (seed, seed, f"{sft.out}/final")
        assert [*map(stage_of, dpo.labels)] == [f"recommended-round-1{suffix}-labels-of-before-rl"]
        assert '"curator.temperature":0.3' in Path(dpo.labels[0], "run.json").read_text().replace(" ", "")
    dev = systems_in(release / "results/dev")
    assert dev["Recommended"]["training_seeds"] == ["Recommended, seed 1", "Recommended, seed 2"]
    assert "Recommended, seed 1 / plain restart" in dev


def test_a_tie_goes_to_the_earlier_system(campaign, stubs):
    for systems in (["Joint SFT", "Factorized SFT"], ["Factorized SFT", "Joint SFT"]):
        changes = {"systems": json.dumps(systems), "eval.controls.kinds": '["plain restart"]'}
        assert campaign(FEW_EPISODES | changes)["chosen"] == systems[0]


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
def test_a_mistake_is_found_before_any_stage_runs(invoke, tmp_path, override, message):
    flags = [f"--set={setting}" for setting in override.split()]
    assert message in invoke("campaign", CONFIG, "--out", tmp_path / "out", *flags, status=2).stderr
    assert not (tmp_path / "out").exists()
