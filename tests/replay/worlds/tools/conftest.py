import asyncio
import sys
import threading
from contextlib import ExitStack
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

import curator
from curator import Call, Repair, Reply


@pytest.fixture
def world(tmp_path, monkeypatch):
    """The name of a class in worlds.py."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return lambda name: f"{Path(__file__).with_name('worlds.py')}:{name}"


_TALLY = '''
import curator

{top}

class Tally:
    @staticmethod
    def tasks():
        return [{{"id": f"t{{n}}", "instruction": "Count to 2."}} for n in range({tasks})]

    def __init__(self, task):
        self.task, self.count = task["id"], 0
        {init}

    @curator.tool
    def add(self) -> int:
        """Add one."""
        {add}

    def check(self, reply):
        {check}
'''


class Counting:
    """It adds once, and twice if it has a hint or is `perfect`. Its pauses let other episodes in."""

    name = "counting"

    def __init__(self, perfect=False):
        self.perfect, self.asked = perfect, 0

    async def reply(self, request):
        self.asked += 1
        await asyncio.sleep(0.002)
        guided = self.perfect or any("Guidance:" in message.content for message in request.messages)
        if sum(message.role == "assistant" for message in request.messages) < 1 + guided:
            return Reply("", 1, calls=[Call(name="add", arguments={})])
        return Reply("Done.", 1)


class OnceMore:
    name = "once more"

    def propose(self, trajectory, draw):
        return Repair(step_id=1, repair_hint="Once more.")


class Project:
    """A user's folder, with a world whose parts a test writes."""

    def __init__(self, folder):
        self.folder, self.world, self.run = folder, f"{folder}/tally.py:Tally", folder / "run"

    def write(self, top="", init="", add="self.count += 1; return self.count", check="return self.count == 2", tasks=4):
        (self.folder / "tally.py").write_text(_TALLY.format(top=top, init=init, add=add, check=check, tasks=tasks))

    def open(self, perfect=False, **settings):
        self.actor = Counting(perfect)
        dotted = {f"engine.{key}": value for key, value in settings.items()}
        return curator.open_run(self.run, world=self.world, actor=self.actor, settings=dotted)

    def collect(self, **settings):
        with self.open(**settings) as run:
            return run.collect("all")

    def repair(self, **settings):
        """The passes of HINT and of BASE, of 12 each, with a hint that always works."""
        with self.open(**settings) as run:
            run.repair(OnceMore())
            pairs = [pair for row in run.rows() for pair in row.pairs]
        return sum(pair.hint.passed for pair in pairs), sum(pair.base.passed for pair in pairs)


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("replay.worlds.leftovers.cache_folder", lambda: tmp_path / ".cache")
    known = set(sys.modules)
    yield Project(tmp_path)
    for name in set(sys.modules) - known:
        if str(tmp_path) in repr(getattr(sys.modules[name], "__spec__", None)):
            del sys.modules[name]


@pytest.fixture
def serve():
    """Starts a loopback server that answers each path with `answer(path)`, and returns its URL."""
    with ExitStack() as stack:

        def start(answer):
            class Handler(BaseHTTPRequestHandler):
                def do_GET(self):
                    body = str(answer(self.path)).encode()
                    self.send_response(200)
                    self.end_headers()
                    self.wfile.write(body)

                def log_message(self, *_):
                    pass

            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
            server.socket.listen(64)
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            stack.callback(server.shutdown)
            return f"http://127.0.0.1:{server.server_port}"

        yield start


@pytest.fixture
def service(serve):
    """A counter, which lists what it is asked."""
    state = SimpleNamespace(asked=[], count=0)

    def answer(path):
        state.asked.append(path)
        state.count = {"/reset": 0, "/add": state.count + 1, "/count": state.count}[path]
        return state.count

    state.url = serve(answer)
    return state


@pytest.fixture
def meeting(serve):
    """The URL of a server that answers once this many requests wait."""
    return lambda size: serve(partial(lambda barrier, _: barrier.wait(), threading.Barrier(size, timeout=30)))
