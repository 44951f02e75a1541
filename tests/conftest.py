import asyncio
import gc
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, nullcontext
from functools import cache, partial
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from benchmarks.rig import serve_chat, sloppy_solver
from curator.plan.choices import Choices
from curator.plan.configs import plan_canopy, plan_exam, plan_grpo, plan_labelling
from curator.session.session import Session
from curator.starter.root import starter_root
from curator.starter.tasks import starter_tasks
from replay.branching.replayer import Replayer
from replay.files import bundled
from replay.progress import Progress
from replay.settings.engines import AppWorldSettings
from replay.settings.schema import PlaySettings
from replay.store.run import write_run
from replay.worlds.appworld.engine import engine_facts, open_engine
from replay.worlds.appworld.interpreter import find_interpreter
from replay.worlds.appworld.root import Root
from replay.worlds.memo.engine import MemoEngine
from replay.worlds.memo.file import open_memo
from tests.blank_curves import BlankFigure
from tests.built_once import build_once
from tests.command import Command
from tests.memory_world import MemoryEngine, play_codes
from tests.warm_appworld import WarmAppWorld

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ.pop("APPWORLD_ROOT", None)
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts its background jobs with Ctrl-C ignored.

SLOWEST = [
    f"tests/{name}"
    for name in (
        "curator/training",
        "replay/worlds/appworld",
        "curator/cli",
        "replay/worlds/swe",
        "curator/commands",
        "examples",
        "replay/programs",
        "replay/worlds/tools",
        "curator/starter",
        "replay/cluster",
        "actor_rl/distributed",
        "curator/campaign",
        "curator/stored",
        "curator/doctor",
        "curator/report",
        "actor_rl",
        "curator/api",
        "docs",
        "curator/evaluation",
        "actor_rl/vllm",
    )
]
FEW_TASKS = ("alarms-01_1", "alarms-04_1", "notes-01_1", "notes-04_1", "songs-01_1", "payments-04_1")


HEAVY_FIXTURES = {"interpreter", "curator", "launcher", "needs"}
"""They start AppWorld, the command, training ranks or another program. So does any fixture that uses one of them."""
HEAVY_FOLDERS = ("tests/replay/worlds/appworld", "tests/replay/worlds/bfcl", "tests/curator/training")
HEAVY_LIBRARIES = {"torch", "transformers", "peft", "trl", "accelerate", "datasets", "tokenizers", "safetensors"}
HEAVY_LIBRARIES |= {"ray", "playwright", "swebench", "mkdocs"}
WARM = WarmAppWorld()


class HeavyImports:
    """An import hook for --fast. It skips the test, or the file of tests, that imports a heavy library."""

    def find_spec(self, name, path, target=None):
        if name in HEAVY_LIBRARIES:
            pytest.skip(f"--fast leaves out {name}", allow_module_level=True)


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="only the tests that need no AppWorld, model, browser or Ray")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out by --fast, although it uses no heavy fixture or library")
    config.addinivalue_line("markers", "cold: starts AppWorld's workers anew, since how they start is its subject")
    config.addinivalue_line("markers", "curves: renders the panels of curves.png")
    config.add_cleanup(WARM.close)
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    build_once(patch)
    patch.setattr(os, "fsync", os.fstat)  # No test cuts the power. A closed file is still refused.
    if config.getoption("fast"):
        patch.setattr(sys, "meta_path", [HeavyImports(), *sys.meta_path])
        # A command that runs in the test's process reaches AppWorld or BFCL through no fixture, but through this.
        skip = partial(pytest.skip, "--fast leaves out the benchmarks' own environments")
        patch.setattr("replay.worlds.environments.cache_folder", skip)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make millions of objects that stay, and each full collection of garbage would walk them all."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)  # Later imports do the same.
        gc.enable()


def pytest_ignore_collect(collection_path, config):
    if config.getoption("fast") and collection_path in [config.rootpath / folder for folder in HEAVY_FOLDERS]:
        return True
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """A folder's tests share costly fixtures, so they stay on one worker. The slow folders start first."""

    def folder(item):
        return str(item.path.parent.relative_to(config.rootpath))

    def slow(item):
        return item.get_closest_marker("slow") or HEAVY_FIXTURES.intersection(item.fixturenames)

    if config.getoption("fast"):
        config.hook.pytest_deselected(items=[item for item in items if slow(item)])
        items[:] = [item for item in items if not slow(item)]
    for item in items:
        item.add_marker(pytest.mark.xdist_group(folder(item)))
    items.sort(key=lambda item: SLOWEST.index(folder(item)) if folder(item) in SLOWEST else len(SLOWEST))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    is_cold = item.get_closest_marker("cold") or item.nodeid.startswith("tests/replay/worlds/appworld")
    with nullcontext() if is_cold else WARM.in_use(), pytest.MonkeyPatch.context() as patch:
        if not item.get_closest_marker("curves"):
            patch.setattr("actor_rl.trainer.curves.Figure", BlankFigure)
        return (yield)


@pytest.fixture(autouse=True)
def given_nothing(tmp_path_factory, monkeypatch):
    """What a test gives, such as an address for a key, is remembered for that test alone."""
    monkeypatch.setattr("replay.given.cache_folder", cache(lambda: tmp_path_factory.mktemp("given")))


@pytest.fixture(scope="session")
def interpreter():
    return find_interpreter()


@pytest.fixture(scope="session")
def tasks():
    return {task.id: task for task in starter_tasks(0)}


@pytest.fixture(scope="session")
def root(interpreter):
    return Root(starter_root(interpreter))


@pytest.fixture(scope="session")
def copy_root(root):
    """Makes a root of a few tasks, with the split `few`, that a test may damage."""

    def copy(folder, task_ids=FEW_TASKS):
        for part in ("base_dbs", "api_docs", *(f"tasks/{task_id}" for task_id in task_ids)):
            shutil.copytree(root.data / part, folder / "data" / part)
        (folder / "data" / "datasets").mkdir()
        (folder / "data" / "datasets" / "few.txt").write_text("\n".join(task_ids))
        return Root(folder)

    return copy


@pytest.fixture(scope="session")
async def engine(root, interpreter):
    async with open_engine(root, interpreter, AppWorldSettings()) as opened:
        yield opened


@pytest.fixture
def memory_engine():
    """The in-memory world's engine. A test must leave none of its worlds open."""
    engine = MemoryEngine()
    yield engine
    assert not engine.live


@pytest.fixture
def replayer_on(tmp_path):
    """Makes a replayer on a new run."""
    with ExitStack() as stack:

        def make(actor, /, engine, name="run", **chosen):
            run = stack.enter_context(write_run(tmp_path / name))
            run.bind("scripted", {"actor": "scripted"}, {})
            return Replayer(engine, actor, PlaySettings(**chosen), run, "scripted")

        yield make


@pytest.fixture
def replayer_for(replayer_on, engine):
    """Makes a replayer that plays on AppWorld, unless it is given another engine."""
    return lambda actor, /, engine=engine, name="run", **chosen: replayer_on(actor, engine, name, **chosen)


@pytest.fixture(scope="session")
def record(engine):
    """Plays code into a trajectory."""
    return lambda task_id, codes, engine=engine: play_codes(task_id, codes, engine)


@pytest.fixture(scope="session")
def solver_url(tasks):
    with serve_chat(sloppy_solver(list(tasks.values()))) as url:
        yield url


@pytest.fixture(scope="session")
def curator():
    return Command()


@pytest.fixture(scope="session")
def until():
    """Waits for a condition. The limit is only there to end a test that would otherwise hang."""

    async def wait(condition):
        async with asyncio.timeout(120):
            while not (found := condition()):
                await asyncio.sleep(0.01)
        return found

    return wait


@pytest.fixture(scope="session")
def needs():
    """The path of a program. Without it the test is skipped, except in CI, which installs it."""

    def find(*programs):
        path = next(filter(None, map(shutil.which, programs)), None)
        if path is None:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{programs[0]} is not installed")
        return path

    return find


@pytest.fixture(scope="session")
def memo_path(tmp_path_factory):
    return tmp_path_factory.mktemp("memo") / "memo.sqlite"


@pytest.fixture(scope="session")
def job(engine, root, interpreter, memo_path):
    """Makes a plan from a starter config, and a session on the tests' own engine and memo."""
    with open_memo(memo_path) as memo:
        shared = MemoEngine(engine, memo, engine_facts(root, interpreter, AppWorldSettings()), 100)

        def make(config, out, progress=None, planner=None, **dotted):
            settings = {"out": str(out), "engine.memo": str(memo_path), **dotted}
            chosen = Choices.of_call(bundled(f"configs/starter/{config}.toml"), {}, settings)
            planner = planner or {"grpo": plan_grpo, "label": plan_labelling}.get(config.split("-")[0], plan_canopy)
            return planner(chosen), Session(progress, shared)

        yield make


@pytest.fixture(scope="session")
def exam(job):
    return partial(job, planner=plan_exam)


class StopAt(Progress):
    """Stops training after some steps."""

    class Stopped(Exception):
        pass

    def __init__(self, steps):
        self.left = steps

    def stage(self, name, total):
        def advance(units):
            self.left -= units
            if self.left <= 0:
                raise self.Stopped

        return advance


@pytest.fixture(scope="session")
def stop_at():
    return StopAt


@pytest.fixture(scope="session")
def metrics():
    def read(folder):
        return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]

    return read


class Launcher:
    """Two ranks that meet on loopback."""

    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as taken:
            self.port = str(taken.getsockname()[1])
        self.common = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(bundled("")), "OMP_NUM_THREADS": "1"}
        # Torch looks up a name for each peer's address. With this, the C library asks no name server.
        self.common["RES_OPTIONS"] = "attempts:0"
        self.common["NCCL_SOCKET_IFNAME"] = "lo"

    def spawn(self, command, ranks=2):
        """`command` as each rank, without a launcher's own start-up."""
        shared = self.common | {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": self.port}
        processes = [subprocess.Popen(command, env=shared | {"RANK": n, "LOCAL_RANK": n}) for n in "01"[:ranks]]
        try:
            assert [process.wait(300) for process in processes] == [0] * ranks
        finally:
            for process in processes:
                process.kill()

    def run(self, command):
        """`command` is an `accelerate launch` line."""
        program, launch, *rest = map(str, command)
        whole = [Path(sys.executable).with_name(program), launch, "--main_process_port", self.port, *rest]
        done = subprocess.run(whole, env=self.common, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
        return done


@pytest.fixture(scope="module")
def launcher():
    return Launcher()
