import json

import pytest

from actor_rl.models.files import find_weights
from actor_rl.recipe import Lora
from curator.commands.actor import train_actor
from curator.curators.provenance import read_provenance
from curator.plan.choices import Choices
from curator.plan.configs import plan_canopy
from curator.training.continuation import trains_verbatim, with_targets
from curator.training.folder import stored_arguments, training_folder
from replay.errors import BadInput
from replay.settings.schema import ActorSettings
from replay.store.migrate import WHAT_WAS_READ
from tests.actor_rl.templates import QWEN3_5
from tests.actor_rl.tiny_models import save_tiny


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return find_weights(save_tiny("qwen3_5", tmp_path_factory.mktemp("model"), QWEN3_5))


async def test_a_new_training_gets_the_defaults_of_its_model_and_continues_with_them(hybrid, job, tmp_path, metrics):
    chosen = {"actor.name": hybrid.name, "actor.thinking": False, "actor.max_turns": 2, "actor.max_tokens": 8}
    chosen |= {"lora.r": 2, "train.tasks": "alarms-01_1", "train.group_size": 2}
    for steps in (1, 2):
        await train_actor(*job("actor", tmp_path, **chosen, **{"train.steps": steps}))
    provenance = read_provenance(tmp_path / "final")
    assert {"in_proj_qkv", "out_proj", "q_proj"} < set(provenance.training_arguments["lora"]["target_modules"])
    assert provenance.settings["keep_thinking"] and len(metrics(tmp_path)) == 2
    assert all(0 <= line["logprob_gap"] < 1e-3 for line in metrics(tmp_path))


def test_a_training_that_an_earlier_release_began_goes_on_as_it_began(hybrid, tmp_path):
    arguments = {"lora": {"target_modules": ["q_proj"]}, "actor.keep_thinking": False}
    (tmp_path / "training.json").write_text(json.dumps({"format": 1, "arguments": arguments}))
    assert not stored_arguments(tmp_path, "checkpoint.pt")
    (tmp_path / "checkpoint.pt").touch()
    begun = stored_arguments(tmp_path, "checkpoint.pt")
    assert with_targets(Lora(), hybrid, begun).target_modules == ["q_proj"]
    assert not trains_verbatim(ActorSettings(thinking=False), hybrid, begun)


@pytest.mark.parametrize(
    ("table", "rate"),
    [
        ({}, 3e-6),
        ({"lora": {}}, 3e-5),
        ({"actor": {"name": "adapters/step2_supervision/joint_sft"}}, 3e-5),
        ({"lora": {}, "train": {"learning_rate": 3e-6}}, 3e-6),
    ],
)
def test_a_lora_has_a_higher_default_rate_than_whole_weights(tmp_path, table, rate):
    plan = plan_canopy(Choices.of({"out": str(tmp_path), "engine": {"root": "starter"}} | table))
    assert plan.settings.train.learning_rate == rate


def test_a_lora_that_has_begun_keeps_its_rate(tmp_path):
    (tmp_path / "training.json").write_text(json.dumps({"format": 1, "arguments": {"train.learning_rate": 3e-6}}))
    (tmp_path / "checkpoint.pt").touch()
    plan = plan_canopy(Choices.of({"out": str(tmp_path), "engine": {"root": "starter"}, "lora": {}}))
    assert plan.settings.train.learning_rate == 3e-6


def test_the_history_is_left_to_the_template_if_the_model_thinks_or_nothing_is_dropped(hybrid):
    assert not trains_verbatim(ActorSettings(thinking=True), hybrid, {})
    assert not trains_verbatim(ActorSettings(thinking=False), find_weights("adapters/actor"), {})


def test_a_distillation_that_did_not_record_what_it_read_goes_on(tmp_path):
    def go_on(stored, now):
        (tmp_path / "training.json").write_text(json.dumps({"format": 1, "arguments": stored}))
        with training_folder(tmp_path, now, "checkpoint.pt"):
            return stored_arguments(tmp_path)

    (tmp_path / "checkpoint.pt").touch()
    assert go_on({"seed": 1}, {"seed": 1, WHAT_WAS_READ: "new"}) == {"seed": 1}
    with pytest.raises(BadInput, match=WHAT_WAS_READ):
        go_on({"seed": 1, WHAT_WAS_READ: "old"}, {"seed": 1, WHAT_WAS_READ: "new"})
