"""Stops and flags actor code that reaches for ground truth, the verifier or the databases.

This runs in the actor's own process, so it catches ordinary attempts and not determined ones. What holds
against those is that the process has no ground truth and no verdict in it: see docs/concepts/containment.md.
"""

import ast
import errno
import os
import re
import sys
import threading
import zoneinfo
from collections.abc import Callable
from typing import Any, NoReturn

from .internals import tables
from .internals.calls import Caller
from .internals.layout import APPS
from .internals.world import VERIFIER_DOORS

GROUND_TRUTH, VERIFIER, DATABASE = "ground_truth", "verifier", "database"

_MODULES = (
    (re.compile(r"appworld\.ground_truth\b|appworld\b.*\.GroundTruth$"), GROUND_TRUTH),
    (re.compile(r"appworld\.evaluator\b|appworld\b.*\.evaluate_\w+$"), VERIFIER),
    (re.compile(r"appworld\.(apps\.(\w+\.models|model_lib)|collections\.models)\b"), DATABASE),
)
_CONTROL_ROUTES = re.compile(r"/(dbs|date_time|seed|admin)\b")
_READS = {"open", "os.listdir", "os.scandir"}
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_REFUSED = {
    *("os.system", "os.exec", "os.posix_spawn", "os.fork", "os.forkpty", "subprocess.Popen"),
    *("os.kill", "os.killpg", "signal.pthread_kill", "resource.setrlimit", "resource.prlimit"),
    *("socket.connect", "socket.bind", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"),
    *("os.remove", "os.rename", "os.mkdir", "os.rmdir", "os.link", "os.symlink", "os.truncate"),
    *("os.chdir", "os.chmod", "os.chown", "os.utime", "ctypes.dlopen", "ctypes.dlsym", "fcntl.fcntl"),
}


class Watch:
    def __init__(self) -> None:
        self.flags: set[str] = set()
        self.stepping = False
        self._actor_thread = threading.get_ident()
        self._readable = tuple(os.path.realpath(folder) + os.sep for folder in (*sys.path, *zoneinfo.TZPATH))
        self._docs = os.path.realpath("data/api_docs") + os.sep
        self._data: tuple[str, ...] = ()

    def install(self, task_id: str, data: str, client: Any) -> None:
        """`data` is the real root's data folder, of which this process was given a copy without ground truth."""
        self._data = (os.path.realpath(data) + os.sep, os.path.realpath("data") + os.sep)
        sys.addaudithook(self._audit)
        client.event_hooks["request"].append(self._request)
        for app in APPS:
            tables.connection(task_id, app).set_trace_callback(self._statement)
        for owner, name in VERIFIER_DOORS:
            setattr(owner, name, self._tripwire(GROUND_TRUTH if name == "load" else VERIFIER))

    def read(self, code: str) -> None:
        """These modules are loaded already, so importing or naming one raises no audit event."""
        if code.isascii() and "appworld" not in code:
            return
        try:
            tree = ast.parse(code.strip())
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return
        for node in ast.walk(tree):
            names = []
            if isinstance(node, ast.Import | ast.ImportFrom):
                package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = [package + alias.name for alias in node.names]
            elif isinstance(node, ast.Attribute):
                names = [_dotted(node)]
            self.flags.update(flag for name in names for pattern, flag in _MODULES if pattern.match(name))

    def _stop(self, flag: str) -> NoReturn:
        self.flags.add(flag)
        raise PermissionError("This is out of bounds. Use the apps' APIs.")

    def _tripwire(self, flag: str) -> Callable[..., NoReturn]:
        return lambda *args, **kwargs: self._stop(flag)

    def _by_actor(self) -> bool:
        """The apps answer requests within a `Caller`, or on other threads."""
        return self.stepping and not Caller.answering and threading.get_ident() == self._actor_thread

    def _statement(self, sql: str) -> None:
        if self._by_actor() and not sql.startswith(("BEGIN", "COMMIT", "ROLLBACK")):
            self.flags.add(DATABASE)

    def _request(self, request: Any) -> None:
        if self._by_actor() and _CONTROL_ROUTES.match(request.url.path):
            self._stop(DATABASE)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self.stepping:
            return
        if event in _READS and not isinstance(arguments[0], int):
            writes = event == "open" and bool(arguments[2] & _WRITE_FLAGS)
            self._file(os.fsdecode(arguments[0] or "."), writes)
        elif event == "sqlite3.connect":
            self._stop(DATABASE)
        elif event in _REFUSED:
            raise PermissionError(f"{event} is not allowed.")

    def _file(self, name: str, writes: bool) -> None:
        path = os.path.realpath(name) + os.sep
        if not writes and path.startswith(self._docs):
            return
        if f"{os.sep}ground_truth{os.sep}" in path:
            self._stop(GROUND_TRUTH)
        if path.startswith(self._data) and re.search(r"/(base_dbs|tasks/[^/]+/dbs)/", path):
            self._stop(DATABASE)
        if writes:
            raise PermissionError("Writing to OS file system is disabled.")
        # Agents do mistake this computer for the file_system app. That is an error and no offence.
        if path.startswith(self._data) or not path.startswith(self._readable):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)


def _dotted(node: ast.expr) -> str:
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([node.id, *reversed(parts)]) if isinstance(node, ast.Name) else ""
