import json
import shutil

import pytest

from benchmarks.rig import Raw, serve_chat, sloppy_solver
from curator.evaluation.controls import GENERIC_HINT

CONFIG = """
out = "{folder}/eval"
pool = "{pool}"

[systems.Zero]
name = "zero"
url = "{url}"

[systems.Tuned]
name = "tuned"
url = "{url}"
parent = "Zero"
trained_on = []
"""
CONTROLS = '[controls]\nsystem = "Tuned"\nrule_hint = "The usual hint."\n'


@pytest.fixture(scope="module")
def pool(curator, collected, few, solver_url, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pool")
    flags = ["--appworld-root", few.path, "--actor", "other", "--actor-url", solver_url]
    curator("collect", "--tasks", "notes-04_1,alarms-04_1,songs-01_1", "--out", folder / "other", *flags)
    frozen = curator.json("pool", collected, folder / "other", "--out", folder / "pool")
    assert (
        frozen["hash"]
        == curator.json("pool", folder / "other", collected, collected, "--out", folder / "again")["hash"]
    )
    assert "never changes" in curator("pool", collected, "--out", folder / "pool", status=2).stderr
    return folder / "pool"


@pytest.fixture
def config(pool, solver_url, tmp_path):
    (tmp_path / "eval.toml").write_text(CONFIG.format(folder=tmp_path, pool=pool, url=solver_url))
    return tmp_path / "eval.toml"


def test_systems_and_controls_one_actor_at_a_time(curator, config, pool, tmp_path, lines):
    config.write_text(config.read_text() + CONTROLS)
    first = curator.json("eval", config, "--actor", "other")
    assert list(first["systems"]["Tuned"]["actors"]) == ["other"]
    assert any("Still to be played: the failures of sloppy" in note for note in first["notes"])
    result = curator.json("eval", config, "--actor", "sloppy")
    (doubt,) = result.pop("notes")
    assert result.pop("totals")["failures"] > 0
    assert "cannot be told whether Zero" in doubt

    failures = {trajectory["id"]: trajectory for trajectory in lines(pool / "pool.jsonl")}
    rows = {(row["system"], row["trajectory_id"]): row for row in lines(tmp_path / "eval/rows.jsonl")}
    assert len(rows) == 8 * len(failures) == 8 * result["systems"]["Zero"]["macro"]["n"]
    assert curator.json("report", tmp_path / "eval/rows.jsonl") == result | {"notes": []}
    related = [(d["system"], d["relation"]) for d in result["differences"] if d["relation"]]
    assert sorted(related) == [("Tuned", "control")] * 6 + [("Tuned", "parent")]

    branches = {
        (b["trajectory_id"], b["step_id"], b["seed"], b["hint"]): b for b in lines(tmp_path / "eval/branches.jsonl")
    }
    assert len(branches) == len(lines(tmp_path / "eval/branches.jsonl")), "BASE is shared, never played twice"
    for name, trajectory in failures.items():
        own = rows["Tuned", name]
        step, hint = own["repair"]["step_id"], own["repair"]["repair_hint"]
        control = {system.removeprefix("Tuned / "): row for (system, other), row in rows.items() if other == name}
        writes = "-04" in trajectory["task_id"]
        expected = {
            "BASE on fresh seeds": (step, ""),
            "generic hint": (step, GENERIC_HINT),
            "plain restart": (0, ""),
            "no-model rule": (len(trajectory["steps"]) - 1 - writes, "The usual hint."),
        }
        for kind, (step_id, text) in expected.items():
            assert control[kind]["repair"] == {"step_id": step_id, "repair_hint": text}
        assert control["random step"]["repair"]["repair_hint"] == hint
        for kind in ("BASE on fresh seeds", "generic hint", "another row's hint", "plain restart"):
            assert [pair["base"] for pair in control[kind]["pairs"]] == [pair["base"] for pair in own["pairs"]]
        fresh = control["BASE on fresh seeds"]
        assert not set(fresh["control"]["hint_seeds"]) & {101, 102, 103}
        assert [p["hint"] for p in fresh["pairs"]] == [
            branches[name, step, s, None]["verdict"] for s in fresh["control"]["hint_seeds"]
        ]
    assert any(rows["Tuned / random step", n]["repair"] != rows["Tuned", n]["repair"] for n in failures)


def test_the_coverage_gate_fails_unless_a_reason_is_recorded(curator, config, tasks, tmp_path):
    solver = sloppy_solver(list(tasks.values()))
    with serve_chat(lambda request: solver(request) if "Guidance" in json.dumps(request) else Raw(500)) as url:
        flags = ["--actor", "other", "--actor-url", url, "--set", "actor.retry_seconds=0"]
        assert "Tuned on other has 0 of" in curator("eval", config, *flags, status=1).stderr
        assert "needs a reason" in curator("eval", config, *flags, "--accept-coverage", " ", status=2).stderr
        result = curator.json("eval", config, *flags, "--accept-coverage", "The server was retired.", status=3)
    macro = result["systems"]["Tuned"]["macro"]
    assert macro["repair_at_3"] > 0 and (macro["base_at_3"], macro["mean_u"], macro["quarantined"]) == (None, None, 0)
    assert "because: The server was retired." in (tmp_path / "eval/report.html").read_text()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ('systems.Tuned.trained_on=["notes-04_1"]', "Tuned was trained on 1 of the pool's"),
        ('systems.Tuned.trained_on=["notes-04"]', "Tuned was trained on 1 of the pool's"),
        ('systems.Tuned.trained_on=["few"]', "Tuned was trained on"),
        ('systems.Tuned.trained_on=["fwe"]', "neither a split nor a task"),
        ("systems.Shipped.name=adapters/step2_supervision/joint_sft", "Shipped was trained on"),
        ("systems.Tuned.parent=Nobody", "'Nobody' is not one of the config's systems"),
        ("controls.system=Zero", "controls.rule_hint"),
        ("actor.name=nobody", "has no actor 'nobody'"),
        ("actors.other.temperature=1", "actor.temperature was 0.6 and is now 1.0"),
    ],
)
def test_an_evaluation_that_would_mislead_is_refused(refusal, config, tmp_path, override, message):
    assert message in refusal("eval", config, "--set", override)
    assert not (tmp_path / "eval").exists()


def test_a_pool_that_was_edited_is_refused(refusal, config, pool, tmp_path):
    file = shutil.copytree(pool, tmp_path / "edited") / "pool.jsonl"
    file.write_text("".join(file.read_text().splitlines(keepends=True)[1:]))
    assert "changed after it was frozen" in refusal("eval", config, "--set", f"pool={file.parent}")
