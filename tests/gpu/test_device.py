"""What `make gpu-check` runs. Models go to the GPU if there is one, and nothing is downloaded."""

import asyncio
import json
import random
import sys

import pytest
import torch
from torch.nn.functional import cosine_similarity
from transformers import AutoModelForCausalLM

from actor_rl.models.files import find_weights
from actor_rl.models.loader import load_base, load_model
from actor_rl.recipe import PolicyGradient
from actor_rl.samplers import cached_attention
from actor_rl.samplers.in_process import InProcessSampler
from actor_rl.trainer.parking import Parking
from actor_rl.trainer.token_policy import TokenPolicy
from actor_rl.trainer.token_traces import Tokens
from actor_rl.trainer.trainable import every_weight
from actor_rl.vllm.transfer import new_group, visible_gpus
from benchmarks.rig import serve_chat
from replay.files import bundled
from replay.settings.schema import ModelSettings
from tests.actor_rl.samplers.test_sampler import converse, reference_logprobs
from tests.actor_rl.test_architectures import logprobs_of
from tests.actor_rl.tiny_models import save_tiny
from tests.curator.commands.test_both_ways import PROMPTS, SHOP, clerk, command

GPUS = torch.cuda.device_count()
needs_gpu = pytest.mark.skipif(not GPUS, reason="there is no GPU")
RL = ["train.steps=2", "train.group_size=2", "train.warmup_steps=0", "train.learning_rate=1e-3", "train.weight_decay=9"]


def sets(*settings):
    return [f"--set={setting}" for setting in settings]


@pytest.mark.parametrize(("dtype", "margin"), [("float32", 1e-3), ("bfloat16", 0.15)])
@pytest.mark.parametrize("kind", ["qwen3", "gemma3_text"])
async def test_sampling_gives_the_logprobs_of_a_plain_pass_on_the_cpu(kind, dtype, margin, tmp_path, monkeypatch):
    monkeypatch.setattr(cached_attention, "_LEAST_RUN_BYTES", 2**12)
    weights, settings = find_weights(save_tiny(kind, tmp_path)), ModelSettings(dtype=dtype, temperature=1)
    sampler, plain = (
        InProcessSampler(*load_model(weights, settings), settings),
        AutoModelForCausalLM.from_pretrained(tmp_path),
    )
    for replies in await asyncio.gather(*(converse(sampler, seed, turns=2) for seed in range(6))):
        assert replies[1].logprobs == pytest.approx(reference_logprobs(plain, replies[1], 1), abs=margin)


def test_a_tree_gives_the_gradient_of_plain_passes_on_the_cpu(tmp_path):
    """The prefix is long enough for its branches to be recomputed. A GPU trains in bfloat16."""
    weights, rng = find_weights(save_tiny("qwen3", tmp_path)), random.Random(0)
    prefix, *answers = (tuple(rng.randrange(900) for _ in range(length)) for length in (1100, 5, 9, 30))
    trained = every_weight(load_base(weights, ModelSettings()), PolicyGradient(gradient_checkpointing=True))
    samples = [Tokens(prefix + answer, tuple(range(1100, 1100 + len(answer)))) for answer in answers]
    TokenPolicy(trained.live, trained.reference, 1).score(samples)[0].sum().backward()
    plain = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.cat([logprobs_of(plain, prefix, answer) for answer in answers]).sum().backward()
    ours, theirs = (
        torch.cat([p.grad.flatten().cpu() for p in side]) for side in (trained.parameters, plain.parameters())
    )
    assert cosine_similarity(ours, theirs, 0) > 0.99 and 0.95 < ours.norm() / theirs.norm() < 1.05


@pytest.fixture(scope="module")
def repaired(tmp_path_factory):
    run = tmp_path_factory.mktemp("shop") / "run"
    with serve_chat(clerk) as url:
        actor = ["--actor", "m", "--actor-url", url, *sets(f"actor.prompt={PROMPTS[0]}")]
        command("collect", "--world", f"{SHOP}:Shop", "--tasks", "all", "--out", run, *actor)
        command("repair", run, "--curator", "m", "--curator-url", url)
        command("replay", run, "--id", "Ana", "--step", 0, "--hint", "Go on.")
        yield run


def test_a_curator_learns_by_sft_dpo_and_grpo(repaired, metrics, tmp_path):
    start = "adapters/base"
    for stage, chosen in {
        "sft": ["epochs=3"],
        "dpo": ["epochs=2"],
        "grpo": [*RL, "train.failures_per_step=1", "curator.turn_tokens=8"],
    }.items():
        settings = sets(f"labels={repaired}", f"curator.name={start}", *chosen)
        command("train", stage, bundled(f"configs/starter/{stage}.toml"), "--out", tmp_path / stage, *settings)
        start = tmp_path / stage / "final"
    for first, *_, last in (metrics(tmp_path / stage) for stage in ("sft", "dpo")):
        assert last["loss"] <= first["loss"] and first["grad_norm"] > 0
    assert all(line["logprob_gap"] < 0.05 for line in metrics(tmp_path / "grpo"))


def test_an_actor_is_distilled(repaired, metrics, tmp_path):
    command("actor", "distil", repaired, "--actor", "adapters/actor", "--out", tmp_path, *sets("distil.epochs=3"))
    assert metrics(tmp_path)[-1]["loss"] < metrics(tmp_path)[0]["loss"]


@pytest.mark.parametrize("way", ["alone", pytest.param("ddp", marks=needs_gpu), pytest.param("fsdp", marks=needs_gpu)])
def test_canopy_stays_on_policy(way, launcher, metrics, tmp_path, monkeypatch):
    """With a rank on each of the first two GPUs. Other tests run two ranks on the CPU."""
    (config := tmp_path / "actor.toml").write_text('actor.name = "adapters/actor"\ntrain.tasks = "all"')
    words = ["actor", "train", str(config), "--world", f"{SHOP}:Shop", "--out", str(tmp_path / "out")]
    words += sets(*RL, "train.tasks_per_step=1", "actor.max_tokens=8")
    if way == "alone":
        command(*words)
    else:
        monkeypatch.setitem(launcher.common, "ACCELERATE_USE_FSDP", json.dumps(way == "fsdp"))
        launcher.spawn([sys.executable, "-m", "curator", *words], ranks=min(GPUS, 2))
    first, second = metrics(tmp_path / "out")
    assert second["kl"] > first["kl"] and second["logprob_gap"] < 0.05


@needs_gpu
def test_parking_frees_the_gpu_and_loses_nothing():
    layer = torch.nn.Linear(1024, 1024, device="cuda")
    weight, before = layer.weight.detach().cpu(), torch.cuda.memory_allocated()
    (parking := Parking([layer], torch.device("cuda"))).park([])
    assert torch.cuda.memory_allocated() <= before - weight.nbytes
    parking.restore()
    assert layer.weight.cpu().equal(weight)


@needs_gpu
def test_a_weight_transfer_finds_the_gpus_and_the_id_of_its_group(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    group, device, connect, unique_id = new_group(1)
    connect()
    group.broadcast(torch.ones(4, device=device), 0).wait()
    assert len(unique_id()) == 128 and len(visible_gpus()) == GPUS
    group.abort()
