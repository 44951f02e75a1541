"""From the logs of an agent that calls tools to repairs, in its own world or without one."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from benchmarks.rig import completion, serve_chat
from curator.cli.main import app
from replay.store.run import read_run
from tests.command import Command
from tests.replay.importers import writers
from tests.replay.importers.writers import Reply, Talk, lines, said, save

SHOP = f"{Path(__file__).parents[3] / 'examples' / 'shop.py'}:Shop"
HINT, DEAD = "Refund the order that was found.", ["--set", "curator.retry_seconds=0", "--set", "actor.retry_seconds=0"]
TALK = Talk("Be brief.", "Count the files.", [Reply("Look.", calls=[("ls -la", "a b")]), Reply("Three.")])


def command(*arguments, status=0):
    done = Command()(*arguments, status=status)
    return json.loads(done.stdout) if "--json" in arguments else " ".join((done.stderr + done.stdout).split())


def call(name, **arguments):
    return {"id": "a", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


@pytest.fixture
def logs(tmp_path):
    """Neither names its task. In Ben's, the agent made no call."""
    found = [said("assistant", None, tool_calls=[call("find_order", customer="Ana")]), said("tool", "7")]
    save(tmp_path / "logs" / "first.json", [said("user", "Refund Ana's order."), *found, said("assistant", "Done.")])
    save(tmp_path / "logs" / "second.json", [said("user", "Refund Ben's order."), said("assistant", "I cannot.")])
    return tmp_path / "logs"


@pytest.fixture
def server():
    asked = []

    def answer(request):
        asked.append(text := json.dumps(request["messages"]))
        if request["model"] == "teacher":
            return json.dumps({"step_id": 0, "repair_hint": HINT})
        if HINT in request["messages"][-1]["content"]:
            return completion(None, "tool_calls", tool_calls=[call("refund", order=7 if "Ana" in text else 8)])
        return "Done."

    with serve_chat(answer) as url:
        yield url, asked


def models(url):
    return ["--actor", "m", "--actor-url", url, "--curator", "teacher", "--curator-url", url]


def test_logs_find_their_tasks_in_the_users_world_and_are_repaired_there(logs, server, tmp_path):
    told = command("import", logs, "--out", run := tmp_path / "run", "--world", SHOP)
    assert "2 exact" in told and f"Next: curator check {run} curator repair" in told
    assert "2 reproduce" in command("check", run)
    macro = command("repair", run, *models(server[0]), "--json")["systems"]["Joint zero-shot"]["macro"]
    assert (macro["repair_at_3"], macro["base_at_3"], macro["n"]) == (1, 0, 2)


def test_a_log_with_no_system_prompt_gets_that_of_its_task_and_is_not_exact(logs, server, tmp_path):
    shop = Path(SHOP.rpartition(":")[0]).read_text()
    strict = (
        "class Strict(Shop):\n    tasks = staticmethod(lambda: [t | {'system': 'Be strict.'} for t in Shop.tasks()])"
    )
    world = f"{save(tmp_path / 'strict.py', f'{shop}{chr(10)}{strict}')}:Strict"
    assert "2 approximate: the log has no system prompt" in command(
        "import", logs, "--out", tmp_path / "run", "--world", world
    )
    command("repair", tmp_path / "run", *models(server[0]))
    branches = [json.loads(text) for text in server[1] if "step_id" not in text and "Refund" in text]
    assert branches and all(messages[0] == said("system", "Be strict.") for messages in branches)


def test_smolagents_final_answer_is_the_reply_in_a_world_without_that_tool(tmp_path):
    last = {"action_output": "No.", "tool_calls": [call("final_answer", answer="No.")], "observations": "No."}
    log = save(tmp_path / "log.json", [{"task": "Refund Ben's order.", "task_images": None}, last])
    command("import", log, "--out", run := tmp_path / "run", "--world", SHOP)
    assert "1 reproduce" in command("check", run)
    with read_run(run) as stored:
        assert [(t.failed, t.steps[0].reply) for t in stored.trajectories] == [(True, "No.")]


def test_a_refusal_says_how_else_to_get_in(tmp_path):
    told = command("import", save(tmp_path / "a.json", {"log": "other"}), "--out", tmp_path / "run", status=2)
    assert "OpenTelemetry trace" in told and "--agent" in told


def test_the_world_can_be_named_after_the_import(logs, tmp_path):
    for name, task in (("first", "Ana"), ("second", "Ben")):
        told = command("import", logs / f"{name}.json", "--task", task, "--out", run := tmp_path / "run")
    assert "--world FILE.py:CLASS" in told and "appworld" not in told.lower()
    assert "Give the agent's world as --world" in command("check", run, "--id", "Ana", status=2)
    assert "2 reproduce" in command("check", run, "--world", SHOP)
    with read_run(run) as stored:
        assert all(t.failed and t.calls_tools for t in stored.trajectories)


def test_advice_on_a_difference_is_that_of_the_world(logs, tmp_path):
    (logs / "first.json").write_text((logs / "first.json").read_text().replace('"7"', '"70"'))
    command("import", logs, "--out", tmp_path / "run", "--world", SHOP)
    told = CliRunner().invoke(app, ["check", str(tmp_path / "run")]).output
    assert "curator world check" in " ".join(told.split()) and "appworld" not in told.lower()


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("Claude Code", "Next: curator repair {} --no-replay"),
        ("SWE-agent, text", "Next: curator repair {} --no-replay"),
        ("mini-swe-agent 1", "Next: curator check {} --world swe --tasks"),
        ("mini-swe-agent 2", "Next: curator check {} --world swe --tasks"),
        ("Inspect", "Next: curator check {} --world FILE.py:CLASS"),
    ],
)
def test_without_a_world_a_curator_still_reads_the_task_and_the_steps(server, tmp_path, name, advice):
    (url, asked), run = server, tmp_path / "run"
    log = save(tmp_path / "log.json", (writers.WITH_CALLS | writers.WITHOUT_CALLS)[name](TALK))
    assert advice.format(run) in command("import", log, "--out", run)
    (proposal,) = command("repair", run, "--no-replay", *models(url)[4:], "--json")["proposals"]
    assert proposal["repair"]["repair_hint"] == HINT and "AppWorld" not in asked[0]
    assert all(text in asked[0] for text in (TALK.task, "ls -la", "a b", "Three."))


def test_an_episode_that_a_servers_error_ended_is_offered_to_no_curator(server, tmp_path):
    log = save(tmp_path / "result.json", lines([{"id": "multi_turn_base_0", "result": "Error during inference: 500"}]))
    assert command("import", log, "--out", run := tmp_path / "run", "--json")["unjudged"] == 1
    assert command("repair", run, "--no-replay", *models(server[0])[4:], "--json")["proposals"] == server[1] == []
    assert "not replayable: a server's error ended it" in command("check", run)


def test_a_run_remembers_only_servers_that_answered(logs, server, tmp_path):
    with serve_chat(str) as closed:
        pass
    url, run = server[0], tmp_path / "run"
    command("import", logs, "--out", run, "--world", SHOP)
    command("repair", run, "--id", "Ana", *models(url))
    for flag in ("--curator-url", "--actor-url"):
        assert CliRunner().invoke(app, ["repair", str(run), flag, closed, *DEAD]).exit_code in (1, 3)
        with read_run(run) as stored:
            assert closed not in stored.header.model_dump_json(include={"actors", "settings"})
    assert f"teacher at {url}, which the run remembers" in command("repair", run)
    with read_run(run) as stored:
        assert [row.status for row in stored.rows] == ["ok", "ok"]
