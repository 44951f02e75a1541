"""What the benchmarks and the tests both need: stock AppWorld, a scripted actor and a loopback endpoint."""

import json
import random
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import psutil

from curator.starter.program import solution
from curator.starter.tasks import StarterTask
from replay.protocols import Reply, Request
from replay.worlds.appworld.interpreter import Interpreter
from replay.worlds.appworld.root import Root

QUIET_CHROMIUM = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@dataclass(frozen=True)
class Stock:
    """One process of stock AppWorld. A call plays an episode in it."""

    process: "subprocess.Popen[str]"

    def __call__(self, task_id: str, prefix: Sequence[str], steps: Sequence[str], hold: bool = False) -> dict[str, Any]:
        request = {"task_id": task_id, "prefix": prefix, "steps": steps, "hold": hold}
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


@contextmanager
def stock_appworld(interpreter: Interpreter, root: Root, home: Path, *flags: str) -> Iterator[Stock]:
    """It writes its files under `home`."""
    (home / "data").symlink_to(root.data)
    command = [interpreter.executable, "-B", "-P", Path(__file__).with_name("stock.py"), *flags]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, cwd=home, env=interpreter.environment(home), stdin=pipe, stdout=pipe, text=True
    ) as process:
        try:
            process.stdout.readline()
            yield Stock(process)
        finally:
            process.kill()  # Its own exit takes a second.


def fenced(code: str) -> str:
    return f"```python\n{code}\n```"


@dataclass
class ScriptedActor:
    """Answers at once, with the code that `script` gives for the request."""

    script: Callable[[Request], str]
    requests: list[Request] = field(default_factory=list)

    async def reply(self, request: Request) -> Reply | None:
        self.requests.append(request)
        return Reply(fenced(self.script(request)), tokens=10)


def sloppy_solver(
    tasks: Sequence[StarterTask], program: Callable[[StarterTask], list[str]] = solution
) -> Callable[[dict[str, Any]], str]:
    """A chat model that depends on nothing but its request. As an actor it solves a starter task but for the last
    step, which it gets right under a fifth of the seeds, or most of them after a hint. As a curator it picks a step."""
    solutions = {task.instruction: program(task) for task in tasks}

    def answer(request: dict[str, Any]) -> str:
        messages, rng = request["messages"], random.Random(request["seed"])
        first = messages[0]["content"]
        steps = solutions[max((known for known in solutions if known in first), key=len)]
        if "repair_hint" in first:
            return json.dumps(
                {
                    "step_id": len(steps) - rng.choice((1, 1, 2, 3)),
                    "repair_hint": f"Finish as asked, says {request['model']}.",
                }
            )
        turn, hinted = len(messages) // 2, any("Guidance:" in message["content"] for message in messages)
        if turn < len(steps) - 1 or rng.random() < (0.9 if hinted else 0.2):
            return fenced(steps[turn])
        return fenced("apis.supervisor.complete_task(answer='no idea')")

    return answer


def workers_under(temporary: Path) -> list[psutil.Process]:
    """Every live process of the engines whose temporary folder is `temporary`, whoever its parent is by now."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):  # A working folder may be too deep to be named.
            if any(f"{temporary}/canopy-curator-" in text for text in (*process.cmdline(), process.cwd())):
                found.append(process)
    return found


def leftovers(temporary: Path, patience: float = 60) -> list[object]:
    """The processes and files that an engine has left behind, once they have had time to go."""
    deadline = time.monotonic() + patience
    while (found := [*workers_under(temporary), *temporary.iterdir()]) and time.monotonic() < deadline:
        time.sleep(0.1)
    return found


@dataclass(frozen=True)
class Raw:
    """A response other than a completion. Status 0 drops the connection."""

    status: int
    body: str = ""
    headers: dict[str, str] = field(default_factory=dict)


def completion(content: str | None, finish_reason: str = "stop", **message: object) -> Raw:
    choice = {"message": {"role": "assistant", "content": content, **message}, "finish_reason": finish_reason}
    return Raw(200, json.dumps({"choices": [choice], "usage": {"prompt_tokens": 100, "completion_tokens": 10}}))


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A client that is killed, or gives up, is part of the test."""


@contextmanager
def serve_chat(answer: Callable[[dict[str, Any]], str | Raw]) -> Iterator[str]:
    """Yields the URL of an OpenAI-compatible server on loopback."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            given = answer(request | {"path": self.path, "authorization": self.headers["Authorization"]})
            raw = completion(given) if isinstance(given, str) else given
            if raw.status:
                self.send_response(raw.status)
                for name, value in {"Content-Type": "application/json", **raw.headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(raw.body.encode())

        def log_message(self, *_: object) -> None:
            pass

    with _Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
