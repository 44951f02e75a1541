import pytest

from curator.evaluation.evaluation import EvalConfig
from curator.labelling import LabelConfig
from curator.starter.build import BuildConfig
from curator.training.sft import SftConfig
from replay.config import merge, parse_overrides, read_toml, validate
from replay.errors import BadInput
from replay.files import bundled
from replay.settings import PlaySettings

SCHEMAS = {"build": BuildConfig, "label": LabelConfig, "sft": SftConfig, "eval": EvalConfig}


@pytest.mark.parametrize(
    "path", sorted(bundled("configs").rglob("*.toml")), ids=lambda path: f"{path.parent.name}/{path.name}"
)
def test_every_shipped_config_loads(path):
    assert isinstance(
        validate(SCHEMAS.get(path.stem, PlaySettings), read_toml(path)), SCHEMAS.get(path.stem, PlaySettings)
    )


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


def test_a_config_saved_on_windows_loads_or_says_why_not(tmp_path):
    path = tmp_path / "config.toml"
    path.write_text("seed = 3\r\n", encoding="utf-8-sig")
    assert read_toml(path) == {"seed": 3}
    path.write_text("seed = 3\r\n", encoding="utf-16")
    with pytest.raises(BadInput, match="Save it as UTF-8"):
        read_toml(path)
