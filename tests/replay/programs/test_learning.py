"""What follows from a program's repairs: data, lessons, labels and trained actors."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from replay.files import bundled


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_a_data_set_has_each_reply_under_the_rules_that_it_followed(desk):
    desk.tasks({"route": "responses"})
    desk.collect()
    desk.repair("--set", "seeds=[1]")
    desk.curator("dataset", desk.run, "--out", "sft.jsonl")
    desk.curator("dataset", desk.run, "--as", "preferences", "--out", "pairs.jsonl")

    def calls(messages):
        return [call["function"]["name"] for message in messages for call in message.get("tool_calls", ())]

    rows = lines(desk.folder / "sft.jsonl")
    assert [(row["prompt"][0]["content"], calls(row["prompt"]), calls(row["completion"])) for row in rows] == [
        ("You are the front desk.", ["open"], ["note"]),
        ("You are the back office.", ["open", "note"], ["close"]),
    ]
    (pair,) = lines(desk.folder / "pairs.jsonl")
    assert (calls(pair["chosen"]), calls(pair["rejected"]), len(pair["tools"])) == (["note"], ["close"], 3)
    assert "Guidance" not in json.dumps([rows, pair])


def test_a_sweep_and_the_report(desk):
    desk.collect()
    desk.repair("--set", "seeds=[1]")
    desk.curator("sweep", desk.run, "--id", "t0", "--samples", 1)
    assert sorted(branch.step_id for branch in desk.stored("branches") if branch.verdict.passed) == [0, 1]
    desk.curator("report", desk.run)
    assert desk.hint in (desk.run / "report.html").read_text()
    assert "close(ticket='T7')" in desk.curator("show", desk.run, "--id", "t0").stdout


@pytest.mark.parametrize("route", ["chat/completions", "responses", "messages"])
def test_lessons_end_the_system_prompt_of_every_step(desk, route):
    desk.tasks({"route": route, "user": "customer"})
    (desk.folder / "advice.json").write_text(json.dumps({"lessons": [{"text": "Be kind."}], "place": "system"}))
    desk.collect("--lessons", "advice.json", "--agent-model", "small")
    desk.repair("--set", "seeds=[1]")
    assert desk.outcomes() == [(1, 0)]
    for heard in desk.server.heard:
        if heard.body["model"] != "critic":
            assert heard.text.count(r".\n\nBe kind.") == ("tools" in heard.body)


def test_labels_and_a_curator_come_from_a_program(desk, tmp_path):
    desk.tasks({"split": "train"}, {"split": "dev"})
    (config := tmp_path / "label.toml").write_text(f"""
tasks = "all"
candidates = 1
actor.url = "{desk.server.url}"
teacher = {{name = "critic", url = "{desk.server.url}"}}
agent = {{command = {json.dumps(desk.command)}, tasks_file = "tasks.jsonl", outside = "separate"}}
""")
    manifest = desk.curator.json("label", config, "--out", tmp_path / "labels")
    assert (manifest["tasks"], manifest["examples"]) == (["t0"], 1)
    shutil.copytree(bundled("adapters/base"), base := tmp_path / "base", ignore=shutil.ignore_patterns("mix_*"))
    config.write_text(
        f'labels = "{tmp_path / "labels"}"\nepochs = 1\n[curator]\nname = "{base}"\ncontext_tokens = 2048'
    )
    desk.curator("train", "sft", config, "--out", tmp_path / "sft")
    assert (tmp_path / "sft" / "final" / "adapter_model.safetensors").is_file()


def test_weights_learn_from_the_ids_that_they_sampled_for_a_program(desk, tmp_path, monkeypatch, metrics):
    from actor_rl.samplers.in_process import InProcessSampler
    from actor_rl.trainer.feed import Feed
    from tests.examples.test_shop import save_guesser

    save_guesser(actor := tmp_path / "actor")
    desk.tasks({"route": "responses"}, {"route": "messages"})
    desk.write("""
history = [{"role": "user", "content": "Refund."}]
history += [result(call[0], "Once more.") for call in ask("Desk.", history)]
print(json.dumps({"passed": [call[2] for call in ask("Office.", history)] in ([{"order": 7}], [{"order": 8}])}))
""")
    sampled, trained, sample, learn = [], [], InProcessSampler._sample, Feed.learn

    async def sampling(self, prompt, *rest):
        sampled.append((*prompt, *(new := await sample(self, prompt, *rest)).ids))
        return new

    async def learning(self, batch, step):
        trained.extend(part.ids[: action + 1] for one in batch for part in one.parts for action in part.actions)
        return await learn(self, batch, step)

    monkeypatch.setattr(InProcessSampler, "_sample", sampling)
    monkeypatch.setattr(Feed, "learn", learning)
    (config := tmp_path / "actor.toml").write_text(
        "[actor]\nmax_tokens = 4\n[train]\nsteps = 1\ngroup_size = 8\ntasks = 'all'"
    )
    program = ("--agent", desk.command, "--tasks-file", "tasks.jsonl", "--actor", actor, "--out", tmp_path / "rl")
    assert "--outside" in desk.curator("actor", "train", config, *program, status=2).stderr
    desk.curator("actor", "train", config, *program, "--outside", "separate")
    assert [line["quarantined"] for line in metrics(tmp_path / "rl")] == [0]
    assert len(sampled) > 16 and set(sampled) <= set(trained)
    assert all(any(whole[: len(ids)] == ids for whole in sampled) for ids in trained)


def test_a_servers_repairs_are_distilled_into_weights(desk, tmp_path, metrics):
    desk.collect()
    desk.repair("--set", "seeds=[1]")
    shutil.copytree(bundled("adapters/base"), base := tmp_path / "base", ignore=shutil.ignore_patterns("mix_*"))
    student = ("--actor", base, "--set", "actor.context_tokens=2048", "--set", "distil.epochs=1")
    assert desk.curator.json("actor", "distil", desk.run, *student, "--out", tmp_path / "out")["conversations"] == 1
    assert metrics(tmp_path / "out")[0]["action_tokens"] > 0


def test_a_program_has_the_same_rows_on_ray(desk, needs, request):
    """Ray runs in a network namespace that has only loopback, and so needs a server of its own in there."""
    desk.tasks({"user": "customer", "fresh": True})
    script = """
import sys
from tests.command import Command
from tests.model_server import model_server
from tests.replay.programs.conftest import Desk, Path, clerk
with model_server(clerk) as server:
    desk = Desk(Command(), server, Path.cwd())
    desk.collect("--agent-model", "small")
    done = desk.curator.process("replay", desk.run, "--id", "t0", "--step", 1, "--hint", desk.hint, "--ray", "local")
    assert "Worlds run on 1 node(s)" in done.stderr
"""
    fence = [needs("bwrap"), "--dev-bind", "/", "/", "--unshare-net", "--die-with-parent"]
    own = {"PYTHONPATH": str(request.config.rootpath), "CANOPY_CURATOR_CACHE": str(Path.cwd().parent / "cache")}
    done = subprocess.run([*fence, sys.executable, "-c", script], env=os.environ | own, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert desk.outcomes() == [(3, 0)] and desk.stored("rows")[0].drift == [0, 1]
