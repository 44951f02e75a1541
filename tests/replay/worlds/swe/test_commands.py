"""The usual commands, on software-engineering tasks."""

import json
import shutil

import pytest
from typer.testing import CliRunner

from benchmarks.rig import serve_chat
from curator.cli.main import app
from curator.curators.provenance import read_provenance

HINT = "Look at the last change."


def command(*arguments, status=0):
    done = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert done.exit_code == status, done.stderr
    return json.loads(done.stdout) if status == 0 else done.stderr


@pytest.fixture
def url(instances, applying):
    """As an actor it looks around and gives up, unless it is given the hint. As a curator it gives the hint."""

    def answer(request):
        first, last = (request["messages"][index]["content"] for index in (0, -1))
        if "repair_hint" in first:
            assert "shell commands" in first
            return json.dumps({"step_id": 1, "repair_hint": HINT})
        instance = next(instance for instance in instances if instance.problem_statement.strip() in first)
        move = "ls" if first == last else applying(instance.patch) if HINT in last else "submit"
        return f"Next:\n```bash\n{move}\n```"

    with serve_chat(answer) as address:
        yield address


def test_a_failure_is_repaired_while_base_still_fails(task_file, instances, url, tmp_path):
    run, first, actor = tmp_path / "run", instances[0], ["--actor", "mine", "--actor-url", url]
    assert command("collect", "--world", "swe", "--tasks", task_file, "--out", run, *actor)["failed"] == 2
    row = command("replay", run, "--id", first.instance_id, "--step", 1, "--hint", HINT)
    assert [(pair["hint"]["passed"], pair["base"]["passed"]) for pair in row["pairs"]] == [(True, False)] * 3
    assert row["scenario"] == first.checkout.name
    repaired = command("repair", run, "--curator", "mine", "--curator-url", url, "--limit", 1)
    assert repaired["systems"]["Joint zero-shot"]["macro"]["mean_u"] > 1
    assert command("check", run, "--id", first.instance_id)["reproduces"] == 1

    assert command("pool", run, "--out", tmp_path / "pool")["scenarios"] == 1
    config = tmp_path / "eval.toml"
    config.write_text(
        f'out = "{tmp_path}/eval"\npool = "{tmp_path}/pool"\n[systems.Mine]\nname = "mine"\nurl = "{url}"\n'
    )
    seen = f'systems.Mine.trained_on=["{first.instance_id}"]'
    assert f"scenarios ({first.checkout.name})" in command("eval", config, "--set", seen, status=2)
    macro = command("eval", config)["systems"]["Mine"]["macro"]
    assert (macro["repair_at_3"], macro["base_at_3"], macro["n"]) == (1, 0, 2)


def test_predictions_are_what_swebench_reads(task_file, instances, applying, tmp_path):
    from swebench.harness.utils import get_predictions_from_file

    moved, first = shutil.copytree(task_file.parent, tmp_path / "moved"), instances[0]
    with serve_chat(lambda _: f"```bash\n{applying(first.patch)}\nsubmit\n```") as url:
        flags = ["--world", "swe", "--out", tmp_path / "run", "--actor", "mine", "--actor-url", url]
        assert (
            command("collect", "--tasks", first.instance_id, "--set", f"engine.root={task_file}", *flags)["passed"] == 1
        )
        assert command("collect", "--tasks", moved / task_file.name, *flags)["trajectories"] == 2
    command("export", tmp_path / "run", "--out", tmp_path / "out")
    (path,) = (tmp_path / "out").glob("[!.]*")
    prediction, _ = get_predictions_from_file(str(path), "", "")
    assert (prediction["instance_id"], prediction["model_name_or_path"]) == (first.instance_id, "mine")
    assert prediction["model_patch"].partition("\n@@")[2] == first.patch.partition("\n@@")[2] != ""


def test_an_old_verdict_is_not_given_for_another_install_config(instances, url, tmp_path):
    row = instances[0].model_dump(exclude={"checkout", "test_cmd"}) | {"repo": str(instances[0].checkout)}
    tasks, actor = tmp_path / "tasks.jsonl", ["--actor", "mine", "--actor-url", url]
    collect = ["collect", "--world", "swe", "--tasks", tasks, "--out", tmp_path / "run", *actor]
    tasks.write_text(json.dumps(row | {"install_config": {"test_cmd": "PYTHONPATH=.:src pytest"}}))
    assert command(*collect)["failed"] == 1
    tasks.write_text(json.dumps(row | {"install_config": {"test_cmd": "true"}}))
    assert "engine." in command(*collect, status=2)


def test_a_canopy_step_runs_on_real_rollouts(task_file, instances, metrics, tmp_path):
    small = ["train.steps=1", "train.group_size=2", "train.tasks_per_step=1", "actor.max_tokens=60", "eval.episodes=1"]
    flags = ["configs/swe/actor.toml", "--tasks", task_file, "--out", tmp_path, "--max-turns", 2]
    flags += [part for setting in (*small, "actor.context_tokens=0") for part in ("--set", setting)]
    command("actor", "train", *flags, "--actor", "adapters/actor")
    (line,) = metrics(tmp_path)
    assert (line["episodes"], line["quarantined"], line["updates"], line["ppo_kl"]) == (2, 0, 1, 0)
    assert line["action_tokens"] > 0 and line["logprob_gap"] < 1e-3
    assert read_provenance(tmp_path / "final").training_scenarios == [instances[0].checkout.name]
    assert command("actor", "eval", *flags)["trained_on"] == [instances[0].checkout.name]


def test_planting_again_keeps_a_repository_that_is_there(instances, tmp_path):
    (mine := tmp_path / "repos" / instances[0].checkout.name / "notes.txt").parent.mkdir(parents=True)
    mine.write_text("mine")
    (tmp_path / "planting.json").write_text('{"format": 1}')
    assert "stays as it is" in command("swe", "plant", instances[0].checkout, "--out", tmp_path, status=2)
    assert mine.read_text() == "mine"


def test_tasks_can_be_planted_from_the_command_line(instances, tmp_path):
    made = command("swe", "plant", instances[0].checkout, "--count", 1, "--out", tmp_path / "new")
    assert made["tasks"] == 1 and command("doctor", "--world", "swe", "--tasks", made["file"])["ok"]
    mine = shutil.copytree(instances[0].checkout, tmp_path / "home/repos/mine")
    assert "holds other files" in command("swe", "plant", mine, "--out", tmp_path / "home", status=2) and mine.exists()
    assert "Give it as --tasks FILE" in command(
        "collect", "--world", "swe", "--tasks", "dev", "--out", tmp_path / "run", status=2
    )
