import json
import shlex
import statistics
import subprocess

import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM

from curator.cli.actor_views import print_plan, print_scores
from curator.commands.actor import examine_actor, plan_actor, train_actor
from curator.curators.provenance import read_provenance, weights_digest
from curator.session.session import Session
from replay.errors import BadInput, TaskFault
from replay.files import bundled

TASKS = "notes-08_1,alarms-12_1"
SMALL = {
    "include_held_out": True,
    "train.tasks": TASKS,
    "train.group_size": 8,
    "train.steps": 3,
    "train.warmup_steps": 0,
}


@pytest.mark.curves
async def test_a_short_real_run_raises_reward(job, metrics, tmp_path):
    chosen = SMALL | {"train.group_size": 16, "train.steps": 9, "train.trackers": ["tensorboard"]}
    await train_actor(*job("actor", tmp_path, **chosen))
    lines = metrics(tmp_path)
    first, last = (statistics.fmean(line["reward"] for line in part) for part in (lines[:2], lines[-2:]))
    assert last > first + 0.2
    assert all(line["clip_fraction"] == line["ppo_kl"] == 0 and line["logprob_gap"] < 1e-4 for line in lines)
    assert lines[0]["kl"] == 0 < lines[-1]["kl"] and {"mixed/tier_2", "all_fail/tier_3"} <= set(lines[0])
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert b"mixed/tier_2" in next(tmp_path.glob("trackers/*/events*")).read_bytes()

    provenance = read_provenance(tmp_path / "final")
    assert provenance.weights_sha256 == weights_digest(tmp_path / "final") != provenance.base_weights_sha256
    assert provenance.training_scenarios == ["alarms-12", "notes-08"]
    assert provenance.settings["turn_tokens"] == provenance.settings["max_tokens"]
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "final").num_parameters() > 900_000


@pytest.mark.parametrize("lora", [None, {"r": 4}], ids=["full", "lora"])
async def test_a_resumed_run_equals_an_unbroken_one(job, metrics, stop_at, tmp_path, lora):
    chosen = SMALL | {"lora": lora, "train.checkpoint_steps": 2, "train.steps": 4, "train.tasks_per_step": 1}
    await train_actor(*job("actor", tmp_path / "a", **chosen))
    with pytest.raises(stop_at.Stopped):
        await train_actor(*job("actor", tmp_path / "b", stop_at(3), **chosen))
    assert len(metrics(tmp_path / "b")) == 3 and not (tmp_path / "b/final").exists()
    await train_actor(*job("actor", tmp_path / "b", **chosen))

    assert weights_digest(tmp_path / "a/final") == weights_digest(tmp_path / "b/final")
    unbroken, resumed = ([(m["step"], m["reward"], m["loss"]) for m in metrics(tmp_path / name)] for name in "ab")
    assert resumed == unbroken and any(loss for *_, loss in resumed)
    with pytest.raises(BadInput, match=r"train\.kl was 0\.0001 and is now 0"):
        await train_actor(*job("actor", tmp_path / "b", **chosen | {"train.kl": 0}))
    with pytest.raises(BadInput, match="already trained 4 steps"):
        await train_actor(*job("actor", tmp_path / "b", **chosen | {"train.steps": 2}))
    if lora:
        model = PeftModel.from_pretrained(
            AutoModelForCausalLM.from_pretrained(bundled("adapters/actor")), tmp_path / "b/final"
        )
        assert any(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)
        further = await train_actor(*job("actor", tmp_path / "c", **SMALL | {"actor.name": str(tmp_path / "b/final")}))
        assert further[0]["kl"] == 0 and read_provenance(tmp_path / "c/final").parent == str(tmp_path / "b/final")


async def test_faults_are_counted_and_not_scored(job, engine, tmp_path):
    plan, _ = job("actor", tmp_path, **SMALL | {"train.steps": 1})

    class Broken:
        task = engine.task

        async def open(self, task_id, prefix=()):
            if task_id == "alarms-12_1":
                raise TaskFault("its databases are gone")
            return await engine.open(task_id, prefix)

    (line,) = await train_actor(plan, Session(engine=Broken()))
    assert (line["quarantined"], line["fault"], line["reward/tier_3"]) == (8, "its databases are gone", None)
    assert line["reward"] == line["reward/tier_2"] > 0


async def test_the_hardest_tier_can_be_dropped(job, tmp_path):
    (line,) = await train_actor(*job("actor", tmp_path, **SMALL | {"train.steps": 1, "train.drop_hardest": True}))
    assert line["episodes"] == 8 and "reward/tier_3" not in line


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        ({"actor.turn_tokens": 10}, "caps no turn"),
        ({"actor.url": "http://127.0.0.1:1/v1"}, "not behind a server"),
        ({"train.group_size": 1}, "group_size"),
        ({"train.tasks": "notes-08_1", "train.drop_hardest": True}, "leaves no task"),
        ({"train.trackers": ["tensorbored"]}, "has no 'tensorbored'"),
        ({"lora.target_modules": ["query"]}, "has no query"),
    ],
)
async def test_a_bad_recipe_is_named(job, tmp_path, chosen, message):
    with pytest.raises(BadInput, match=message):
        await train_actor(*job("actor", tmp_path, **SMALL | chosen))


async def test_a_plan_follows_from_its_pilot(job, tmp_path, capsys):
    plan, pilot = await plan_actor(*job("actor", tmp_path, **SMALL | {"plan.coverage": 0.4}))
    assert len(pilot) == 16 and set(plan["tiers"]) == {"2", "3"}
    rate = statistics.fmean(trajectory.verdict.passed for trajectory in pilot if trajectory.task_id == "notes-08_1")
    assert 0 < rate < 1 and plan["tiers"]["2"]["psig"]["32"] == pytest.approx(1 - rate**32 - (1 - rate) ** 32)
    assert plan["cost"]["episodes"] == plan["group_size"] * 2 * 3
    print_plan(plan)
    assert f"For 40%: groups of {plan['group_size']}," in capsys.readouterr().out


async def test_appworld_evaluate_agrees(exam, copy_root, interpreter, tmp_path, capsys):
    task_ids = [f"{scenario}_{n}" for scenario in ("alarms-01", "alarms-04", "notes-02", "songs-05") for n in (1, 2, 3)]
    chosen = {"eval.tasks": ",".join(task_ids), "eval.episodes": 1, "actor.temperature": 0.3}
    figures, _ = await examine_actor(*exam("actor", tmp_path, **chosen | {"eval.enlarged": {"max_turns": 2}}))
    assert figures["enlarged"]["out_of_budget"] == 12 and figures["enlarged"]["gain"]["tgc"] == -figures["tgc"]
    figures, _ = await examine_actor(*exam("actor", tmp_path, **chosen, eval={"enlarged": None}), export=True)
    print_scores(figures)
    program, _, experiment, *_ = shlex.split(*figures["export"])
    assert f"appworld evaluate {experiment}" in capsys.readouterr().out

    home = tmp_path / "export"
    (home / "data").unlink()
    copy_root(home, task_ids)
    command = [program, "evaluate", experiment, "few", "--root", "."]
    subprocess.run(command, cwd=home, env=interpreter.environment(home), check=True, capture_output=True)
    theirs = json.loads((home / "experiments/outputs" / experiment / "evaluations/few.json").read_text())["aggregate"]
    assert 0 < figures["sgc"] < figures["tgc"] < 1
    assert theirs["task_goal_completion"] == round(100 * figures["tgc"], 1)
    assert theirs["scenario_goal_completion"] == round(100 * figures["sgc"], 1)
