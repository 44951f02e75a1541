"""`curator doctor`, called in this process."""

import json

import pytest
from typer.testing import CliRunner

from actor_rl.models.files import find_weights
from actor_rl.models.memory import Footprint
from benchmarks.rig import Raw, completion, serve_chat
from curator.campaign.recipe import CampaignConfig
from curator.cli.main import app
from curator.doctor.workload import Workload
from curator.plan.choices import Choices
from curator.training.label_files import Example, Manifest, write_labels
from replay.files import bundled
from replay.records import Repair, Step
from replay.settings.schema import ModelSettings
from tests.actor_rl.templates import QWEN3_5
from tests.actor_rl.tiny_models import save_tiny
from tests.actor_rl.vllm.test_vllm import LORA, PROCESSED, vllm

SHOP = f"{bundled('examples/shop.py')}:Shop"
CALL = [{"id": "1", "type": "function", "function": {"name": "refund", "arguments": '{"order": 7}'}}]


def run(*arguments, status=0):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if status < 2 else result.output


@pytest.fixture
def doctor(tmp_path, monkeypatch):
    """Returns the findings by subject. `config` is the text of a file."""
    monkeypatch.chdir(tmp_path)

    def examine(*flags, config=None, status=0):
        if config is not None:
            (tmp_path / "config.toml").write_text(config)
        before = set(tmp_path.rglob("*"))
        found = run("doctor", *flags, *(["--config", "config.toml"] if config is not None else []), status=status)
        assert set(tmp_path.rglob("*")) == before, "it leaves nothing behind"
        return {finding["subject"]: finding for finding in found["findings"]} if status < 2 else found

    return examine


def agent(request):
    called = any(message["role"] == "tool" for message in request["messages"])
    return "Done." if called or "tools" not in request else completion(None, "tool_calls", tool_calls=CALL)


def no_user_after_results(request):
    roles = [message["role"] for message in request["messages"]]
    return Raw(400, "Unexpected role 'user' after role 'tool'") if roles[-2:] == ["tool", "user"] else agent(request)


@pytest.mark.parametrize(
    ("answer", "subject", "remedy"),
    [
        (lambda request: Raw(400, "No tool parser") if "tools" in request else "Hi", "tools", "action_format=text"),
        (lambda request: '<tool_call>{"name": "look_up"}</tool_call>', "tools", "action_format=text"),
    ],
)
def test_an_endpoint_that_cannot_play_with_tools_is_found_and_the_remedy_works(doctor, answer, subject, remedy):
    with serve_chat(answer) as url:
        flags = ["--world", SHOP, "--actor", "a", "--actor-url", url]
        found = doctor(*flags, status=1)[subject]
        assert found["status"] == "failed" and remedy in found["remedy"]
        doctor(*flags, "--set", "actor." + remedy.removeprefix("actor."))


def test_an_endpoint_that_takes_no_user_message_after_a_result_needs_no_setting(doctor):
    with serve_chat(no_user_after_results) as url:
        found = doctor("--world", SHOP, "--actor", "a", "--actor-url", url)["hints"]
    assert found["status"] == "ok" and "within a tool result" in str(found)


def test_bfcl_is_rehearsed_with_its_tools(doctor):
    with serve_chat(agent) as url:
        found = doctor("--world", "bfcl", "--actor", "a", "--actor-url", url, "--max-turns", 2, config="")
    assert [found[subject]["status"] for subject in ("world", "tools", "hints", "episode")] == ["ok"] * 4


def test_a_file_of_shared_settings_is_played_and_its_tokens_are_scaled_up(doctor):
    with serve_chat(agent) as url:
        model = f'name = "a"\nurl = "{url}"\n'
        found = doctor(config=f'[engine]\nworld = "{SHOP}"\n[actor]\n{model}[curator]\n{model}')
    assert [found[subject]["status"] for subject in ("tools", "hints", "episode")] == ["ok"] * 3
    assert found["episode"]["estimate"]["tokens"] == 100 * 2 * 110, "100 episodes of two requests"
    assert found["curator"]["status"] == "warning" and "not JSON" in found["curator"]["detail"]
    assert "episode" not in doctor(config=f'[engine]\nworld = "{SHOP}"\n')
    assert "did you mean actor.temperature" in doctor(config="[actor]\ntemprature = 1", status=2)


def test_an_actors_training_is_rehearsed_on_its_server(doctor, tmp_path):
    name = save_tiny("qwen3_5", tmp_path / "model", QWEN3_5)
    config = f'out = "runs/it"\n[engine]\nworld = "{SHOP}"\n[lora]\nr = 2\n[train]\nsteps = 5\ngroup_size = 2\n'
    config += f'[actor]\nname = "{name}"\nmax_tokens = 4\n'
    with vllm(name, *PROCESSED, "--enable-lora", env=LORA) as server:
        found = doctor("--actor-vllm", server.url, config=config)
    assert found["canopy"]["status"] == "ok" and "30 episodes" in found["episode"]["estimate"]["work"]
    assert "took no action" in found["episode"]["detail"]
    failed = doctor("--set", 'lora.target_modules=["query"]', config=config, status=1)["canopy"]
    assert "has no query" in failed["detail"]


def test_a_distillation_is_rehearsed_on_an_episode_that_failed(doctor, tmp_path):
    name = save_tiny("llama", tmp_path / "model", QWEN3_5)
    config = f'out = "o"\n[engine]\nworld = "{SHOP}"\n[actor]\nname = "{name}"\nmax_tokens = 4\n[distil]\nepochs = 5\n'
    found = doctor(config=config)["distil"]
    assert found["status"] == "ok" and "5 epoch(s)" in found["estimate"]["work"] and found["estimate"]["memory_bytes"]
    failed = doctor("--set", 'lora.target_modules=["query"]', config=config, status=1)["distil"]
    assert "has no query" in failed["detail"]


def test_a_campaigns_work_follows_its_seeds_and_its_arms(tmp_path):
    def work(*overrides):
        starter = ['tasks.train="fit"', "actor_arms.also=[]", *overrides]
        table = Choices.of_command(bundled("configs/starter/campaign.toml"), {}, starter).table | {"actors": {"a": {}}}
        (plan := Workload(tmp_path)).add(Choices.of(table), CampaignConfig)
        return plan.actors[0].episodes, {part.name for part in plan.trainings} & {"canopy", "distil"}

    episodes, trainings = work()
    assert trainings == {"canopy", "distil"} and work("label.seed_count=1")[0] < episodes
    fewer, trainings = work('actor_arms.arms=["Repairs"]')
    assert trainings == {"distil"} and fewer < episodes


def test_a_model_that_cannot_fit_is_not_loaded(doctor, tmp_path):
    path = tmp_path / "model" / "config.json"
    save_tiny("llama", path.parent)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"intermediate_size": 10**11}))
    found = doctor(config='out = "o"\nlabels = "missing"\n[curator]\nname = "model"', status=1)
    assert "holds no labels" in found["labels"]["detail"] and "before any batch" in found["sft"]["detail"]


def test_memory_is_foreseen_for_the_episodes_and_not_for_the_longest_context(doctor, tmp_path):
    def foreseen(context):
        name = save_tiny("llama", tmp_path / str(context), QWEN3_5, max_position_embeddings=context)
        config = f'[engine]\nworld = "{SHOP}"\n[actor]\nname = "{name}"\nmax_tokens = 4\n'
        return doctor(config=config)["episode"]["estimate"]["memory_bytes"]

    assert foreseen(2**30) == foreseen(2**16) < 2**30


def test_the_memory_of_weights_and_their_training_is_counted_exactly():
    size = Footprint(find_weights("adapters/base"), ModelSettings())
    tensors = (bundled("adapters/base") / "model.safetensors").stat().st_size
    assert size.sampling(1, 0).most == pytest.approx(tensors, rel=0.01)
    assert size.training(None, 0, checkpointing=True).fixed == 5 * size.sampling(1, 0).fixed


def test_the_estimate_for_sft_counts_the_prompt_that_every_example_has(doctor, tmp_path):
    hint, steps = Repair(step_id=0, repair_hint="Count them."), [Step(reply="", code="print(notes)", output="a b")]
    about = {"task_id": "t", "task": "Count my notes.", "repair": hint, "utility": 1, "confirmed_utility": 1}
    examples = [Example(trajectory_id=str(n), steps=steps * count, **about) for n, count in enumerate([1, 1, 1, 6])]
    counts = dict.fromkeys(("failures", "candidates", "examples", "quarantined"), 0)
    (labels := tmp_path / "labels").mkdir()
    write_labels(labels, examples, [], Manifest(teacher="", identity="", tasks=["t"], scenarios=[], files={}, **counts))
    config = 'out = "o"\nlabels = "labels"\nepochs = 1\nbatch_size = 1\n[curator]\nname = "adapters/base"'
    estimate = doctor(config=config)["sft"]["estimate"]["tokens"]
    run("train", "sft", "config.toml")
    last = json.loads((tmp_path / "o/metrics.jsonl").read_text().splitlines()[-1])
    assert estimate == pytest.approx(last["num_tokens"], rel=0.15)


def test_each_config_on_the_way_to_an_evaluation_is_rehearsed_on_its_inputs(doctor):
    def teacher_or_agent(request):
        if request["model"] == "teacher":
            return '{"step_id": 0, "repair_hint": "Refund it."}'
        return agent(request) if "Guidance" in str(request["messages"]) else "No."

    with serve_chat(teacher_or_agent) as url:
        play = f'[engine]\nworld = "{SHOP}"\n[actor]\nname = "a"\nurl = "{url}"\n'
        label = f'out = "labels"\ntasks = "Ana"\n{play}[teacher]\nname = "teacher"\nurl = "{url}"'
        assert doctor(config=label)["teacher"]["status"] == "ok"
        assert run("label", "config.toml")["examples"] == 1
        base = 'out = "o"\nlabels = "labels"\n{}\n[curator]\nname = "{}"\nturn_tokens = 4\n'
        sft = doctor(config=base.format("epochs = 7", "adapters/base"))["sft"]
        assert f"on {sft['estimate']['tokens'] // 7:,} tokens" in sft["detail"]
        grpo = doctor(config=base.format("[train]\nsteps = 2", "adapters/step2_supervision/joint_sft"))
        assert grpo["grpo"]["status"] == "ok" and "768 episodes" in grpo["episode"]["estimate"]["work"]
        run("pool", "labels", "--out", "pool")
        found = doctor(config=f'out = "o"\npool = "pool"\n[systems.T]\nname = "teacher"\nurl = "{url}"')
        assert found["curator"]["status"] == "ok" and "6 episodes" in found["episode"]["estimate"]["work"]


def test_a_teacher_that_is_a_script_is_not_tried_as_a_model(doctor, tmp_path):
    (tmp_path / "teacher.py").write_text("class Teacher:\n    def propose(self, trajectory, draw=0): ...\n")
    with serve_chat(agent) as url:
        play = f'[engine]\nworld = "{SHOP}"\n[actor]\nname = "a"\nurl = "{url}"\n'
        found = doctor(config=f'out = "labels"\ntasks = "Ana"\nteacher = "teacher.py:Teacher"\n{play}')
    assert found["episode"]["status"] == "ok" and "teacher" not in found


def test_a_campaign_is_rehearsed_stage_by_stage(doctor):
    found = doctor("--config", "configs/starter/campaign.toml")
    stages = {"episode", "canopy", "joint_sft", "selector_sft", "decoder_dpo", "R6-SFT", "R2-DPO", "curator"}
    assert {found[stage]["status"] for stage in stages} == {"ok"}
    assert all(found[stage]["estimate"]["tokens"] for stage in stages)


def test_a_prompt_that_all_sequences_share_is_counted_once():
    size = Footprint(find_weights("adapters/base"), ModelSettings(batch_size=4, cache_tokens=0))
    apart, shared = (size.sampling(4, 1000, tokens).most - size.sampling(0, 0).fixed for tokens in (0, 900))
    assert shared / apart == (900 + 8 * 100) / (8 * 1000)


def test_time_is_scaled_up_from_a_batch_and_not_from_one_episode(doctor, tmp_path):
    name = save_tiny("llama", tmp_path / "model", QWEN3_5)
    actor = f'[actor]\nname = "{name}"\nmax_tokens = 4\nbatch_size = 12\n'
    found = doctor(config=f'[engine]\nworld = "{SHOP}"\n{actor}')["episode"]
    assert "played 8 episode(s)" in found["detail"]
    assert found["estimate"]["most_seconds"] == pytest.approx(12 / 8 * found["estimate"]["least_seconds"])
