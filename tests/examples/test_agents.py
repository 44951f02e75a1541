"""Agents in the real libraries, unchanged. One seed each, since their episodes are slow to start."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from replay.progress import Progress
from replay.store.run import read_run
from replay.worlds.swe.planting import fetch, plant
from tests.agent_libraries import OFFLINE, agent_command, warm_python
from tests.model_server import model_server
from tests.replay.worlds.swe.conftest import NO_PLUGINS

AGENTS, SUPPORT = Path(__file__).with_name("agents"), Path(__file__).parents[2] / "examples" / "support"
HINT = "Do the step that you were about to skip."
MODULES = {
    "langgraph": ("langchain_openai", "langgraph.prebuilt", "openai.resources.chat"),
    "pydantic_ai": ("pydantic_ai.models.openai",),
    "anthropic": ("anthropic.resources.beta",),
}


@pytest.fixture
def repaired(curator, tmp_path, monkeypatch):
    """Collects one failure and repairs it. Returns that, its row, and the requests of its branches."""

    def run(folder, command, tasks, actor, step_id, *flags):
        def model(heard):
            return (
                json.dumps({"step_id": step_id, "repair_hint": HINT})
                if heard.body["model"] == "critic"
                else actor(heard)
            )

        monkeypatch.chdir(folder)
        with model_server(model) as server:
            given = ("--agent", command, "--tasks-file", tasks, "--actor-url", server.url, *flags)
            patient = ("--outside", "separate", "--step-timeout", 600)
            curator("collect", *given, *patient, "--out", tmp_path / "run", env=OFFLINE)
            server.heard.clear()
            critic = ("--curator", "critic", "--curator-url", server.url)
            curator("repair", tmp_path / "run", *critic, "--set", "seeds=[1]", env=OFFLINE)
        with read_run(tmp_path / "run") as stored:
            (failure,), (row,) = stored.trajectories, stored.rows
        assert [(pair.hint.passed, pair.base.passed) for pair in row.pairs] == [(True, False)]
        assert row.hint_lost is None
        return failure, row, server.heard

    return run


def test_the_readme_shows_the_example():
    shown = re.search(r"```py\n(.*?)```", (SUPPORT.parents[1] / "README.md").read_text(), re.DOTALL)[1]
    assert shown in (SUPPORT / "agent.py").read_text()


def test_the_example_is_repaired_across_its_handoff(repaired):
    def desk(heard):
        if heard.body["model"] == "customer":
            return "That is order A143."
        if "front desk" in heard.text:
            return "transfer_to_returns", {}
        if "A143" not in heard.text:
            return "Which order is it?"
        plan = ["get_order", "give_credit"] if HINT in heard.text else ["refund"]
        return next(((name, {"order": "A143"}) for name in plan if name not in heard.called), "Settled.")

    flags = ("--tasks", "backpack", "--agent-model", "gpt-5-mini")
    failure, _, heard = repaired(SUPPORT, agent_command("agent.py", "customer"), "tasks.jsonl", desk, 0, *flags)
    assert [step.code or step.reply for step in failure.steps] == [
        "transfer_to_returns()",
        "Which order is it?",
        "refund(order='A143')",
        "Settled.",
    ]
    assert failure.steps[1].followup[0].content == "That is order A143."
    assert [tool["function"]["name"] for tool in failure.steps[1].tools] == ["get_order", "refund", "give_credit"]
    assert [HINT in one.text for one in heard if one.body["model"] == "customer"] == [False, False]


@pytest.mark.parametrize(
    ("library", "route"), [("langgraph", "chat/completions"), ("pydantic_ai", "responses"), ("anthropic", "messages")]
)
def test_an_agent_that_streams_is_repaired(repaired, tmp_path, library, route):
    def clerk(heard):
        plan = ["open_ticket", "note", "close"] if HINT in heard.text else ["open_ticket", "close"]
        arguments = {"ticket": re.findall(r"ticket (\w{32})", heard.text)[0]} if heard.called else {}
        return (plan[len(heard.called)], arguments) if len(heard.called) < len(plan) else "Closed."

    (tasks := tmp_path / "tasks.csv").write_text("id,instruction\ncase,Handle my case.\n")
    with warm_python(tmp_path, *MODULES[library]) as python:
        failure, row, heard = repaired(AGENTS, f"{python} in_{library}.py", tasks, clerk, 1)
    assert [step.output for step in failure.steps[1:]] == ["done", ""] and row.drift == [1]
    assert {(one.route, "stream" in one.body) for one in heard if one.body["model"] == "small"} == {(route, False)}
    if library == "anthropic":
        assert all(one.history[1]["content"][0]["signature"] == "c2ln" for one in heard if one.route == route)


@pytest.fixture
async def planted(needs, tmp_path):
    """The tasks file of a package with one planted bug, and the patch that mends it."""
    needs("bwrap")
    files = {"src/trinket.py": "def is_even(number):\n    return number % 2 == 0\n"}
    files["tests/test_trinket.py"] = (
        "from trinket import is_even\n\n\ndef test_it():\n    assert is_even(4) and not is_even(3)\n"
    )
    files["tests/test_other.py"] = "def test_import():\n    import trinket\n"
    files["tox.ini"] = NO_PLUGINS
    for name, text in files.items():
        (tmp_path / "trinket-1.0" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "trinket-1.0" / name).write_text(text)
    repository = fetch(str(tmp_path / "trinket-1.0"), tmp_path / "repos")
    (bug,) = await plant(repository, 1, 0, Progress())
    subprocess.run(["git", "checkout", "-q", bug["base_commit"]], cwd=repository, check=True)
    task = {"id": "bug", "instruction": bug["problem_statement"], "tree": str(repository)}
    task["test_patch"] = bug["test_patch"]
    (tmp_path / "tasks.jsonl").write_text(json.dumps(task | {"test": [sys.executable, "-m", "pytest", "-q", "tests"]}))
    return tmp_path / "tasks.jsonl", bug["patch"]


def test_mini_swe_agents_own_runner_is_repaired(repaired, planted):
    def engineer(heard):
        mending = [f"git apply <<'END'\n{planted[1]}END"] * (HINT in heard.text)
        commands = ["pwd; cat src/trinket.py", *mending, "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"]
        return "bash", {"command": commands[len(heard.called)]}

    failure, row, _ = repaired(AGENTS, agent_command("in_mini_swe_agent.py"), planted[0], engineer, 1)
    assert "def is_even" in failure.steps[0].output and row.drift == [1]
