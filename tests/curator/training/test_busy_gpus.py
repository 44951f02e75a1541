"""Learning beside sampling, taking turns on shared GPUs, and weights that go without the disk."""

import asyncio
import json
import secrets
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from actor_rl.canopy import CanopyTrainer
from actor_rl.trainer.parking import Parking
from actor_rl.trainer.policy_gradient import Learner
from actor_rl.vllm import transfer
from curator.commands.actor import examine_actor, train_actor
from curator.commands.train_curator import train_by_grpo
from replay.errors import BadInput, Fatal
from replay.files import bundled
from tests.curator.training.test_on_vllm import FLAGS, MODES, SMALL
from tests.vllm_server import serve
from tests.vllm_server.transfer import STORES, gloo_group

CPU = torch.device("cpu")
TWO_GROUPS = SMALL | {"train.tasks": "notes-08_1,notes-08_2", "train.group_size": 2, "train.max_logprob_gap": 1e-4}
SHARED = {"train.share_gpus": True}
IPC, NCCL = SHARED | {"train.weight_transfer": "ipc"}, {"train.weight_transfer": "nccl"}


class LateGloo:
    """Like an NCCL group, it meets the others only when it is told to connect."""

    def __init__(self, size):
        self.size, self.store, self.id = size, dist.HashStore(), secrets.token_bytes(128)
        STORES[self.id] = self.store

    def connect(self):
        group = gloo_group(self.store, 0, self.size)
        self.allreduce, self.broadcast = group.allreduce, group.broadcast

    def abort(self):
        del STORES[self.id]


@pytest.fixture
def no_gpu_needed(monkeypatch):
    def new_group(size):
        group = LateGloo(size)
        return group, CPU, group.connect, lambda: group.id

    monkeypatch.setattr(transfer, "visible_gpus", lambda: {"GPU-1": CPU, "GPU-0": CPU})
    monkeypatch.setattr(transfer, "new_group", new_group)
    monkeypatch.setattr(transfer, "metadata", SimpleNamespace(distributions=list))
    monkeypatch.setattr(transfer, "_CHUNK_BYTES", 2**20)


@contextmanager
def server_for(chosen, model="actor", env=None):
    flags = ["--enable-sleep-mode"] * ("train.share_gpus" in chosen)
    if backend := chosen.get("train.weight_transfer"):
        flags += ["--weight-transfer-config", json.dumps({"backend": backend}), "-tp", "2" if backend == "ipc" else "1"]
    env = {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"} if env is None else env
    with serve([str(bundled(f"adapters/{model}")), *FLAGS, *flags], MODES | env) as server:
        yield server


@pytest.fixture
def watch_turns(monkeypatch):
    """Notes, for each completion and each update, which side had the GPUs."""
    parked, seen, park, restore, take = set(), set(), Parking.park, Parking.restore, Learner.take

    def watch(server):
        def note(what):
            seen.add((what, bool(parked), bool(server.routes.engine.model.asleep)))

        monkeypatch.setattr(Parking, "park", lambda own, others: (park(own, others), parked.add(own)))
        monkeypatch.setattr(Parking, "restore", lambda own: (note("restored"), restore(own), parked.discard(own)))
        monkeypatch.setattr(Learner, "take", lambda *given: (note("learned"), take(*given))[1])
        server.hooks["/v1/completions"] = lambda _, answer: (note("sampled"), answer())[1]
        return seen

    return watch


def weights(folder):
    return torch.cat([own.flatten() for own in load_file(folder / "final" / "model.safetensors").values()])


async def test_every_way_stays_on_policy_and_trains_the_same_weights(job, no_gpu_needed, tmp_path):
    for name, chosen in {"disk": {}, "shared": SHARED, "ipc": IPC, "nccl": NCCL}.items():
        with server_for(chosen) as server:
            lines = await train_actor(
                *job("actor", tmp_path / name, **TWO_GROUPS | chosen | {"actor.vllm": server.url})
            )
            assert not server.routes.engine.paused
        paths = [path for path, _ in server.requests]
        assert lines[1]["kl"] > 0 and paths.count("/collective_rpc") == (2 if name in ("disk", "shared") else 0)
        assert (paths.count("/update_weights") > 2) == (name in ("ipc", "nccl"))
        assert all(0 < line[f"{side}_idle"] < 1 for line in lines for side in ("learner", "sampler"))
        # AdamW magnifies the rounding of the few gradients that are nearly 0. A step moves a weight by 3e-4.
        assert (weights(tmp_path / name) - weights(tmp_path / "disk")).abs().mean() < 1e-6


async def test_a_group_is_learned_from_while_a_slower_one_is_played(job, monkeypatch, until, tmp_path):
    gathered, gather, rollout = [], Learner.gather, CanopyTrainer._rollout

    async def slow_at_first(trainer, task_id, number, seed):
        if number == 0:
            await until(lambda: gathered)
        return await rollout(trainer, task_id, number, seed)

    monkeypatch.setattr(Learner, "gather", lambda learner, part: (gather(learner, part), gathered.append(len(part))))
    monkeypatch.setattr(CanopyTrainer, "_rollout", slow_at_first)
    with server_for({}) as server:
        chosen = TWO_GROUPS | {"actor.vllm": server.url, "train.steps": 1}
        (line,) = await train_actor(*job("actor", tmp_path, **chosen))
    assert gathered == [2, 2] and line["updates"] == 1 and line["action_tokens"] == line["tokens"]


@pytest.mark.parametrize("chosen", [IPC, SHARED | {"lora": {"r": 2}}], ids=["whole", "adapter"])
async def test_on_shared_gpus_one_side_has_always_made_room(job, no_gpu_needed, watch_turns, tmp_path, chosen):
    with server_for(chosen) as server:
        seen = watch_turns(server)
        await train_actor(*job("actor", tmp_path, **TWO_GROUPS | chosen | {"actor.vllm": server.url}))
    assert seen == {("sampled", True, False), ("restored", True, True), ("learned", False, True)}


async def test_a_curator_takes_turns_with_its_server_too(job, labels, watch_turns, tmp_path):
    train = {"steps": 2, "failures_per_step": 1, "steps_per_failure": 2, "hints_per_step": 2, "share_gpus": True}
    train |= {"warmup_steps": 0, "gate": False, "weight_decay": 100}
    with server_for(SHARED, "base") as server:
        seen, chosen = watch_turns(server), {"labels": str(labels), "train": train, "curator.vllm": server.url}
        _, line = await train_by_grpo(*job("grpo-r2-sft", tmp_path, **chosen))
    assert {own for own in seen if own[0] != "restored"} == {("sampled", True, False), ("learned", False, True)}
    assert line["kl/selector"] > 0 and line["logprob_gap"] < 1e-3 and 0 < line["sampler_idle"] < 1


@pytest.mark.parametrize("route", ["/update_weights", "/finish_weight_update"])
@pytest.mark.parametrize("chosen", [IPC, NCCL], ids=["ipc", "nccl"])
async def test_a_broken_transfer_is_not_sent_again_and_the_command_continues(
    job, no_gpu_needed, tmp_path, chosen, route
):
    with server_for(chosen) as server:
        made = job("actor", tmp_path, **TWO_GROUPS | chosen | {"actor.vllm": server.url, "train.steps": 1})
        server.fake(route, 503)
        with pytest.raises(Fatal, match=f"refused {route}"):
            await asyncio.wait_for(train_actor(*made), 60)
        assert [path for path, _ in server.requests].count(route) == 1
        server.hooks.clear()
        assert len(await train_actor(*made)) == 1


async def test_another_command_neither_waits_for_a_sleeping_server_nor_wakes_it(exam, tmp_path):
    with server_for(SHARED) as server:
        server.routes.engine.pause("abort", clear_cache=True)
        with pytest.raises(Fatal, match=f"is asleep.*curl -X POST {server.url.removesuffix('/v1')}/wake_up"):
            await examine_actor(*exam("actor", tmp_path, **{"actor.vllm": server.url}))
        assert server.routes.engine.paused


@pytest.mark.parametrize(
    ("chosen", "started", "message"),
    [
        (NCCL, {}, '--weight-transfer-config \'{"backend": "nccl"}\''),
        (IPC, IPC, "VLLM_ALLOW_INSECURE_SERIALIZATION=1"),
        (IPC, SHARED, "sees 2 GPU.s., and .* runs on 1"),
        (NCCL | {"lora": {"r": 2}}, NCCL, "takes an adapter only from files"),
        (SHARED | {"actor.vllm": ""}, {}, "are for a model on vLLM"),
    ],
)
async def test_what_is_missing_is_named(job, no_gpu_needed, tmp_path, chosen, started, message):
    with server_for(started, env={}) as server, pytest.raises((BadInput, Fatal), match=message):
        await train_actor(*job("actor", tmp_path, **SMALL | {"actor.vllm": server.url} | chosen))


async def test_without_a_gpu_weights_go_only_by_disk(job, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for chosen in (IPC, NCCL):
        with server_for(chosen) as server, pytest.raises(BadInput, match="no GPU to send weights from"):
            await train_actor(*job("actor", tmp_path, **SMALL | chosen | {"actor.vllm": server.url}))
