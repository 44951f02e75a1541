"""The commands of docs/how-to/improve-agent.md, in its order, on the example agent. Only the model is scripted."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.agent_libraries import warm_python
from tests.docs.pages import ROOT, block_commands, blocks
from tests.model_server import model_server

PAGE = (ROOT / "docs/how-to/improve-agent.md").read_text().partition("## How lessons are tried")[0]
HINT, RULE = (
    "This order is old, so give store credit.",
    "Look every order up before you settle it, and follow the policy.",
)
# Where a flag is given twice, the later one counts.
SMALLER = {"collect": ["--episodes", 1], "repair": ["--set", "seeds=[1]"], "lessons": ["--episodes", 1]}


def model(heard):
    """It refunds every order, unless it is told otherwise. As a curator it gives the hint, and makes the rule of it."""
    if not heard.body.get("tools"):
        return json.dumps({"step_id": 1, "repair_hint": HINT}) if "repair_hint" in heard.text else RULE
    if "front desk" in heard.text:
        return "transfer_to_returns", {}
    if not (order := re.search(r"A\d{3}", heard.text)):
        return "Which order is it?"
    plan = ["give_credit" if HINT in heard.text else "refund"]
    if RULE in heard.body["instructions"]:
        days = re.search(r"Bought (\d+)", heard.text)
        plan = ["get_order", "give_credit" if days and int(days[1]) > 30 else "refund"]
    return next(((name, {"order": order[0]}) for name in plan if name not in heard.called), "Settled.")


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A copy of the example, in which `python` has the Agents SDK and `curator` is this one."""
    (programs := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{programs}:{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.chdir(shutil.copytree(ROOT / "examples/support", tmp_path / "support"))
    with warm_python(tmp_path, "agents") as python:
        for name, command in (("python", python), ("curator", shlex.join([sys.executable, "-m", "curator"]))):
            (programs / name).write_text(f'#!/bin/sh\nexec {command} "$@"')
            (programs / name).chmod(0o755)
        yield


def test_from_failures_to_a_changed_prompt_to_a_gate(curator, project, tmp_path):
    agent, said = Path("agent.py"), {}
    original = agent.read_text()
    with model_server(model) as server:
        page = PAGE.replace("MODEL", "m").replace("URL", server.url)
        Path("curator.toml").write_text(blocks(page, "toml")[0])
        for words in block_commands(page):
            said[words[0], words[-1]] = output = curator(*words, *SMALLER.get(words[0], ())).stdout
            if words[0] == "lessons":
                pasted = re.search(r"Paste this .*\n\n(.*)\n", output)[1]
                agent.write_text(re.sub(r'(?m)^((TRIAGE|RETURNS) = .*)"$', rf'\1 {pasted}"', original))
        assert pasted == RULE and "model-written by m" in said["lessons", "lessons.json"]
        assert "does not show which is better" in said["compare", "runs/retry"]
        compared = said["compare", "baseline"]
        assert "clearly better" in compared and "Fixed (11)" in compared and compared.count(f"+ {RULE}") == 2

        agent.write_text(original)
        summary = {"GITHUB_STEP_SUMMARY": str(tmp_path / "summary.md")}
        steps = [step["run"].replace("--episodes 4", "") for step in yaml.safe_load(blocks(page, "yaml")[0])]
        statuses = [subprocess.run(["bash", "-ec", step], env=os.environ | summary).returncode for step in steps]
    written = (tmp_path / "summary.md").read_text()
    assert statuses == [0, 4] and "NEW is clearly worse" in written and "Regressed (11)" in written
