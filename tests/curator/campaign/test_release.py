"""What is committed under adapters/, prompts/ and results/."""

import json
import shutil

import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from curator.cli.main import app
from curator.curators.provenance import read_provenance, weights_digest
from curator.evaluation.summary import summarise
from curator.report.tables import to_markdown
from curator.starter.program import solution
from replay.files import bundled
from replay.records import Row, scenario_of
from replay.store.jsonl import read_records

ADAPTERS = [
    *(f"step2_supervision/{name}" for name in ("selector_sft", "decoder_sft", "decoder_dpo", "joint_sft", "joint_dpo")),
    "step3_grpo/R6-SFT/joint",
    *(f"step3_grpo/{arm}/{role}" for arm in ("R2-SFT", "R4-SFT", "R2-DPO") for role in ("selector", "decoder")),
]
FILES = {"adapter_config.json", "adapter_model.safetensors", "tokenizer.json", "tokenizer_config.json"}
FILES |= {"chat_template.jinja", "README.md", "mix_provenance.json"}


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.mark.parametrize("subfolder", ADAPTERS)
def test_an_adapter_loads_with_peft_alone_and_is_what_its_provenance_says(subfolder, root):
    base, folder = AutoModelForCausalLM.from_pretrained(bundled("adapters/base")), bundled(f"adapters/{subfolder}")
    model = PeftModel.from_pretrained(base, str(bundled("adapters")), subfolder=subfolder)
    assert any(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)
    assert AutoTokenizer.from_pretrained(folder).chat_template
    assert {file.name for file in folder.iterdir()} == FILES and "not CuratorRL's" in (folder / "README.md").read_text()

    provenance = read_provenance(folder)
    assert provenance.weights_sha256 == weights_digest(folder) != provenance.parent_weights_sha256
    assert (provenance.base, provenance.base_weights_sha256) == (
        "adapters/base",
        weights_digest(bundled("adapters/base")),
    )
    assert provenance.parent_weights_sha256 == (provenance.parent and weights_digest(bundled(provenance.parent)))
    assert provenance.training_scenarios == sorted(set(map(scenario_of, root.select("fit"))))


def test_the_recommended_adapter_loads_with_peft_alone_and_never_saw_dev(root):
    base, folder = AutoModelForCausalLM.from_pretrained(bundled("adapters/base")), bundled("adapters/recommended")
    assert any(w.any() for name, w in PeftModel.from_pretrained(base, folder).named_parameters() if "lora_B" in name)
    provenance = read_provenance(folder)
    assert provenance.weights_sha256 == weights_digest(folder)
    assert provenance.training_scenarios == sorted(set(map(scenario_of, root.select("fit"))))


@pytest.mark.parametrize("role", ["selector", "decoder"])
def test_granites_curator_is_what_its_provenance_says_and_never_saw_a_template_that_it_is_measured_on(role):
    provenance = read_provenance(folder := bundled(f"adapters/workbench/curator/{role}"))
    assert (provenance.role, provenance.weights_sha256) == (role, weights_digest(folder))
    for split in ("validation", "dev"):
        measured = {row.scenario for row in read_records(bundled(f"results/workbench/{split}/rows.jsonl"), Row)}
        assert measured and provenance.training_scenarios and measured.isdisjoint(provenance.training_scenarios)


@pytest.mark.parametrize("study", ["results", "results/recommended", "results/workbench"])
@pytest.mark.parametrize("split", ["validation", "dev"])
def test_the_tables_follow_from_the_rows(study, split):
    tables = to_markdown(summarise(read_records(bundled(f"{study}/{split}/rows.jsonl"), Row)), [])
    assert bundled(f"{study}/{split}/tables.md").read_text().startswith(tables.rstrip())


def test_the_manifest_lists_what_is_committed():
    assert command("adapters", "verify", bundled("")).exit_code == 0
    listed = json.loads(command("adapters", "list", bundled(""), "--json").stdout)["adapters"]
    assert {f"adapters/{name}" for name in (*ADAPTERS, "base", "actor")} <= {entry["path"] for entry in listed}


def test_verify_names_each_difference(tmp_path):
    prompts = shutil.copytree(bundled("prompts/starter"), tmp_path / "prompts")
    assert command("adapters", "verify", tmp_path).exit_code == 2
    assert command("adapters", "record", tmp_path, "--origin", "first").exit_code == 0
    (prompts / "actor_v1.txt").rename(prompts / "new.txt")
    (prompts / "joint_v1.txt").write_bytes((prompts / "joint_v1.txt").read_bytes().swapcase())
    done = command("adapters", "verify", tmp_path, "--json")
    assert done.exit_code == 1 and json.loads(done.stdout)["problems"] == [
        "prompts/actor_v1.txt is missing",
        "prompts/joint_v1.txt has changed",
        "prompts/new.txt is not listed",
    ]
    command("adapters", "record", tmp_path, "--origin", "second")
    origins = [entry["origin"] for entry in json.loads((tmp_path / "MANIFEST.json").read_text())["files"]]
    assert origins == ["first", "second", "second", "first"]


def test_the_readme_loads_a_selector_and_a_decoder(tmp_path, monkeypatch, capsys, tasks):
    task = tasks["alarms-01_1"]
    steps = [{"reply": "", "code": code, "output": "3"} for code in solution(task)]
    failure = {"id": "t", "task_id": task.id, "actor": "a", "instruction": task.instruction, "steps": steps}
    failure |= {"messages": [{"role": "user", "content": ""}], "verdict": {"passed": False, "score": 0}}
    (tmp_path / "runs/demo").mkdir(parents=True)
    (tmp_path / "runs/demo/trajectories.jsonl").write_text(json.dumps(failure))
    (tmp_path / "adapters").symlink_to(bundled("adapters"))
    monkeypatch.chdir(tmp_path)
    exec(bundled("README.md").read_text().rpartition("```python")[2].partition("```")[0], names := {})
    assert set(names["model"].peft_config) == {"selector", "decoder"}
    assert set(json.loads(capsys.readouterr().out)) == {"repair_hint"}
