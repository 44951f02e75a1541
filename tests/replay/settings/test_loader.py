import pytest

from curator.campaign.recipe import CampaignConfig
from curator.evaluation.evaluation import EvalConfig
from curator.plan.resolver import RunSettings
from curator.starter.build import BuildConfig
from curator.training.labelling import LabelConfig
from curator.training.recipes import ActorConfig, DistilConfig, DpoConfig, GrpoConfig, SftConfig
from replay.errors import BadInput
from replay.files import bundled
from replay.settings.loader import merge, parse_overrides, read_toml, validate
from replay.settings.schema import PlaySettings

SCHEMAS = {"build": BuildConfig, "label": LabelConfig, "sft": SftConfig, "eval": EvalConfig}
SCHEMAS |= {"actor": ActorConfig, "dpo": DpoConfig, "grpo": GrpoConfig, "campaign": CampaignConfig}
SCHEMAS |= {"distil": DistilConfig, "starved": ActorConfig, "guided": ActorConfig, "recommended": CampaignConfig}


@pytest.mark.parametrize(
    "path", sorted(bundled("configs").rglob("*.toml")), ids=lambda path: f"{path.parent.name}/{path.name}"
)
def test_every_shipped_config_loads(path):
    schema = SCHEMAS.get(path.stem.partition("-")[0], RunSettings)
    assert isinstance(validate(schema, read_toml(path)), schema)


def test_any_table_can_extend_a_file(tmp_path):
    (tmp_path / "a.toml").write_text("x = 1\ny = 1\n[inner]\nz = 1")
    (tmp_path / "b.toml").write_text('extends = "a.toml"\ny = 2\n[inner]\nextends = "a.toml"\nx = 3')
    assert read_toml(tmp_path / "b.toml") == {"x": 1, "y": 2, "inner": {"z": 1, "x": 3, "y": 1, "inner": {"z": 1}}}
    (tmp_path / "a.toml").write_text('extends = "b.toml"')
    with pytest.raises(BadInput, match="extends itself"):
        read_toml(tmp_path / "b.toml")


def test_overrides_are_toml_or_bare_text_and_win():
    overrides = parse_overrides(["actor.temperature=0.9", "actor.name=Qwen/Qwen3-8B", "actor.extra_body={a=[1]}"])
    actor = validate(PlaySettings, merge({"actor": {"temperature": 0.1, "top_k": 5}}, overrides)).actor
    assert (actor.temperature, actor.top_k, actor.name, actor.extra_body) == (0.9, 5, "Qwen/Qwen3-8B", {"a": [1]})


def test_a_key_with_dots_can_be_quoted():
    assert parse_overrides(['systems."Qwen3.5 SFT".url=http://x/v1']) == {
        "systems": {"Qwen3.5 SFT": {"url": "http://x/v1"}}
    }


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("actor.temprature=1", r"unknown key actor\.temprature \(did you mean actor\.temperature"),
        ("concurrency=0", "concurrency = 0"),
        ("actor.temperature=nan", "finite"),
        ("actor.max_turns=1001", "1000"),
        ("actor.max_tokens=99999999999999999999", "64-bit"),
        ("actor", "KEY=VALUE"),
    ],
)
def test_a_bad_setting_is_named(override, message):
    with pytest.raises(BadInput, match=message):
        validate(PlaySettings, parse_overrides([override]))


def test_a_config_saved_on_windows_loads(tmp_path):
    path = tmp_path / "config.toml"
    path.write_text("seed = 3\r\n", encoding="utf-8-sig")
    assert read_toml(path) == {"seed": 3}


@pytest.mark.parametrize(("encoding", "line"), [("utf-16", 1), ("cp1252", 5001)])
def test_a_config_that_is_not_utf_8_is_refused_with_its_line(tmp_path, encoding, line):
    (path := tmp_path / "config.toml").write_text("# A comment\n" * 5000 + "# Café", encoding=encoding)
    with pytest.raises(BadInput, match=f"config.toml, line {line} is not UTF-8 text. Save it as UTF-8"):
        read_toml(path)
