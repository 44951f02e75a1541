"""Real Ray, and so always in a network namespace that has only loopback."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from curator.commands.collect import collect_tasks
from curator.commands.repair import repair_failures
from curator.commands.repairer import RepairOrder
from curator.plan.choices import Choices
from curator.plan.resolver import plan_play
from curator.plan.runs import RunPlan, plan_collection
from curator.session.actor_setup import ActorSetup
from curator.session.session import Session
from replay.cluster import address
from replay.errors import BadInput
from replay.store.run import write_run

TASKS = ["alarms-01_1", "alarms-04_1", "notes-01_1", "notes-04_1"]


@pytest.fixture
def offline(needs, request):
    def run(*command):
        fence = [needs("bwrap"), "--dev-bind", "/", "/", "--unshare-net", "--die-with-parent"]
        return subprocess.run(
            [*fence, *map(str, command)],
            env=os.environ | {"PYTHONPATH": str(request.config.rootpath)},
            capture_output=True,
            text=True,
            timeout=600,
        )

    return run


async def test_a_run_that_loses_one_of_two_nodes_has_the_rows_of_a_local_run(offline, engine, solver_url, tmp_path):
    local, spread = tmp_path / "local", tmp_path / "spread"
    chosen = Choices.of({role: {"name": "m", "url": solver_url} for role in ("actor", "curator")})
    await collect_tasks(plan_collection(local, chosen), Session(engine=engine), local, ",".join(TASKS), 2)
    shutil.copytree(local, spread)
    with write_run(local) as run:
        await repair_failures(RunPlan(run, chosen), Session(engine=engine), RepairOrder())

    script = Path(__file__).with_name("two_nodes.py")
    moved = f"--set=actor.moved_from={solver_url}"  # Inside the namespace, the same solver has another address.
    done = offline(sys.executable, script, tmp_path, "repair", spread, "--curator", "m", moved, "--json")
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout.splitlines()[-1])

    assert seen["status"] == 0, seen["stderr"]
    assert min(seen["worlds"]) > 0
    assert re.search(rf"Lost node .*{seen['killed'][:8]}.* Its [1-9]\d* world", seen["stderr"]), seen["stderr"]
    for name in ("rows.jsonl", "branches.jsonl"):
        here, there = (sorted((folder / name).read_text().splitlines()) for folder in (local, spread))
        assert there == here and len(here) >= 4
    assert seen["leftovers"] == []
    assert json.loads(seen["stdout"]) and "Traceback" not in seen["stderr"] and "raylet" not in seen["stderr"]
    assert '"ray"' not in (spread / "run.json").read_text()


def test_a_world_of_ones_own_has_the_same_rows_on_ray(offline, tmp_path):
    done = offline(sys.executable, Path(__file__).with_name("shop_on_ray.py"), tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Worlds run on 1 node(s)") == 1
    for name in ("branches.jsonl", "rows.jsonl"):
        here, there = (sorted((tmp_path / run / name).read_text().splitlines()) for run in ("local", "spread"))
        assert there == here
    outcomes = [(pair["hint"]["passed"], pair["base"]["passed"]) for row in here for pair in json.loads(row)["pairs"]]
    assert outcomes == [(True, False)] * 4 * 3


def test_an_address_where_nothing_listens_is_bad_input(offline, curator, tmp_path):
    actor = ["--actor", "m", "--actor-url", "http://127.0.0.1:1/v1"]
    done = offline(
        *curator.argv, "collect", "--tasks", "dev", "--out", tmp_path / "run", *actor, "--ray", "127.0.0.1:2"
    )
    assert done.returncode == 2
    assert done.stderr.startswith("error: --ray: nothing answers at 127.0.0.1:2") and done.stderr.count("\n") == 1


@pytest.mark.parametrize("given", ["head", "head:0", "head:70000", "ray://head:10001", "a..b:1", ":6379", "Local"])
def test_a_malformed_address_is_refused_before_anything_starts(given, tmp_path):
    with pytest.raises(BadInput, match="HOST:PORT"):
        ActorSetup(plan_play(Choices.of({"engine": {"ray": given}})))


def test_ray_is_needed_only_when_it_is_asked_for(monkeypatch):
    for given in ("local", "auto", "head-1.example:6379", "[::1]:6379"):
        address.check_address(given)
    monkeypatch.setitem(sys.modules, "ray", None)
    address.check_address("")
    with pytest.raises(BadInput, match="pip install 'ray"):
        address.check_address("local")
