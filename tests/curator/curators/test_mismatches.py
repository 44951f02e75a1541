"""An adapter on another base, or with another prompt, than it was trained with."""

import json
import shutil

import pytest

import curator
from benchmarks.rig import serve_chat
from curator.curators.from_settings import find_curator
from curator.curators.protocol import GENERAL_PROMPTS
from curator.plan.choices import Choices
from curator.plan.resolver import plan_play
from curator.session.actor_setup import ActorSetup
from replay.files import bundled

JOINT, OTHER_PROMPT = "adapters/step2_supervision/joint_sft", "prompts/curator/joint_v1.txt"
SHOP = f"{bundled('examples/shop.py')}:Shop"


def actor_setup(**actor):
    return ActorSetup(plan_play(Choices.of({"actor": actor, "engine": {"world": SHOP}})))


@pytest.mark.parametrize(
    ("change", "mark"),
    [
        ({"base": "adapters/actor"}, "other base weights"),
        ({"prompt": OTHER_PROMPT}, "another prompt"),
        ({"first_step": 1}, "other step numbers"),
    ],
)
def test_a_curator_is_refused_or_named_for_it(change, mark):
    with pytest.raises(curator.BadInput, match=r"curator\.allow_mismatch=true"):
        curator.load_curator(JOINT, **change)
    assert curator.load_curator(JOINT, **change, allow_mismatch=True).system == f"Joint SFT (with {mark})"


def on_other_base(adapter, copy):
    config = shutil.copytree(adapter, copy) / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "adapters/actor"}))
    return copy


def test_an_actor_is_refused_or_named_for_it(tmp_path):
    adapter = on_other_base(bundled(JOINT), tmp_path / "adapter")
    with pytest.raises(curator.BadInput, match="other base weights"):
        actor_setup(name=str(adapter))
    assert actor_setup(name=str(adapter), allow_mismatch=True).name == f"{adapter} (with other base weights)"
    with pytest.raises(curator.BadInput, match="another prompt"):
        actor_setup(name="adapters/actor", prompt="prompts/actor/tools_v1.txt")


def test_a_downloaded_copy_of_a_hub_base_is_known_by_its_commit(tmp_path):
    shutil.copytree(bundled(JOINT), adapter := tmp_path / "adapter")
    file = adapter / "mix_provenance.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"base_revision": "0a1b", "base_weights_sha256": None}))
    shutil.copytree(bundled("adapters/base"), base := tmp_path / "base")
    with pytest.raises(curator.BadInput, match="other base weights"):
        curator.load_curator(adapter, base=str(base))
    (notes := base / ".cache/huggingface/download").mkdir(parents=True)
    (notes / "model.safetensors.metadata").write_text("0a1b\netag\n0\n")
    assert curator.load_curator(adapter, base=str(base)).system == "Joint SFT"


def test_an_adapter_from_elsewhere_is_held_to_the_base_in_its_config(tmp_path):
    shutil.copytree(bundled(JOINT), adapter := tmp_path / "adapter", ignore=shutil.ignore_patterns("mix_*"))
    shutil.copytree(bundled("adapters/base"), copy := tmp_path / "base")
    given = {"prompt": OTHER_PROMPT, "first_step": 0}
    assert not curator.load_curator(adapter, base=str(copy), **given).mismatches
    with pytest.raises(curator.BadInput, match="other base weights"):
        curator.load_curator(adapter, base="adapters/actor", **given)


def test_no_shipped_model_is_refused_for_a_worlds_prompts(tmp_path):
    """Tests download nothing, so a starter model stands in for Granite."""
    for file in bundled("adapters").rglob("mix_provenance.json"):
        role, given, expected = json.loads(file.read_text())["role"], {"name": str(file.parent)}, []
        if "workbench" in file.relative_to(bundled("adapters")).parts:
            given = {"name": str(on_other_base(file.parent, tmp_path / file.parent.name)), "allow_mismatch": True}
            expected = ["other base weights"]
        if role == "actor":
            model = actor_setup(**given).actor
        else:
            model = find_curator(given, GENERAL_PROMPTS, None if role == "base" else role)
        assert list(model.mismatches) == expected


def test_the_report_says_so_under_any_name(invoke, tmp_path):
    run, pool, config = tmp_path / "run", tmp_path / "pool", tmp_path / "eval.toml"
    with serve_chat(lambda request: '{"step_id": 0, "repair_hint": "Go."}') as url:
        invoke("collect", "--world", SHOP, "--tasks", "Ana", "--actor", "m", "--actor-url", url, "--out", run)
        repair = ["repair", run, "--curator", JOINT, "--curator-url", url, "--set", f"curator.prompt={OTHER_PROMPT}"]
        invoke(*repair, status=2)
        invoke(*repair, "--set", "curator.allow_mismatch=true", "--system", "Joint SFT")
        invoke("pool", run, "--out", pool)
        system = f'name = "{JOINT}"\nurl = "{url}"\nprompt = "{OTHER_PROMPT}"\nallow_mismatch = true'
        controls = '[controls]\nsystem = "S"\nkinds = ["generic hint"]'
        config.write_text(f'out = "{tmp_path / "eval"}"\npool = "{pool}"\n[systems.S]\n{system}\n{controls}')
        invoke("eval", config)
    for folder in (run, tmp_path / "eval"):
        assert "used with another prompt" in " ".join(invoke("report", folder).stdout.split())
