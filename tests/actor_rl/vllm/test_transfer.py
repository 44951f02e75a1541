"""What a server must have in common with the trainer, for whole weights to reach it from memory."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from actor_rl.models.files import find_weights
from actor_rl.models.loader import load_base
from actor_rl.recipe import PolicyGradient
from actor_rl.trainer.trainable import every_weight
from actor_rl.vllm import transfer
from actor_rl.vllm.host import open_host
from replay.errors import BadInput, Fatal
from replay.settings.schema import ActorSettings
from tests.actor_rl.tiny_models import save_tiny, shake
from tests.actor_rl.vllm.test_vllm import ACTOR, DEV, vllm


@pytest.mark.parametrize("flags", [[], ["--language-model-only"]])
async def test_a_model_with_a_vision_tower_is_served_without_it(tmp_path, monkeypatch, flags):
    monkeypatch.setattr(transfer, "visible_gpus", lambda: {"GPU-0": torch.device("cpu")})
    weights = find_weights(base := save_tiny("qwen3_5", tmp_path))
    own = every_weight(load_base(weights, ActorSettings()), PolicyGradient())
    shake(own.parameters)
    env = DEV | {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}
    with vllm(base, "--weight-transfer-config", '{"backend": "ipc"}', *flags, env=env) as server:
        async with open_host(weights, ActorSettings(name=base, vllm=server.url)) as host:
            await (way := transfer.IpcTransfer(host.server)).open()
            with nullcontext() if flags else pytest.raises(Fatal, match="needs --language-model-only"):
                await way.send(own.checkpoint())
        assert all(map(torch.equal, server.routes.engine.model.network.parameters(), own.parameters))


@pytest.mark.parametrize(
    ("ours", "message"), [("2.29.7", r"NCCL 2.30.7, and this process 2.29.7.* 2.14.0"), ("2.30.7", "GPU")]
)
async def test_another_nccl_is_refused_before_anything_waits_for_it(monkeypatch, ours, message):
    installed = [SimpleNamespace(name="nvidia-nccl-cu13", version=ours)]
    monkeypatch.setattr(transfer, "metadata", SimpleNamespace(distributions=lambda: installed))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with vllm(ACTOR, env=DEV) as server:
        async with open_host(find_weights(ACTOR), ActorSettings(name=ACTOR, vllm=server.url)) as host:
            with pytest.raises(BadInput, match=message):
                await transfer.NcclTransfer(host.server).open()
