"""A thread of the driver's that answers the workers' system calls."""

import importlib.util
import os
import re
import select
import socket
import struct
import threading
from contextlib import suppress
from pathlib import Path

from replay.worlds.footprint import Aspect, stamp
from replay.worlds.tools.watch.inputs import is_library
from replay.worlds.tools.watch.system_calls import Request, receive, tune
from replay.worlds.tools.watch.turns import Turns, Use, Visit

_NO_FILE = re.compile("/(proc|sys|dev(?!/shm/))(/|$)")
_SQLITE_SIDE_FILE = re.compile("-(journal|wal|shm)$")
_HARMLESS = re.compile(r".*:(53|0)|(/var)?/(run/(nscd|systemd)|lib/sss)/.*|/dev/log|.*bin/(ldconfig|uname|lscpu|file)")
"""Looking up a name, the system's log, and the programs that `ctypes`, `platform` and numpy ask about the machine."""
_STOP = b"stop"
_FAMILY = re.compile(r"^(?:Tgid|PPid):\s*(\d+)", re.MULTILINE)


class Watcher:
    """It has a thread, since a tool's time limit runs on while the event loop is held up."""

    def __init__(self, turns: Turns, package: Path, *, separate: bool) -> None:
        """`package` is the world's own folder, which is no library even if it is installed as one."""
        self.importing = Visit()
        """Stands for the warm parent, and any other process that is no episode's."""
        self.blind = ""
        """Why the workers' calls cannot be read, if they cannot."""
        self.failure: Exception | None = None
        self.state_files: set[str] = set()
        """The paths that an episode looked for, and then wrote."""
        self.turns, self._package, self._separate = turns, str(package), separate
        self._visits: dict[int, Visit] = {}
        self._kept = 0
        self._door, self.door = socket.socketpair(type=socket.SOCK_DGRAM)
        self._thread = threading.Thread(target=self._run, name="watcher", daemon=True)
        self._thread.start()

    def close(self) -> None:
        with self.door, self._door:
            self.door.send(_STOP)
            self._thread.join()

    def enrol(self, visit: Visit, pid: int) -> None:
        with self.turns.lock:
            visit.pid, self._visits[pid] = pid, visit

    def release(self, visit: Visit) -> None:
        """Its process stays known until it is gone. Else its last calls would pass for the import's, which is free."""
        with self.turns.lock:
            self.turns.end(visit)
            if len(self._visits) > 2 * self._kept:  # Looking at all of them each time would take quadratic time.
                self._visits = {
                    pid: other
                    for pid, other in self._visits.items()
                    if not other.ended or Path(f"/proc/{pid}").exists()
                }
                self._kept = len(self._visits)

    def _reach(self, visit: Visit, what: str) -> bool:
        """Whether the visit may do this outside its process. If not, it has been killed."""
        with self.turns.lock:
            takes_turns = visit.may_reach and not self._separate
            if not visit.dropped and (not takes_turns or self.turns.may_share(visit, f"it {what}")):
                visit.reached = visit.reached or what
                if visit.may_reach:
                    if takes_turns:
                        self.turns.begin(f"it {what}", first=visit)
                    return True
            visit.dropped = True
            self.turns.end(visit)
            return False

    def find_writes(self, visit: Visit) -> None:
        """After a call, for the files that it opened without saying whether it would write."""
        locked = _locked_inodes(visit.pid) if visit.files.writable else set()
        with self.turns.lock:
            for path, before in list(visit.files.writable.items()):
                if stamp(path) != before:
                    del visit.files.writable[path]
                    self._write(visit, path, "write")
                elif locked & {_inode(path), _inode(f"{path}-shm")}:
                    self._use(visit, path, "write")  # An open transaction changes nothing, but holds up the others.

    def _run(self) -> None:
        listeners: set[int] = set()
        try:
            self._serve(listeners)
        except Exception as error:
            self.failure = error
        finally:
            for listener in listeners:
                os.close(listener)

    def _serve(self, listeners: set[int]) -> None:
        waiting = select.poll()
        waiting.register(self._door, select.POLLIN)
        while True:
            for descriptor, event in waiting.poll():
                if descriptor == self._door.fileno():
                    message, given, _, _ = socket.recv_fds(self._door, 16, 1)
                    if message == _STOP:
                        return
                    listeners.add(listener := given[0])
                    self._try_to_read(int(message))
                    tune(listener)
                    waiting.register(listener, select.POLLIN)
                elif not event & select.POLLIN:  # All its processes have ended.
                    waiting.unregister(descriptor)
                    listeners.remove(descriptor)
                    os.close(descriptor)
                elif request := receive(descriptor):
                    allowed = True
                    # The kernel will refuse a call whose arguments make no sense.
                    with suppress(OSError, ValueError, OverflowError, struct.error):
                        allowed = self._allows(request)
                    request.answer(allowed=allowed)

    def _try_to_read(self, pid: int) -> None:
        try:
            os.close(os.open(f"/proc/{pid}/mem", os.O_RDONLY))
        except PermissionError:
            self.blind = "a process may not read its children's memory"
        except OSError:
            pass  # It has died.

    def _allows(self, request: Request) -> bool:
        if request.kind == "connect":
            address = request.address()
            return not address or self._allows_reach(request, address, f"connects to {address}")
        for path, relative in request.paths():
            if request.kind == "start" and not Path(path).exists():  # Each folder of PATH is tried in turn.
                continue
            if request.kind == "start" and not self._allows_reach(request, path, f"starts {Path(path).name}"):
                return False
            flags = request.flags if request.kind == "open" else 0
            reads = request.kind not in ("change", "mkdir") and not flags & (os.O_ACCMODE | os.O_CREAT)
            if _NO_FILE.match(path) or (reads and is_library(path) and not path.startswith(self._package)):
                continue
            with self.turns.lock:
                if not self._allows_file(self._visit_of(request.thread), request, path, relative, flags):
                    return False
        return True

    def _allows_reach(self, request: Request, target: str, what: str) -> bool:
        with self.turns.lock:
            visit = self._visit_of(request.thread)
            visit.started |= request.kind == "start"
            return visit.free or bool(_HARMLESS.fullmatch(target)) or self._reach(visit, what)

    def _allows_file(self, visit: Visit, request: Request, path: str, relative: bool, flags: int) -> bool:
        if "/__pycache__" in path:
            source = request.kind == "open" and path.endswith(".pyc") and importlib.util.source_from_cache(path)
            return not source or self._read(visit, source, "content", relative)
        if _SQLITE_SIDE_FILE.search(path) and Path(database := _SQLITE_SIDE_FILE.sub("", path)).is_file():
            begins_to_write = path.endswith("-journal") and flags & os.O_CREAT
            return not begins_to_write or self._write(visit, database, "write")
        if request.kind == "mkdir":
            if os.path.lexists(path):
                return True
            visit.files.made.add(path)
            return self._write(visit, path, None)
        if request.kind == "look" or flags & os.O_PATH:
            return self._read(visit, path, "presence", relative)
        if flags & os.O_DIRECTORY:
            return bool(flags & os.O_ACCMODE) or self._read(visit, path, "names", relative)  # Else, a nameless file.
        if flags & os.O_EXCL and not os.path.lexists(path):
            visit.files.made.add(path)
        if request.kind == "change" or flags & (os.O_TRUNC | os.O_EXCL):
            return self._write(visit, path, "write")
        if flags & os.O_WRONLY:
            return self._write(visit, path, "add" if flags & os.O_APPEND else "write")
        if flags & os.O_CREAT and not Path(path).exists():
            return self._write(visit, path, "write")
        if flags & os.O_RDWR:
            visit.files.writable.setdefault(path, stamp(path))
        imported = self.importing.files
        if visit is not self.importing and path in imported.written and path not in imported.changed:
            # The import opened it to add lines, so every episode can do that unseen.
            self.turns.begin(f"its episodes all use {path}")
            return self._write(visit, path, "write")
        return self._read(visit, path, "content", relative)

    def _read(self, visit: Visit, path: str, aspect: Aspect, relative: bool) -> bool:
        if (path, aspect) not in visit.files.inputs:
            visit.files.new[path, aspect] = relative
        return self._use(visit, path, "read", names=aspect == "names")

    def _write(self, visit: Visit, path: str, how: Use | None) -> bool:
        folder = str(Path(path).parent)
        is_common = how == "write" and visit is not self.importing and not visit.files.has_made(path)
        if is_common and not self.turns.may_share(visit, f"its episodes all use {path}"):
            return False
        if not visit.files.owns(path) and visit.files.has_read(path):
            self.state_files.add(path)
        visit.files.written |= {path, folder}
        if how != "add":
            visit.files.changed.add(path)
        return (not how or self._use(visit, path, how)) and self._use(visit, folder, "add", names=True)

    def _use(self, visit: Visit, path: str, how: Use, *, names: bool = False) -> bool:
        if visit is self.importing:
            return True
        if path not in visit.real_paths:
            visit.real_paths[path] = os.path.realpath(path)
        return self.turns.use(visit, visit.real_paths[path] + ("/" if names else ""), how)

    def _visit_of(self, thread: int) -> Visit:
        pid = thread
        while pid > 1 and pid != os.getpid() and pid not in self._visits:
            process, parent = map(int, _FAMILY.findall(Path(f"/proc/{pid}/status").read_text(errors="replace")))
            pid = parent if process == pid else process
        if pid not in self._visits:
            return self.importing
        return self._visits.setdefault(thread, self._visits[pid])


def _locked_inodes(pid: int) -> set[int]:
    with suppress(OSError):
        return set(map(int, re.findall(rf"WRITE +{pid} \w+:\w+:(\d+)", Path("/proc/locks").read_text())))
    return set()


def _inode(path: str) -> int | None:
    with suppress(OSError):
        return Path(path).stat().st_ino
    return None
