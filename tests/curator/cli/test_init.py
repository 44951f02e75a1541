import json
import re
import tomllib
from pathlib import Path

import pytest

from benchmarks.rig import completion, serve_chat
from curator.plan.resolver import RunSettings


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def answer(request):
    """A curator with one hint, and an actor that switches the lights only when it is given that."""
    asked, last = json.dumps(request["messages"]), request["messages"][-1]["content"]
    if request["model"] == "critic":
        return '{"step_id": 0, "repair_hint": "Use the switches."}'
    if "Guidance" not in last:
        return "Done."
    wanted = [{"room": room, "on": f"in the {room} only" in asked} for room in ("kitchen", "hall", "study")]
    calls = [{"id": own["room"], "function": {"name": "switch", "arguments": json.dumps(own)}} for own in wanted]
    return completion(None, "tool_calls", tool_calls=[call | {"type": "function"} for call in calls])


def test_what_it_writes_serves_the_commands_that_it_suggests(invoke):
    with serve_chat(answer) as url:
        printed = invoke("init", "--actor", "doer", "--actor-url", url, "--curator", "critic").stdout
        invoke("world", "check", "world.py:Lights")
        shown = json.loads(invoke("config", "show", "curator.toml", "--json").stdout)["settings"]
        assert shown["curator.url"]["value"] == url
        _, collected, repaired = (invoke(*line.split()[1:]).stdout for line in printed.splitlines()[1:])
    assert "3 failed" in collected and "It repaired 3 of 3 failures" in repaired


def test_each_commented_setting_exists_and_odd_names_are_quoted(invoke):
    invoke("init", "mon projet", "--actor", 'C:\\a "b" é', "--world", "bfcl")
    text = Path("mon projet/curator.toml").read_text()
    settings = RunSettings.model_validate(tomllib.loads(re.sub(r"^# (\w+ = )", r"\1", text, flags=re.MULTILINE)))
    assert (settings.curator.name, settings.token_budget) == ('C:\\a "b" é', 1_000_000)
    assert not Path("mon projet/world.py").exists()


def test_it_overwrites_nothing_and_writes_nothing_invalid(invoke):
    Path("world.py").write_text("mine")
    assert "world.py exists already" in invoke("init", status=2).stderr
    assert "is a file" in invoke("init", "world.py", status=2).stderr
    assert "FILE.py:CLASS" in invoke("init", "--world", "shop", status=2).stderr
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("world.py", "mine")]
