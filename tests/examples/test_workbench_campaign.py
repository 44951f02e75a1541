"""The WorkBench study's own config, at a tiny size."""

import json
import signal
from pathlib import Path
from statistics import fmean

import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM

from curator.campaign.recipe import TRAINED
from curator.curators.from_settings import find_curator
from curator.curators.protocol import GENERAL_PROMPTS
from curator.curators.provenance import read_provenance, weights_digest
from replay.files import bundled
from tests.examples.tiny_granite import write_tiny_granite

ARMS = ["Repairs", "Repairs, then CANOPY", "Own passes", "CANOPY"]


@pytest.fixture
def campaign(curator, office_tasks, tmp_path):
    model = write_tiny_granite(tmp_path / "granite")
    tiny = {
        "canopy.actor.name": model,
        "sft.curator.name": model,
        "actors.Granite.label_episodes": 2,
        "canopy.train.group_size": 4,
        "actor_arms.distil.distil.learning_rate": 0.01,
        "actor_arms.distil.distil.epochs": 4,
        "sft.epochs": 1,
        **{f"{table}.gradient_checkpointing": "true" for table in ("dpo", "grpo.Joint-DPO.train", "grpo.R2-DPO.train")},
        **{f"grpo.{arm}.train.steps": 1 for arm in ("Joint-DPO", "R2-DPO")},
        **{f"grpo.{arm}.train.failures_per_step": 1 for arm in ("Joint-DPO", "R2-DPO")},
    }
    flags = ["--out", tmp_path / "out", *(f"--set={key}={value}" for key, value in tiny.items()), "--json"]
    config = bundled("configs/workbench/campaign.toml")
    return lambda *more, status=0: curator("campaign", config, *flags, *more, status=status)


def test_it_trains_the_curators_and_four_actors_at_equal_tokens_and_resumes(campaign, curator, monkeypatch, tmp_path):
    assert "under actor_arms.distil" in campaign("--set=actor_arms.distil.actor.batch_size=many", status=2).stderr
    with monkeypatch.context() as patch:
        patch.setattr("actor_rl.trainer.metrics_log.MetricsLog.draw", lambda *_: signal.raise_signal(signal.SIGINT))
        campaign(status=130)
    alone = json.loads(campaign("--stage=actor_arms_dev", '--set=actor_arms.arms=["Repairs"]').stdout)
    assert "rest of the labels of Granite" in alone["reused"] and list(alone["actor_arms"]["tokens"]) == ["Repairs"]
    assert [folder.name for folder in Path(alone["release"], "adapters/workbench").iterdir()] == ["actor"]
    curators = json.loads(campaign("--stage=dev", "--into", tmp_path / "curators").stdout)
    assert [folder.name for folder in (tmp_path / "curators/adapters/workbench").iterdir()] == ["curator"]
    (forms,) = tmp_path.glob("out/stages/validation-of-sft-*/branches.jsonl")
    (later,) = tmp_path.glob("out/stages/validation-??????????/branches.jsonl")
    assert later.read_bytes().startswith(forms.read_bytes()), "what chose the form is not played again"
    result = json.loads(campaign().stdout)
    assert "distilled from repairs" in result["reused"] and result["ran"][0] == "distilled from half of the repairs"

    trained = [name for name in ("joint_dpo", "Joint-DPO", "decoder_dpo", "R2-DPO") if name in curators["ran"]]
    assert trained in (["joint_dpo", "Joint-DPO"], ["decoder_dpo", "R2-DPO"]), "only the better form goes on"
    release = Path(result["release"])
    dev = curator.json("report", release / "results/workbench/dev/rows.jsonl")["systems"]
    assert {"Joint zero-shot", "Best single hint", f"{result['chosen']} / plain restart"} <= dev.keys()
    assert dev.keys() & TRAINED.keys() == {result["chosen"]}
    answer = "the tables are not as they would be after"
    assert answer in Path(result["dev"], "rows.jsonl").read_text()
    assert not any(answer in file.read_text() for file in release.glob("results/**/*.jsonl"))
    chosen, single = (dev[name]["macro"] for name in (result["chosen"], "Best single hint"))
    assert chosen["mean_u"] > 0 >= single["mean_u"] and chosen["mean_pass_at_3"] > single["mean_pass_at_3"] == 0

    arms = result["actor_arms"]
    budget = arms["tokens"]["Repairs"]
    assert list(arms["tokens"]) == ARMS and not arms["nothing_to_learn"]
    assert all(budget * 0.9 <= tokens <= budget * 1.3 for tokens in arms["tokens"].values())
    (steps,) = tmp_path.glob("out/stages/canopy-alone-*/metrics.jsonl")
    *_, before, last = (json.loads(line)["tokens_total"] for line in steps.read_text().splitlines())
    (distilled,), (went_on,) = (tmp_path.glob(f"out/stages/{name}-*/final") for name in ("*-half", "canopy-after"))
    assert read_provenance(went_on).parent_weights_sha256 == weights_digest(distilled)
    assert before < budget <= last == arms["tokens"]["CANOPY"]
    rows = [json.loads(line) for line in (release / "results/workbench/actors/rows.jsonl").read_text().splitlines()]
    for split in ("validation", "familiar", "dev"):
        for arm in ("Untrained", *ARMS):
            passes = [row["passed"] for row in rows if (row["split"], row["arm"]) == (split, arm)]
            assert arms["splits"][split][arm]["passed"] == pytest.approx(fmean(passes))
    assert arms["splits"]["dev"]["Repairs"]["gain"]["tgc"] > 0

    curator("adapters", "verify", release)
    assert (
        find_curator({"name": str(release / "adapters/workbench/curator")}, GENERAL_PROMPTS).system == result["chosen"]
    )
    actor = release / "adapters/workbench/actor"
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tmp_path / "granite"), actor)
    assert any(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)
    assert all(f"`{name}`" in (actor / "README.md").read_text() for name in (arms["chosen"], "familiar", "dev"))
    play = ["--config", bundled("configs/workbench/play.toml"), "--tasks", "dev", "--out", tmp_path / "again"]
    assert curator.json("collect", *play, "--actor", actor)["passed"] > 0
    assert json.loads(campaign().stdout)["ran"] == []

    controls = ["--stage=actor_arms_dev", f"--set=actor_arms.tokens={budget}"]
    assert "Leave out that arm" in campaign(*controls, status=2).stderr
    alone = json.loads(campaign(*controls, '--set=actor_arms.arms=["Own passes", "CANOPY"]').stdout)
    assert alone["ran"] == [] and not any("labels" in name for name in alone["reused"])
