import json
import sys

import pytest
import torch
from safetensors.torch import load_file

from curator.commands.actor import train_actor
from curator.commands.launch_commands import launches
from curator.commands.train_curator import train_offline
from curator.plan.choices import Choices
from curator.plan.configs import plan_canopy
from curator.training.recipes import ActorConfig, SftConfig
from replay.files import bundled
from replay.progress import Progress
from replay.settings.loader import merge, parse_overrides, read_toml, validate
from tests.vllm_server import serve


def with_overrides(name, *overrides):
    """The config's table, and the arguments that give it."""
    path = bundled(f"configs/starter/{name}.toml")
    return merge(read_toml(path), parse_overrides(overrides)), [str(path), *(f"--set={own}" for own in overrides)]


async def test_the_printed_lines_train_an_actor_that_one_process_continues(launcher, job, memo_path, metrics, tmp_path):
    small = ["train.tasks=notes-08_1", "train.group_size=6", "train.steps=2", "train.warmup_steps=0"]
    node = ["node.gpus=[1,2]", "node.parallelism=fsdp", "node.servers.actor.gpus=[0]"]
    own = [*small, *node, "train.weight_decay=100", f"out={tmp_path}", f"engine.memo={memo_path}"]
    table, arguments = with_overrides("actor", *own, "actor.vllm=http://localhost:8000/v1")
    served, trainer = launches(validate(ActorConfig, table), ["actor", "train", *arguments])
    with serve([*served.command[2:], "--port", "0"], served.environment) as server:
        done = launcher.run([*trainer.command, "--actor-vllm", server.url, f"--set=actor.vllm={server.url}", "--json"])
    told = {"final": str(tmp_path / "final"), "steps": 2, "quarantined": 0, "reused": {"steps": 0}}
    assert json.loads(done.stdout) == told
    first, second = metrics(tmp_path)
    assert first["kl"] == 0 < second["kl"] and 0 < second["logprob_gap"] < 0.05

    alone = plan_canopy(Choices.of(merge(table, {"train": {"steps": 3}, "actor": {"vllm": ""}})))
    assert (await train_actor(alone, job("actor", tmp_path)[1]))[2]["kl"] > second["kl"]


def test_two_ranks_fit_the_adapter_that_one_does(launcher, labels, metrics, tmp_path):
    own = [f"labels={labels}", "lora.lora_dropout=0", "epochs=2", "batch_size=2", "learning_rate=1e-3"]
    own.append("include_held_out=true")  # As the labels were made.
    train_offline(validate(SftConfig, with_overrides("sft", *own, f"out={tmp_path / 'one'}")[0]), Progress())
    command = [
        sys.executable,
        "-m",
        "curator",
        "train",
        "sft",
        *with_overrides("sft", *own, f"out={tmp_path / 'two'}")[1],
    ]
    launcher.spawn(command)
    one, two = ([(m["loss"], m["grad_norm"]) for m in metrics(tmp_path / name)] for name in ("one", "two"))
    assert len(one) == len(two) > 1 and two[0] == pytest.approx(one[0], rel=1e-3)
    one, two = (load_file(tmp_path / name / "final/adapter_model.safetensors") for name in ("one", "two"))
    one, two = (torch.cat([own[key].flatten() for key in sorted(one) if "lora_B" in key]) for own in (one, two))
    assert (two - one).norm() < 0.01 * one.norm()
