import asyncio
import json
import shutil
from contextlib import asynccontextmanager, nullcontext

import pytest
import torch
from safetensors.torch import load_file, save_file

from actor_rl.models.adapters import AdapterSet
from actor_rl.models.files import find_weights
from actor_rl.models.loader import load_base, load_model, load_tokenizer
from actor_rl.recipe import Lora, PolicyGradient
from actor_rl.samplers.in_process import InProcessSampler
from actor_rl.trainer.token_policy import TokenPolicy
from actor_rl.trainer.token_traces import Tokens
from actor_rl.trainer.trainable import every_weight, one_adapter
from actor_rl.vllm.host import open_host
from actor_rl.vllm.publisher import Publisher, prepare
from actor_rl.vllm.sampler import VllmSampler
from replay.errors import BadInput, Fatal, Fault
from replay.files import bundled
from replay.protocols import Request
from replay.records import Message
from replay.settings.schema import ActorSettings
from tests.actor_rl.tiny_models import save_tiny, shake
from tests.vllm_server import serve

ACTOR, ADAPTER = "adapters/actor", "adapters/step2_supervision/joint_sft"
ASKED = [Message(role="user", content="Task: tell me, in many words and at some length, how many alarms I have. " * 2)]
DEV, LORA = {"VLLM_SERVER_DEV_MODE": "1"}, {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
PROCESSED = ("--logprobs-mode", "processed_logprobs")


def vllm(model=ACTOR, *flags, env=None):
    return serve([str(bundled(model)), "--port", "0", "--dtype", "float32", *flags], env)


@asynccontextmanager
async def sampler_on(server, name=ACTOR, ancestors=(), **chosen):
    settings, weights = ActorSettings(name=name, vllm=server.url, **chosen), find_weights(str(name))
    async with open_host(weights, settings, ancestors) as host:
        yield VllmSampler(await host.serve(weights), weights, load_tokenizer(weights), settings)


def gap(reply, mount, temperature):
    """Between the log-probabilities that came with a reply, and those of the model in this process."""
    with torch.no_grad():
        own, _ = TokenPolicy(mount, mount, temperature).score([Tokens.of(reply)])
    return float((own - torch.tensor(reply.logprobs)).abs().max())


def mount_of(name):
    weights = find_weights(str(name))
    return AdapterSet(load_base(weights, ActorSettings())).load("it", weights)


@pytest.fixture
def changed(tmp_path):
    """The actor with other weights, and with sampling defaults as Qwen3 has."""
    folder = shutil.copytree(bundled(ACTOR), tmp_path / "changed")
    tensors, rng = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    noisy = {key: value + 0.1 * torch.randn(value.shape, generator=rng) for key, value in tensors.items()}
    save_file(noisy, folder / "model.safetensors", {"format": "pt"})
    defaults = {"do_sample": True, "eos_token_id": 1, "top_k": 2, "top_p": 0.5, "repetition_penalty": 1.5}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    return str(folder)


@pytest.mark.parametrize("name", [ACTOR, ADAPTER])
async def test_a_conversation_has_the_ids_that_it_has_in_this_process(name):
    settings = ActorSettings(temperature=0, keep_thinking=True)
    local = InProcessSampler(*load_model(find_weights(name), settings), settings)
    with vllm(ACTOR if name == ACTOR else "adapters/base", "--enable-lora", env=LORA) as server:
        async with sampler_on(server, name, temperature=0, keep_thinking=True) as served:
            messages, ours, theirs = list(ASKED), None, None
            for limit in (200, 5, 200):
                ours = await local.reply(Request(messages, 0, limit, ours))
                theirs = await served.reply(Request(messages, 0, limit, theirs))
                assert (theirs.text, theirs.prompt_ids, theirs.token_ids) == (
                    ours.text,
                    ours.prompt_ids,
                    ours.token_ids,
                )
                messages += [Message(role="assistant", content=ours.text), Message(role="user", content="Output:\n3")]
            assert await served.reply(Request(ASKED * 40, 0, 10)) is None
        async with sampler_on(server, name):
            assert [path for path, _ in server.requests].count("/v1/load_lora_adapter") == (name == ADAPTER)


async def test_it_samples_at_our_settings_and_not_at_the_models_defaults(changed):
    with vllm(changed, *PROCESSED) as server:
        async with sampler_on(server, changed, temperature=0.9) as served:
            one, again, other = [await served.reply(Request(ASKED, seed, 20)) for seed in (1, 1, 2)]
    assert one.token_ids == again.token_ids != other.token_ids
    assert min(one.logprobs) < -1 and gap(one, mount_of(changed), 0.9) < 1e-3


async def test_a_server_gets_a_descendant_of_its_model_and_no_stranger(changed):
    with vllm(ACTOR, *PROCESSED, env=DEV) as server:
        with pytest.raises(BadInput, match=f"runs adapters/actor, and not {changed}"):
            async with sampler_on(server, changed):
                pass
        async with sampler_on(server) as first:
            await first.reply(Request(ASKED, 1, 5))
            async with sampler_on(server, changed, [ACTOR]) as second:
                assert gap(await second.reply(Request(ASKED, 1, 20)), mount_of(changed), 0.6) < 1e-3
            with pytest.raises(Fatal, match="given another model meanwhile"):
                await first.reply(Request(ASKED, 1, 5))
        async with sampler_on(server) as restored:
            assert gap(await restored.reply(Request(ASKED, 1, 20)), mount_of(ACTOR), 0.6) < 1e-3


async def test_a_reload_that_was_cut_short_is_not_trusted(changed):
    with vllm(ACTOR, *PROCESSED, env=DEV) as server:
        server.fake("/resume", 500, times=1)
        with pytest.raises(Fatal, match="refused /resume"):
            async with sampler_on(server, changed, [ACTOR]):
                pass
        async with sampler_on(server) as served:
            assert gap(await served.reply(Request(ASKED, 1, 20)), mount_of(ACTOR), 0.6) < 1e-3


async def test_a_broken_reply_is_retried_and_then_a_fault():
    def aborted(body, answer):
        status, reply = answer()
        reply["choices"][0]["finish_reason"] = "abort"
        return status, reply

    with vllm() as server:
        async with sampler_on(server, retry_seconds=0.6) as served:
            server.fake("/v1/completions", 503, times=1)
            assert await served.reply(Request(ASKED, 1, 5))
            server.hooks["/v1/completions"] = aborted
            with pytest.raises(Fault, match="broke off the reply"):
                await served.reply(Request(ASKED, 1, 5))


@asynccontextmanager
async def training_on(server, out, lora, name=ACTOR):
    settings, start = ActorSettings(name=name, vllm=server.url, temperature=0.9), find_weights(name)
    model = load_base(start, settings)
    own = (
        one_adapter(AdapterSet(model), "it", start, lora, PolicyGradient())
        if lora
        else every_weight(model, PolicyGradient())
    )
    async with open_host(start, settings) as host:
        base = await prepare(host, adapters=bool(lora))
        async with Publisher(base, host.whole, {"it": own}, out).opened() as publisher:
            yield own, publisher, VllmSampler(publisher.served["it"], start, load_tokenizer(start), settings)


@pytest.mark.parametrize("lora", [None, Lora(r=4)], ids=["full", "lora"])
async def test_each_update_reaches_the_server_and_no_prefix_outlives_it(tmp_path, lora):
    torch.manual_seed(0)
    with vllm(ACTOR, *PROCESSED, "--enable-lora", env=DEV | LORA) as server:
        async with training_on(server, tmp_path, lora) as (own, publisher, sampler):
            for step in (1, 2, 2):
                await publisher.publish(step)
                replies = await asyncio.gather(*(sampler.reply(Request(ASKED, seed, 12)) for seed in (1, 2)))
                assert max(gap(reply, own.live, 0.9) for reply in replies) < 1e-3
                assert len(list(tmp_path.glob("served/*"))) == 1
                for parameter in own.parameters:
                    parameter.data += 0.05 * torch.randn_like(parameter)
                assert max(gap(reply, own.live, 0.9) for reply in replies) > 0.01
    paths = [path for path, _ in server.requests]
    assert paths.count("/v1/load_lora_adapter") == paths.count("/v1/unload_lora_adapter") == 3 * bool(lora)
    assert paths.count("/reset_prefix_cache") == 3 * (not lora) and not (tmp_path / "served").exists()


@pytest.mark.parametrize(
    ("flags", "env", "lora", "message"),
    [
        ((), DEV, None, "--logprobs-mode processed_logprobs"),
        (PROCESSED, {}, None, "VLLM_SERVER_DEV_MODE=1"),
        ((*PROCESSED, "--enable-lora"), {}, Lora(), "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        (PROCESSED, LORA, Lora(), "(?i)refused /v1/load_lora_adapter.*lora"),
        ((*PROCESSED, "--enable-lora"), LORA, Lora(r=32), "max_lora_rank"),
        (("--max-model-len", "512"), DEV, None, "--max-model-len 1024"),
        (("--api-key", "secret"), DEV, None, "refused the key"),
    ],
)
async def test_a_server_that_was_started_wrongly_is_named(tmp_path, flags, env, lora, message):
    with vllm(ACTOR, *flags, env=env) as server, pytest.raises((BadInput, Fatal), match=message):
        async with training_on(server, tmp_path, lora) as (_, publisher, _):
            await publisher.publish(1)


async def test_an_adapter_that_the_server_ignores_stops_the_run(tmp_path):
    folder = shutil.copytree(bundled(ADAPTER), tmp_path / "renamed")
    tensors = load_file(path := folder / "adapter_model.safetensors")
    save_file({f"module.{key}": value for key, value in tensors.items()}, path)
    with vllm("adapters/base", "--enable-lora", env=LORA) as server, pytest.raises(Fatal, match="ignores the adapter"):
        async with sampler_on(server, str(folder)):
            pass


async def test_a_qwen3_5_adapter_gets_the_names_that_the_server_has(tmp_path, monkeypatch):
    monkeypatch.setenv("CANOPY_CURATOR_CACHE", str(tmp_path / "cache"))
    base, adapter = save_tiny("qwen3_5", tmp_path / "base"), tmp_path / "adapter"
    with vllm(base, *PROCESSED, "--enable-lora", env=LORA) as server:
        async with training_on(server, tmp_path, Lora(r=2), base) as (own, publisher, sampler):
            shake(own.parameters)
            await publisher.publish(1)
            assert gap(await sampler.reply(Request(ASKED, 1, 4)), own.live, 0.9) < 1e-3
            own.save(adapter)
        async with sampler_on(server, str(adapter)) as served:
            assert gap(await served.reply(Request(ASKED, 1, 4)), own.live, 0.6) < 1e-3
        monkeypatch.setattr("actor_rl.vllm.publisher.for_vllm", lambda folder, *_: folder)
        async with training_on(server, tmp_path, Lora(r=2), base) as (own, publisher, _):
            shake(own.parameters)
            with pytest.raises(Fatal, match="ignores the adapter"):
                await publisher.publish(1)


async def test_the_same_weights_on_another_device_are_no_missed_update(tmp_path):
    with vllm(ACTOR, *PROCESSED, env=DEV) as server:
        async with training_on(server, tmp_path, None) as (_, publisher, _):
            await publisher.publish(1)
        stored = json.loads((tmp_path / "served.json").read_text())
        (own,) = stored["policies"].values()
        own["ours"] = [value + 0.1 for value in own["ours"]]
        for weights, outcome in ((own["weights"], nullcontext()), ("other", pytest.raises(Fatal, match="as before"))):
            own["weights"] = weights
            (tmp_path / "served.json").write_text(json.dumps(stored))
            async with training_on(server, tmp_path, None) as (_, publisher, _):
                with outcome:
                    await publisher.publish(1)


async def test_a_reply_has_the_tokens_that_the_server_took_from_its_cache():
    with vllm(ACTOR, "--enable-prompt-tokens-details") as server:
        async with sampler_on(server) as served:
            first, second = [await served.reply(Request(ASKED, seed, 1)) for seed in (1, 2)]
    assert first.cached_tokens == 0 < second.cached_tokens < second.prompt_tokens and first.cut_off
