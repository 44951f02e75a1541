import json

import pytest
from typer.testing import CliRunner

from curator.cli.main import app
from replay.errors import BadInput
from replay.settings.engines import AppWorldSettings, SweSettings
from replay.settings.layers import Layers, Source
from replay.settings.schema import PlaySettings


def test_the_order_does_not_depend_on_when_a_layer_is_added():
    layers = Layers()
    for source in reversed(Source):
        assert layers.add(source, {"seed": int(source)}).read(PlaySettings).seed == Source.METHOD
        layers = layers.add(source, {"seed": int(source)})


def test_each_world_has_its_own_settings_and_passes_over_the_others():
    stored = {"images": "x", "random_seed": 5}
    assert Layers.of({"engine": stored}).read(PlaySettings).engine == AppWorldSettings(random_seed=5)
    assert Layers.of({"engine": stored | {"world": "swe"}}).read(PlaySettings).engine == SweSettings(images="x")
    with pytest.raises(BadInput, match=r"unknown key engine\.image \(did you mean engine\.images"):
        Layers.of({"engine": {"image": "x"}}).read(PlaySettings)


@pytest.mark.parametrize("line", ["max_turns = true", 'max_turns = "5"', "thinking = 1", "temperature = false"])
def test_a_value_of_the_wrong_type_is_refused(tmp_path, line):
    (path := tmp_path / "c.toml").write_text(f"[actor]\n{line}")
    with pytest.raises(BadInput, match=f"c.toml: actor.{line}: it must be"):
        Layers.of_command(path, {}, None).read(PlaySettings)


def test_set_takes_what_people_type_but_no_truth_for_a_number():
    typed = ["actor.thinking=False", "actor.temperature=.5", "token_budget=1e6"]
    settings = Layers.of_command(None, {}, typed).read(PlaySettings)
    assert (settings.actor.thinking, settings.actor.temperature, settings.token_budget) == (False, 0.5, 10**6)
    with pytest.raises(BadInput, match="must be a number"):
        Layers.of_command(None, {}, ["actor.max_turns=true"]).read(PlaySettings)


@pytest.mark.parametrize(
    "text", ["a = " + "[" * 1000 + "]" * 1000, "a = " + "[" * 200 + "]" * 200, "a." * 900 + "a = 1"]
)
def test_deep_nesting_is_refused(tmp_path, text):
    (path := tmp_path / "c.toml").write_text(text)
    with pytest.raises(BadInput, match="nested too deeply"):
        Layers.of_command(path, {}, None)


def test_a_config_that_links_to_itself_is_refused(tmp_path):
    (path := tmp_path / "c.toml").symlink_to(path)
    with pytest.raises(BadInput, match="symbolic links"):
        Layers.of_command(path, {}, None)


def show(*arguments):
    done = CliRunner().invoke(app, ["config", "show", *map(str, arguments), "--json"], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return {key: (own["value"], own["source"]) for key, own in json.loads(done.stdout)["settings"].items()}


def test_config_show_tells_where_each_value_came_from(tmp_path):
    (path := tmp_path / "c.toml").write_text("seed = 1\nconcurrency = 2\n[actor]\nmax_turns = 3\ntop_k = 4")
    shown = show(path, "--concurrency", 5, "--max-turns", 6, "--set", "actor.max_turns=7")
    assert shown["seed"] == (1, str(path)) and shown["concurrency"] == (5, "a flag")
    assert shown["actor.max_turns"] == (7, "--set") and shown["actor.top_p"] == (1, "default")
    assert shown["actor.turn_tokens"] == (64, "the model's provenance")
    assert show("--world", "bfcl", "--actor", "m", "--actor-url", "http://127.0.0.1:1/v1")["actor.action_format"] == (
        "tools",
        "the world",
    )


@pytest.mark.parametrize("name", ["actor", "campaign", "dpo", "eval", "grpo-r2-sft", "label", "sft"])
def test_config_show_takes_any_commands_file(name):
    assert show(f"configs/starter/{name}.toml")["out"][1] == f"configs/starter/{name}.toml"


def test_a_campaign_is_shown_as_its_stages_run(tmp_path):
    (config := tmp_path / "c.toml").write_text(
        'extends = "configs/starter/campaign.toml"\nlabel.teacher = "teacher.py:Teacher"\n'
        'canopy.engine.world = "examples/shop.py:Shop"\ncanopy.actor.max_turns = 8\nsft.curator.name = "a/b"'
    )
    shown = show(config, "--set", "sft.epochs=7")
    assert shown["engine.world"][0].endswith("shop.py:Shop") and shown["sft.epochs"] == (7, "--set")
    assert shown["canopy.actor.temperature"] == (0.9, "the method")
    assert shown["canopy.eval.enlarged"] == (None, "default"), "a campaign does not use the recipe's evaluation"
    assert {own for key, own in shown.items() if key.endswith("actor.max_turns")} == {(8, str(config))}
    assert shown["sft.curator.prompt"] == ("prompts/curator/joint_v1.txt", "the world")
    assert shown["label.teacher.top_k"] == (0, "default") and not {"sft.labels", "dpo.curator.name"} & shown.keys()


def test_a_distillation_is_shown_with_what_its_actor_was_trained_for():
    assert show("configs/starter/distil.toml")["actor.turn_tokens"] == (64, "the model's provenance")


def test_an_abbreviation_suggests_its_key():
    done = CliRunner().invoke(app, ["train", "sft", "configs/starter/sft.toml", "--set", "lr=1e-3"])
    assert done.exit_code == 2 and "did you mean learning_rate?" in " ".join(done.output.split())


@pytest.mark.parametrize(
    ("config", "key", "value"),
    [
        ("appworld/label", "teacher.prompt", "prompts/factorized_curator/joint_v1.txt"),
        ("starter/label", "teacher.temperature", 1.0),
        ("starter/guided", "guide.curator.prompt", "prompts/starter/joint_v1.txt"),
        ("starter/sft", "curator.prompt", "prompts/starter/joint_v1.txt"),
    ],
)
def test_a_curator_inside_a_config_is_shown_as_its_command_uses_it(config, key, value):
    assert show(f"configs/{config}.toml")[key][0] == value
