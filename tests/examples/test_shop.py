"""The example world, through the whole loop, with nothing written for it but its class."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM
from typer.testing import CliRunner

from benchmarks.rig import completion, serve_chat
from curator.cli.main import app

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
WORLD = f"{ROOT}/examples/shop.py:Shop"
HINT = {"step_id": 0, "repair_hint": "Look the order up first."}


def curator(*arguments):
    done = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


def answer(request):
    """As an actor, it guesses the order's number unless it has a hint. As a curator, it gives that hint."""
    first, last = request["messages"][0]["content"], request["messages"][-1]["content"]
    if "tools" not in request:
        assert "Call: refund(order=1)" in first and "find_order(customer)" in first
        return json.dumps(HINT)
    if "refunded" in last:
        return "Done."
    if last.isdigit() or "Guidance:" not in first:
        name, arguments = "refund", {"order": int(last) if last.isdigit() else 1}
    else:
        name, arguments = "find_order", {"customer": re.match(r"Refund (\w+)", first)[1]}
    return completion(None, "tool_calls", tool_calls=[{"function": {"name": name, "arguments": json.dumps(arguments)}}])


def test_the_readme_shows_this_world():
    shown = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert shown in (ROOT / "examples/shop.py").read_text()


def test_collect_repair_label_and_train_a_curator(tmp_path):
    run, labels, sft = (tmp_path / name for name in ("run", "labels", "sft"))
    (config := tmp_path / "label.toml").write_text('tasks = "train"\ncandidates = 1')
    with serve_chat(answer) as url:
        actor = ["--world", WORLD, "--actor", "m", "--actor-url", url]
        assert curator("collect", *actor, "--tasks", "all", "--out", run)["failed"] == 4
        figures = curator("repair", run, "--curator", "m", "--curator-url", url)["systems"]["Joint zero-shot"]["macro"]
        assert (figures["n"], figures["repair_at_3"], figures["base_at_3"]) == (4, 1, 0)
        assert (
            curator("label", config, *actor, "--teacher", "m", "--teacher-url", url, "--out", labels)["examples"] == 3
        )
    assert curator("check", run)["reproduces"] == 4

    # Without its provenance, the starter base is a model that knows no prompt.
    shutil.copytree(ROOT / "adapters/base", base := tmp_path / "base", ignore=shutil.ignore_patterns("mix_*"))
    config.write_text(f'labels = "{labels}"\nepochs = 3\n[curator]\nname = "{base}"\ncontext_tokens = 2048')
    curator("train", "sft", config, "--out", sft)
    assert json.loads((sft / "final/mix_provenance.json").read_text())["settings"]["prompt"].startswith(
        "prompts/curator/"
    )
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), sft / "final")
    assert any(weight.any() for name, weight in adapted.named_parameters() if "lora_B" in name)


def test_two_steps_of_actor_rl(tmp_path, metrics):
    save_guesser(actor := tmp_path / "actor")
    (config := tmp_path / "actor.toml").write_text("[actor]\nmax_tokens = 1\n[train]\nsteps = 2\ngroup_size = 8")
    curator("actor", "train", config, "--world", WORLD, "--actor", actor, "--out", tmp_path / "rl")
    lines = metrics(tmp_path / "rl")
    assert [(0 < line["reward"] < 1, line["quarantined"]) for line in lines] == [(True, 0)] * 2
    before, after = (AutoModelForCausalLM.from_pretrained(own).lm_head.weight for own in (actor, tmp_path / "rl/final"))
    assert not torch.equal(before, after)


def save_guesser(folder):
    """A random model with so few tokens that it often refunds the right order: three of them are whole calls."""
    calls = [f'<tool_call>{{"name": "refund", "arguments": {{"order": {order}}}}}</tool_call>' for order in (7, 8, 9)]
    words = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    tokenizer.add_tokens(calls)
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}<end>{% endfor %}"
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
    Qwen3ForCausalLM(Qwen3Config(vocab_size=len(tokenizer), num_hidden_layers=1, **shape)).save_pretrained(folder)


def test_training_stops_before_it_learns_where_the_check_raises(tmp_path):
    world = tmp_path / "shop.py"
    world.write_text(
        (ROOT / "examples/shop.py").read_text() + "\n\nclass Typo(Shop):\n    def check(self, reply):\n        slef\n"
    )
    (config := tmp_path / "actor.toml").write_text("[train]\nsteps = 2\ngroup_size = 2\ntasks_per_step = 2")
    flags = ["--world", f"{world}:Typo", "--actor", "adapters/actor", "--max-turns", "1", "--out", tmp_path / "out"]
    done = CliRunner().invoke(app, ["actor", "train", *map(str, [config, *flags]), "--set", "actor.max_tokens=4"])
    assert done.exit_code == 1 and "4 of 4 episodes" in done.output and "NameError" in done.output
    assert not list((tmp_path / "out").glob("checkpoint*"))
