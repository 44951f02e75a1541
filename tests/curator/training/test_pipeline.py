"""The three commands that make the starter models, in miniature."""

import json

import pytest
from datasets import load_dataset
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from curator.labelling import read_labels
from curator.provenance import read_provenance, weights_digest
from curator.starter import pretraining
from curator.starter.build import BuildConfig, build
from curator.training.sft import SftConfig, train_sft
from replay.errors import BadInput
from replay.files import bundled, file_digest
from replay.progress import Progress
from replay.run import read_run


class StopAt(Progress):
    def __init__(self, steps):
        self.left = steps

    def stage(self, name, total):
        def advance(units):
            self.left -= units
            if self.left <= 0:
                raise KeyboardInterrupt

        return advance


def losses(path):
    return [json.loads(line)["loss"] for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def labels(curator, tmp_path_factory):
    folder = tmp_path_factory.mktemp("labels")
    tasks = [
        "--set",
        "tasks=alarms-12_1,notes-08_1,notes-06_1,songs-10_1",
        "--set",
        "episodes=4",
        "--set",
        "candidates=2",
    ]
    curator("label", "configs/starter/label.toml", "--out", folder, *tasks)
    return folder


def test_a_resumed_build_equals_an_unbroken_one(tmp_path, monkeypatch):
    monkeypatch.setattr(pretraining, "_CHECKPOINT_EVERY", 10)
    phase, shape = (
        {"batch_size": 6, "learning_rate": 0.01},
        {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1},
    )
    table = {"model": shape, "base": {"steps": 30, "curator_share": 0.3, **phase}, "actor": {"steps": 2, **phase}}
    unbroken = build(BuildConfig(out=str(tmp_path / "a"), **table), Progress())
    with pytest.raises(KeyboardInterrupt):
        build(BuildConfig(out=str(tmp_path / "b"), **table), StopAt(15))
    resumed = build(BuildConfig(out=str(tmp_path / "b"), **table), Progress())

    assert weights_digest(resumed / "actor") == weights_digest(unbroken / "actor") != weights_digest(unbroken / "base")
    curve = losses(tmp_path / "b/base/metrics.jsonl")
    assert len(curve) == 30 and curve[-1] < curve[0] - 1
    assert file_digest(resumed / "base/tokenizer.json") == file_digest(bundled("adapters/base/tokenizer.json"))
    with pytest.raises(BadInput, match="seed was 42 and is now 1"):
        build(BuildConfig(out=str(tmp_path / "b"), seed=1, **table), Progress())


def test_examples_are_repairs_that_helped_twice(labels, tmp_path):
    manifest, examples = read_labels(labels)
    assert 0 < len(examples) < manifest.candidates
    assert manifest.scenarios == ["alarms-12", "notes-06", "notes-08", "songs-10"]
    with read_run(labels) as run:
        for example in examples:
            assert example.utility > 0.5 and example.confirmed_utility > 0
            own = [
                b
                for b in run.branches
                if (b.trajectory_id, b.hint) == (example.trajectory_id, example.repair.repair_hint)
            ]
            assert len({branch.seed for branch in own} - {101, 102, 103}) == 6
    loaded = load_dataset("json", data_files=str(labels / "sft.jsonl"), cache_dir=str(tmp_path))
    assert len(loaded["train"]) == len(examples)


def test_sft_learns_resumes_and_loads_with_peft_alone(labels, tmp_path):
    table = {"labels": str(labels), "curator": {"name": "adapters/base", "device": "cpu"}, "learning_rate": 3e-3}
    table |= {"epochs": 12, "batch_size": 64, "checkpoint_steps": 4}
    unbroken = train_sft(SftConfig(out=str(tmp_path / "a"), **table), Progress())
    with pytest.raises(KeyboardInterrupt):
        train_sft(SftConfig(out=str(tmp_path / "b"), **table), StopAt(6))
    resumed = train_sft(SftConfig(out=str(tmp_path / "b"), **table), Progress())

    curve = losses(tmp_path / "b/metrics.jsonl")
    assert len(curve) == 12 and curve[-1] < curve[0] / 2
    assert weights_digest(resumed) == weights_digest(unbroken) == read_provenance(resumed).weights_sha256
    assert read_provenance(resumed).training_manifest_sha256 == file_digest(labels / "manifest.json")
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(bundled("adapters/base")), resumed)
    assert any(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)
    assert AutoTokenizer.from_pretrained(resumed).chat_template


def test_the_shipped_curator_loads_as_the_docs_show():
    base = AutoModelForCausalLM.from_pretrained(bundled("adapters/base"))
    curator = PeftModel.from_pretrained(base, str(bundled("adapters")), subfolder="step2_supervision/joint_sft")
    assert any(weight.any() for name, weight in curator.named_parameters() if "lora_B" in name)


def test_the_shipped_models_are_what_their_provenance_says(root):
    base, actor, joint = (bundled(f"adapters/{name}") for name in ("base", "actor", "step2_supervision/joint_sft"))
    for folder in (base, actor, joint):
        assert read_provenance(folder).weights_sha256 == weights_digest(folder)
    assert (
        read_provenance(joint).base_weights_sha256 == read_provenance(actor).base_weights_sha256 == weights_digest(base)
    )
    assert read_provenance(joint).training_scenarios == sorted(
        {task_id.split("_")[0] for task_id in root.select("fit")}
    )
