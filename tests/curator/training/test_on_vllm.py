import pytest

from curator.commands.actor import examine_actor, train_actor
from curator.commands.train_curator import train_by_grpo
from curator.curators.from_settings import find_curator
from curator.curators.protocol import APPWORLD_PROMPTS
from curator.repair.rows import failed_ids
from replay.errors import Fatal
from replay.files import bundled
from replay.store.run import read_run
from tests.vllm_server import serve

FLAGS = [
    "--port",
    "0",
    "--dtype",
    "float32",
    "--logprobs-mode",
    "processed_logprobs",
    "--enable-lora",
    "--max-loras",
    "2",
]
MODES = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
SMALL = {"train.tasks": "notes-08_1", "train.group_size": 4, "train.steps": 2, "train.warmup_steps": 0}
SMALL |= {"train.weight_decay": 100, "actor.max_turns": 3}  # The weights move, whatever the rewards.


@pytest.fixture
def actors():
    with serve([str(bundled("adapters/actor")), *FLAGS], MODES) as server:
        yield server


@pytest.fixture(scope="module")
def curators():
    with serve([str(bundled("adapters/base")), *FLAGS], MODES) as server:
        yield server


async def test_an_actor_is_trained_and_then_measured_on_the_server(job, exam, actors, tmp_path):
    chosen = SMALL | {"actor.vllm": actors.url}
    first, second = await train_actor(*job("actor", tmp_path, **chosen))
    assert first["kl"] == 0 < second["kl"] and max(first["logprob_gap"], second["logprob_gap"]) < 1e-4
    chosen |= {"actor.name": str(tmp_path / "final"), "eval": {"tasks": "notes-08_1", "episodes": 1, "enlarged": None}}
    _, (played,) = await examine_actor(*exam("actor", tmp_path, **chosen))
    reloads = [body["kwargs"]["weights_path"] for path, body in actors.requests if path == "/collective_rpc"]
    assert played.verdict and len(reloads) == 3 and reloads[-1] == str(tmp_path / "final")


async def test_training_stops_when_the_server_keeps_its_old_weights(job, actors, metrics, tmp_path):
    made = job("actor", tmp_path, **SMALL | {"actor.vllm": actors.url})
    actors.fake("/collective_rpc", 200, {"results": [None]})
    for _ in range(2):
        with pytest.raises(Fatal, match=r"sampler of step 2 is not on the current policy: .* exactly as before"):
            await train_actor(*made)
    assert len(metrics(tmp_path)) == 1 and not (tmp_path / "final").exists()
    (tmp_path / "served.json").unlink()
    made = job("actor", tmp_path, **SMALL | {"actor.vllm": actors.url, "train.max_logprob_gap": 1e-4})
    with pytest.raises(Fatal, match="sampler of step 2 is not on the current policy: its log-probabilities differ"):
        await train_actor(*made)
    actors.hooks.clear()
    assert len(await train_actor(*made)) == 2


@pytest.mark.parametrize("name", ["step2_supervision/joint_sft", "step3_grpo/R2-DPO"])
async def test_a_served_curator_proposes_what_it_does_in_this_process(labels, curators, name):
    with read_run(labels) as run:
        failures = [run.find(own) for own in failed_ids(run, next(iter(run.header.actors)))[:2]]
    table = {"name": f"adapters/{name}"}
    async with (
        find_curator(table, APPWORLD_PROMPTS).open() as local,
        find_curator(table | {"vllm": curators.url}, APPWORLD_PROMPTS).open() as served,
    ):
        for failure in failures:
            ours, theirs = await local.propose(failure), await served.propose(failure)
            assert theirs.repair and theirs.raw == ours.raw
            assert (theirs.step_probabilities or []) == pytest.approx(ours.step_probabilities or [], rel=1e-3)
    assert bool(ours.step_probabilities) == ("R2" in name) and failures


async def test_factorized_grpo_samples_both_adapters_on_the_server(job, labels, curators, tmp_path):
    train = {"steps": 2, "failures_per_step": 1, "steps_per_failure": 2, "hints_per_step": 2}
    train |= {"warmup_steps": 0, "gate": False, "weight_decay": 100}
    chosen = {"labels": str(labels), "train": train, "curator.vllm": curators.url}
    _, line = await train_by_grpo(*job("grpo-r2-sft", tmp_path, **chosen))
    assert all(line[f"kl{own}"] > 0 and line[f"logprob_gap{own}"] < 1e-3 for own in ("", "/selector"))
    asked = {body["model"].rpartition("-")[0] for path, body in curators.requests if path == "/v1/completions"}
    assert asked >= {f"canopy-as_{role}-{step}" for role in ("selector", "decoder") for step in (1, 2)}
