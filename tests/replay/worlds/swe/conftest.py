"""Tasks planted in a small package. CANOPY_SWE_PACKAGE names a real one instead, which is then fetched."""

import json
import os

import pytest

from replay.progress import Progress
from replay.protocols import Action
from replay.settings.engines import SweSettings
from replay.worlds.swe.instances import read_instances
from replay.worlds.swe.planting import fetch, plant
from replay.worlds.swe.tasks import SweTasks

SOURCE = """
def shout(text):
    return text.upper() + "!"


def is_even(number):
    return number % 2 == 0


def clamp(number, highest):
    return number if number < highest else highest
"""
TESTS = """
import pytest

from trinket import clamp, is_even, shout


@pytest.mark.parametrize(("text", "loud"), [("a - b", "A - B!")])
def test_shout(text, loud):
    assert shout(text) == loud


def test_is_even():
    assert is_even(4) and not is_even(3)


def test_clamp():
    assert clamp(5, 3) == 3
"""
NO_PLUGINS = "[pytest]\naddopts = --disable-plugin-autoload\n"
"""The sandbox borrows our pytest, whose plugins take longer to import than all else."""


@pytest.fixture(scope="package")
async def task_file(needs, tmp_path_factory):
    needs("bwrap")
    package, folder = tmp_path_factory.mktemp("source") / "trinket-1.0", tmp_path_factory.mktemp("mes tâches")
    for name, text in {"src/trinket.py": SOURCE, "tests/test_trinket.py": TESTS, "tox.ini": NO_PLUGINS}.items():
        (package / name).parent.mkdir(parents=True, exist_ok=True)
        (package / name).write_text(text)
    repository = fetch(os.environ.get("CANOPY_SWE_PACKAGE", str(package)), folder / "repos")
    planted = await plant(repository, 2, 0, Progress())
    assert len(planted) == 2
    (folder / "tasks.jsonl").write_text(
        "".join(json.dumps(t | {"repo": f"repos/{repository.name}"}) + "\n" for t in planted)
    )
    return folder / "tasks.jsonl"


@pytest.fixture(scope="package")
def instances(task_file):
    return list(read_instances(str(task_file)).values())


@pytest.fixture(scope="package")
def swe_tasks(task_file):
    def make(path=task_file, **settings):
        return SweTasks(SweSettings(world="swe", root=str(path), **settings))

    return make


@pytest.fixture(scope="package")
async def swe(swe_tasks):
    async with swe_tasks(memory_mb=300, output_chars=2000, disk_mb=20).open() as engine:
        yield engine


@pytest.fixture(scope="package")
def applying():
    return lambda patch: f"git apply <<'END_OF_PATCH'\n{patch}END_OF_PATCH"


@pytest.fixture(scope="package")
def play():
    async def run(engine, task_id, *commands):
        world = await engine.open(task_id)
        try:
            return [await world.execute(Action(command)) for command in commands], await world.judge()
        finally:
            await world.close()

    return run


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CANOPY_CURATOR_CACHE", str(tmp_path / "cache"))
