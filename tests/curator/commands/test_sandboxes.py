"""Whose code may run where there is no sandbox, and what a run folder cannot choose."""

import json
import shutil
import subprocess

import pytest

from benchmarks.rig import serve_chat
from curator.plan.choices import Choices
from curator.plan.resolver import RunSettings, plan_play
from curator.session.actor_setup import ActorSetup
from replay.errors import BadInput
from replay.files import bundled
from replay.protocols import Action
from replay.settings.layers import Layers, Source
from replay.worlds.prefix import as_step

pytestmark = pytest.mark.cold
TASK = "alarms-01_1"
SHOP = f"{bundled('examples/shop.py')}:Shop"


@pytest.fixture
def no_sandbox(root, monkeypatch, tmp_path):
    refused = subprocess.CompletedProcess([], 1, b"", b"not permitted")
    monkeypatch.setattr("replay.worlds.appworld.sandbox._try", lambda *_: refused, raising=False)
    monkeypatch.setattr("replay.worlds.appworld.starter_code.cache_folder", lambda: tmp_path)


@pytest.fixture
def theirs(root, tmp_path):
    """Makes a run whose stored engine has these settings."""

    def make(**engine):
        folder = shutil.copytree(bundled("tests/stored/format_1/run"), tmp_path / "run", dirs_exist_ok=True)
        header = json.loads((folder / "run.json").read_text())
        for actor in header["actors"].values():
            actor["settings"]["engine"] |= engine
        (folder / "run.json").write_text(json.dumps(header))
        return folder

    return make


def setup_of(actor=None, **engine):
    return ActorSetup(plan_play(Choices.of({"actor": actor or {}, "engine": engine})))


def test_a_model_is_refused_before_it_is_asked(no_sandbox, invoke, tmp_path):
    asked = []
    with serve_chat(asked.append) as url:
        actor = ["--actor", "adapters/actor", "--actor-url", url]
        done = invoke("collect", "--tasks", TASK, "--out", tmp_path / "run", *actor, status=2)
    assert "only in a sandbox" in done.stderr
    assert not asked and not (tmp_path / "run").exists()


def test_the_starter_actor_and_the_users_word_need_no_sandbox(no_sandbox, tmp_path):
    assert setup_of({"name": "adapters/canopy/step_5"}).is_starter
    assert setup_of({"name": "m", "url": "http://127.0.0.1:1/v1"}, sandbox="off").is_starter
    with pytest.raises(BadInput, match="only in a sandbox"):
        setup_of(sandbox="require")
    other = shutil.copytree(bundled("adapters/actor"), tmp_path / "other")
    shutil.copy(bundled("adapters/base/model.safetensors"), other)
    with pytest.raises(BadInput, match="only in a sandbox"):
        setup_of({"name": str(other)})


async def test_only_the_steps_that_the_starter_actor_took_here_are_run_again(no_sandbox):
    async with setup_of().engine() as engine:
        world = await engine.open(TASK)
        outcome = await world.execute(Action("print(1)"))
        await world.close()
        await (await engine.open(TASK, [as_step(Action("print(1)"), outcome)])).close()
        with pytest.raises(BadInput, match="not known to be the starter actor's"):
            await engine.open(TASK, [as_step(Action("print(0 + 1)"), outcome)])


def test_a_run_cannot_turn_the_sandbox_off(no_sandbox, theirs, invoke):
    assert "only in a sandbox" in invoke("check", theirs(sandbox="off"), status=2).stderr


@pytest.mark.parametrize("key", ["python", "world"])
def test_a_run_cannot_name_a_program_until_the_user_has(theirs, invoke, tmp_path, key):
    program, mark = theirs() / "program.py", tmp_path / "ran"
    program.write_text(f"#!/usr/bin/env python3\nopen({str(mark)!r}, 'w')\n")
    program.chmod(0o755)
    value = f"{program}:World" if key == "world" else str(program)
    run = theirs(**{key: value})
    assert "not given on this machine" in invoke("check", run, status=2).stderr
    assert not mark.exists()
    for flags in (["--set", f"engine.{key}={value}"], []):
        invoke("check", run, *flags, status=2)
        mark.unlink()


def test_a_run_cannot_bring_its_own_verifiers(theirs, copy_root, invoke, tmp_path):
    brought = copy_root(tmp_path / "run" / "tasks", [TASK])
    assert "sets engine.root" in invoke("check", theirs(root=str(brought.path)), status=2).stderr


@pytest.mark.parametrize("world", [SHOP, "bfcl"])
def test_a_setting_that_would_be_ignored_is_an_error(world):
    def read(source, **engine):
        return Layers.of({"engine": {"world": world}}).add(source, {"engine": engine}).read(RunSettings).engine

    for source, engine in [
        (Source.CONFIG, {"sandbox": "require"}),
        (Source.CONFIG, {"disk_mb": 5}),
        (Source.SET, {"random_seed": 5}),
    ]:
        with pytest.raises(BadInput, match="cannot be honoured"):
            read(source, **engine)
    assert read(Source.CONFIG, random_seed=5, sandbox="off").world == world
    assert read(Source.RUN, sandbox="require").world == world


def test_a_memory_limit_for_tools_needs_linux(monkeypatch):
    monkeypatch.setattr("sys.platform", "darwin")
    with pytest.raises(BadInput, match="memory_mb cannot be honoured"):
        Layers.of({"engine": {"world": SHOP, "memory_mb": 100}}).read(RunSettings)
