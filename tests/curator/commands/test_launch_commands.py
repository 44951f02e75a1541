import json
import shlex
import sys

import pytest
from accelerate.commands.launch import launch_command_parser
from typer.testing import CliRunner

from curator.cli.main import app
from curator.training.recipes import SftConfig
from replay.errors import BadInput
from replay.files import bundled
from tests.vllm_server import parse

COMMANDS = {"actor": "actor train", "label": "label", "eval": "eval"}
TINY = "vocab_size=64 hidden_size=16 intermediate_size=32 num_hidden_layers=2 num_attention_heads=2"
TINY += " num_key_value_heads=1 head_dim=8"


@pytest.fixture
def invoke(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def run(line):
        monkeypatch.setattr(sys, "argv", ["curator", *shlex.split(line)])
        return CliRunner().invoke(app, sys.argv[1:], catch_exceptions=False)

    return run


@pytest.mark.parametrize("name", sorted({path.stem for path in bundled("configs/h100").iterdir()} - {"play"}))
def test_a_node_recipe_gives_lines_that_vllm_and_accelerate_accept(invoke, tmp_path, name):
    kind = name.partition("-")[0]
    command = f"{COMMANDS.get(kind, f'train {kind}')} configs/h100/{name}.toml"
    *servers, last = found = json.loads(invoke(f"{command} --dry-run --json").stdout)["launches"]
    sharing = [server for server in servers if "--enable-sleep-mode" in server["command"]]
    assert sorted(gpu for launch in found if launch not in sharing for gpu in launch["gpus"]) == list(range(8))
    assert len(sharing) == (kind in ("actor", "grpo")) and all(own["gpus"] == last["gpus"] for own in sharing)
    assert last["line"].endswith(f"curator {command}") and not list(tmp_path.iterdir())
    for server in servers:
        flags = parse(server["command"][2:], server["environment"])
        assert flags.tensor_parallel_size * flags.data_parallel_size == len(server["gpus"])
        assert flags.model.startswith("Qwen/") and flags.host == "127.0.0.1" and flags.max_model_len
        assert flags.dev_mode == (server in sharing) and flags.enable_lora == flags.lora_updates
        assert (flags.weight_transfer_config == {"backend": "ipc"}) == flags.unpickles == (name == "actor")
        assert flags.language_model_only == (name == "actor")
    if kind not in ("label", "eval"):
        flags = launch_command_parser().parse_args(last["command"][2:])
        assert flags.num_processes == len(last["gpus"]) and flags.use_fsdp == (name == "actor")
        assert flags.module and [flags.training_script, *flags.training_script_args] == ["curator", *command.split()]
    printed = invoke(f"{command} --dry-run").stdout
    assert all(launch["line"] in printed and ", ".join(map(str, launch["gpus"])) in printed for launch in found)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("node.gpus=[3,4,5,6,7]", "GPU 3 is given twice"),
        ("node.gpus=[4,5]", "node.servers.curator.gpus must be the same"),
        ("train.share_gpus=false", "set train.share_gpus = true"),
        ("train.weight_transfer=nccl", "for GPUs that are apart"),
        ("node.servers.actor.tensor_parallel=3", "cannot be split into groups of 3"),
        ("actor.vllm=", "gives the actor 0 URLs"),
        ("curator.vllm=http://localhost:8000/v1", "same address"),
    ],
)
def test_a_bad_layout_is_named(invoke, override, message):
    result = invoke(f"train grpo configs/h100/grpo.toml --dry-run --set {override}")
    assert result.exit_code == 2 and message in result.stderr


def test_a_dry_run_refuses_the_settings_that_its_command_would(invoke):
    result = invoke("actor train configs/h100/actor-lora.toml --dry-run --set actor.turn_tokens=5")
    assert result.exit_code == 2 and "leave out actor.turn_tokens" in result.stderr


def test_a_step_has_as_many_examples_on_any_number_of_ranks():
    config = SftConfig(out="", labels="", curator={}, batch_size=4, accumulation=6)
    assert [config.split_batch(ranks) for ranks in (1, 2, 4, 8, 24)] == [(4, 6), (4, 3), (3, 2), (3, 1), (1, 1)]
    with pytest.raises(BadInput, match="24, which 5 processes cannot share"):
        config.split_batch(5)


def test_the_gpu_check_runs_the_trainers(invoke):
    result = invoke(f"gpu --device cpu --tokens 64 --json --set {' --set '.join(TINY.split())}")
    trials = json.loads(result.stdout)["trials"]
    names = ["SFT step", "policy-gradient step", "step on a group", "sampling a group", "selector"]
    assert result.exit_code == 0 and [t["name"] for t in trials] == names
    assert all(t["tokens_per_second"] > 0 and t["peak_gib"] > 0 and t["problem"] is None for t in trials)
    assert invoke("gpu --device cpu").exit_code == 2
    result = invoke("gpu --device cpu --set vocab_size=1000000000000")
    assert result.exit_code == 1 and result.stdout.count("failed: RuntimeError") == 5
