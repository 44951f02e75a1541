"""Repairs as data, as lessons and as signal, in a world of one's own."""

import json
import shutil
from pathlib import Path

import pytest

import curator
from curator.commands.train_curator import labels_for
from replay.files import bundled
from tests.curator.api.desk import CUSTOMERS, HINT, WRONG, Adviser, Clerk, Desk
from tests.docs.pages import blocks

pytestmark = pytest.mark.slow
WORLD = f"{Path(__file__).with_name('desk.py')}:Desk"


@pytest.fixture(scope="module")
def repaired(tmp_path_factory):
    folder = tmp_path_factory.mktemp("desk") / "run"
    with curator.open_run(folder, actor=Clerk(), world=Desk) as run:
        run.collect("train")
        run.collect("dev")
        run.repair(Adviser())
        run.repair(Adviser(WRONG))
    return folder


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    """A tiny random model with Qwen3's way of writing tool calls."""
    from transformers import AutoTokenizer, Qwen3Config, Qwen3ForCausalLM

    from tests.actor_rl.templates import QWEN3

    tokenizer, folder = AutoTokenizer.from_pretrained(bundled("adapters/base")), tmp_path_factory.mktemp("student")
    tokenizer.chat_template = QWEN3.replace(
        "<|assistant|>\n{%- if enable", "{% if add_generation_prompt %}<|assistant|>{% endif %}{%- if enable"
    )
    tokenizer.save_pretrained(folder)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = Qwen3Config(vocab_size=len(tokenizer), num_hidden_layers=1, head_dim=16, **shape)
    Qwen3ForCausalLM(config).save_pretrained(folder)
    return folder


def calls(messages):
    return [call["function"] for message in messages for call in message.get("tool_calls", ())]


def test_a_conversation_has_the_failed_prefix_as_its_prompt_and_no_hint(repaired):
    rows = curator.make_dataset(repaired)
    assert [row["task_id"] for row in rows] == ["Ana", "Ben", "Cy"] and HINT not in json.dumps(rows)
    assert calls(rows[0]["prompt"]) == [{"name": "find_order", "arguments": {"customer": "Ana"}}]
    assert calls(rows[0]["completion"]) == [{"name": "refund", "arguments": {"order": 7}}]
    assert [message["role"] for message in rows[0]["completion"]] == ["assistant", "tool", "assistant"]
    assert [tool["function"]["name"] for tool in rows[0]["tools"]] == ["find_order", "refund"]
    single = curator.make_dataset(repaired, per_step=True)
    assert [(row["step_id"], len(row["completion"])) for row in single] == [(1, 1), (2, 1)] * 3


def test_a_pair_has_a_passing_and_a_failing_continuation_of_one_prompt(repaired):
    first, *others = curator.make_dataset(repaired, "preferences")
    assert first["prompt"] == curator.make_dataset(repaired)[0]["prompt"] and len(others) == 2
    assert calls(first["chosen"]) and first["rejected"] == [{"role": "assistant", "content": "Done."}]


def test_dev_tasks_and_unaided_passes_come_only_when_asked_for(repaired):
    assert {"Gus", "Hal"} < {row["task_id"] for row in curator.make_dataset(repaired, include_held_out=True)}
    assert [row["task_id"] for row in curator.make_dataset(repaired, origin="passes")] == ["Di"]


def test_a_leaking_row_comes_only_when_asked_for(repaired, tmp_path, invoke):
    rows = shutil.copytree(repaired, tmp_path / "run") / "rows.jsonl"
    lines = [json.loads(line) for line in rows.read_text().splitlines()]
    rows.write_text("".join(json.dumps(line | {"leak": line["task_id"] == "Ana"}) + "\n" for line in lines))
    said = invoke("dataset", rows.parent, "--out", tmp_path / "a.jsonl").output
    assert "2 row(s)" in said and "1 that leak the answer" in said and "2 that are on Dev" in said
    assert "3 row(s)" in invoke("dataset", rows.parent, "--out", tmp_path / "a.jsonl", "--include-leaks").output


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"kind": "dpo"}, "sft or preferences"),
        ({"origin": "all"}, "repairs, passes or both"),
        ({"systems": "nobody"}, "no rows of 'nobody'"),
        ({"systems": WRONG}, "holds no proven repair"),
    ],
)
def test_a_dataset_that_cannot_be_made_is_refused(repaired, given, message):
    with pytest.raises(curator.BadInput, match=message):
        curator.make_dataset(repaired, **given)


@pytest.mark.parametrize("name", ["rows.jsonl", "report.html"])
def test_no_file_of_another_kind_is_replaced(repaired, tmp_path, name):
    (file := shutil.copytree(repaired, tmp_path / "run") / name).write_text("<p>Mine</p>" * (name != "rows.jsonl"))
    with pytest.raises(curator.BadInput, match="stays as it is"):
        curator.learn_lessons(file.parent, file, actor=Clerk())


def train_as_the_docs_show(kind, model):
    """On repairs.jsonl. Only the model differs, and what a CPU needs."""
    (code,) = (own for own in blocks(bundled("docs/how-to/improve-agent.md").read_text(), "python") if "trl" in own)
    code = code.replace("Qwen/Qwen3-0.6B", str(model)).replace(
        '"runs/trl"', '"trl", max_steps=1, use_cpu=True, bf16=False'
    )
    exec(code if kind == "sft" else code.replace("SFT", "DPO"), names := {})
    trainer = names["trainer"]
    ids = (
        row["input_ids"] if kind == "sft" else row["prompt_ids"] + row["chosen_ids"] for row in trainer.train_dataset
    )
    assert trainer.state.global_step == 1
    return [*map(trainer.processing_class.decode, ids)]


@pytest.mark.parametrize("kind", ["sft", "preferences"])
def test_trl_trains_on_every_row_as_it_was_written(repaired, student, tmp_path, invoke, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    invoke("dataset", repaired, "--as", kind, "--per-step", "--out", file := tmp_path / "repairs.jsonl")
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    rows = [row for row in rows if calls(row.get("completion") or row["chosen"])]
    orders = [{"order": 7, "day": "2024-01-02"}, {"order": 7.5, "day": "2024-01-03"}, {"day": "2024-01-04", "order": 1}]
    for row, order in zip(rows, orders, strict=True):
        calls(row.get("completion") or row["chosen"])[0]["arguments"] = order
    rows[0]["prompt"][0]["content"] += " 7" * 1100
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    texts = train_as_the_docs_show(kind, student)
    for text, order in zip(texts, orders, strict=True):
        assert json.dumps({"name": "refund", "arguments": order}) in text
        assert "find_order refund" in text and "null" not in text


def test_distillation_trains_on_the_replies_after_the_checkpoint_alone(
    repaired, student, tmp_path, metrics, monkeypatch
):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoTokenizer

    from actor_rl.trainer.policy_gradient import Imitator

    learned, learn, tokenizer = set(), Imitator.learn, AutoTokenizer.from_pretrained(student)

    def watched(self, batch, step):
        for part in (part for experience in batch for part in experience.parts):
            assert HINT not in tokenizer.decode(part.ids)
            learned.add(tokenizer.decode([part.ids[place] for place in part.actions]))
        return learn(self, batch, step)

    monkeypatch.setattr(Imitator, "learn", watched)
    settings = {"distil.epochs": 5, "distil.learning_rate": 0.01}
    final = curator.distil_actor(repaired, tmp_path, actor=student, settings=settings)
    assert len(learned) == 3 and all('"refund"' in text and "Done." in text for text in learned)
    assert not any("find_order" in text or "refunded" in text for text in learned)
    assert metrics(tmp_path)[-1]["loss"] < metrics(tmp_path)[0]["loss"]
    assert json.loads((final / "mix_provenance.json").read_text())["training_scenarios"] == ["Ana", "Ben", "Cy"]
    adapted = AutoPeftModelForCausalLM.from_pretrained(final)
    assert any(weight.any() for name, weight in adapted.named_parameters() if "lora_B" in name)


def test_an_actor_without_weights_cannot_be_distilled(repaired, tmp_path):
    with pytest.raises(curator.BadInput, match="weights are not here"):
        curator.distil_actor(repaired, tmp_path / "out")


def test_a_repaired_run_serves_as_labels(repaired):
    from curator.training.recipes import DpoConfig

    (manifest,) = labels_for(DpoConfig(out="o", labels=str(repaired), curator={"name": "m"})).manifests.values()
    assert (manifest.examples, manifest.pairs, manifest.tasks) == (3, 3, ["Ana", "Ben", "Cy"])


def test_a_true_lesson_is_kept_and_helps_on_dev_and_a_false_one_is_not(repaired, tmp_path):
    report = curator.learn_lessons(repaired, file := tmp_path / "l.json", actor=Clerk(), also_try=WRONG, episodes=2)
    assert [(own["text"], own["status"]) for own in report["lessons"]] == [(HINT, "kept"), (WRONG, "no gain")]
    assert (report["hints"], report["tasks"], report["together"]["gain"]) == (2, 10, 1)
    assert set(json.loads(file.read_text())["scenarios"]) == set(CUSTOMERS) - {"Gus", "Hal"}

    figures = curator.compare_actors(Clerk(), lessons=file, world=Desk, episodes=1, out=tmp_path / "compare")
    assert (figures["split"], figures["a"]["tgc"], figures["b"]["tgc"], figures["b"]["trained_on"]) == ("dev", 0, 1, [])


def test_when_nothing_helps_the_file_holds_no_lesson(repaired, tmp_path):
    report = curator.learn_lessons(
        repaired, file := tmp_path / "l.json", actor=Clerk(), candidates=0, also_try="Smile.", episodes=1
    )
    assert report["together"] is None and json.loads(file.read_text())["lessons"] == []


def test_two_actors_are_compared_task_by_task(tmp_path):
    given = {"world": WORLD, "tasks": "train", "episodes": 2, "out": tmp_path}
    figures = curator.compare_actors(Clerk(), Clerk("Diligent", diligent=True), **given)
    assert figures["changed"] == [{"task_id": name, "a": 0, "b": 2, "episodes": 2} for name in ("Ana", "Ben", "Cy")]
    low, high = figures["difference"]["interval"]
    assert low < figures["difference"]["tgc"] == 0.75 <= high
    with pytest.raises(curator.BadInput, match="the same"):
        curator.compare_actors(Clerk(), **given)


def test_a_curator_object_guides_rl_in_ones_own_world(student, tmp_path, metrics):
    settings = {"actor.name": str(student), "actor.max_tokens": 4, "train.steps": 1, "train.group_size": 2}
    assert curator.train_actor(out=tmp_path, world=Desk, guide=Adviser(), settings=settings).is_dir()
    (line,) = metrics(tmp_path)
    assert (line["all_fail"], line["guided_failures"], line["quarantined"]) == (1, 4, 0)
    assert line["tokens_total"] == 4 * (2 + 2) * 4
