"""Decides which episodes may be live at once. All may, until two would use one file, or one reaches outside.

From then on they take turns. Those that were live are dropped before they do any harm, and rebuilt from their steps.
"""

import asyncio
import fcntl
import itertools
import threading
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

import psutil

from replay.worlds.tools.watch.inputs import FileUse

Use = Literal["read", "add", "write"]
"""Many may add to one log or one folder at once, as long as nobody reads it."""
_CLASHES: dict[Use, tuple[Use, ...]] = {
    "read": ("add", "write"),
    "add": ("read", "write"),
    "write": ("read", "add", "write"),
}
_POLL_SECONDS = 0.002


@dataclass(eq=False)
class Visit:
    """The life of one worker process, with the programs that it starts."""

    began: int = 0
    copied: bool = False
    files: FileUse = field(default_factory=FileUse)
    pid: int = 0
    may_reach: bool = False
    free: bool = True
    """While it imports the world or runs the check, it may connect to anything."""
    reached: str = ""
    """What it first did outside its process, or tried to do."""
    started: bool = False
    """Whether it has started a program."""
    busy: bool = True
    dropped: bool = False
    ended: int | None = None
    used: set[tuple[str, Use]] = field(default_factory=set)
    real_paths: dict[str, str] = field(default_factory=dict)


class Turns:
    """The watcher's thread calls `may_share`, `use` and `begin`, and the event loop calls the rest."""

    def __init__(self, source: int | None = None) -> None:
        """Commands that play one world at the same time take turns too, by locking `source`, its open file."""
        self._source = source
        self.reason = ""
        """Why episodes take turns, if they do."""
        self.copies = True
        """Whether a checkpoint may be forked."""
        self.lock, self._queue, self._clock = threading.RLock(), asyncio.Lock(), itertools.count(1)
        self._live: set[Visit] = set()
        self._ended: deque[Visit] = deque()
        self._dying: list[psutil.Process] = []
        self._users: defaultdict[tuple[str, Use], set[Visit]] = defaultdict(set)

    async def admit(self) -> Visit:
        async with self._queue:
            while True:
                with self.lock:
                    self._dying = [process for process in self._dying if _is_alive(process)]
                    is_free = not self._dying and not any(self.reason or visit.dropped for visit in self._live)
                    if is_free and self._try_to_lock(fcntl.LOCK_EX if self.reason else fcntl.LOCK_SH):
                        self._live.add(visit := Visit(next(self._clock)))
                        return visit
                await asyncio.sleep(_POLL_SECONDS)

    def admit_copy(self, original: Visit) -> Visit | None:
        with self.lock:
            if not self.copies or original.dropped:
                return None
            self._live.add(visit := Visit(original.began, copied=True, files=original.files.copy()))
            return visit

    def may_share(self, visit: Visit, reason: str) -> bool:
        """Before it changes what another command may be using. If one has a live episode, the visit is killed."""
        with self.lock:
            if visit.ended or visit.reached or (self.reason and not visit.dropped):
                return True  # It has its turn.
            is_alone = self._try_to_lock(fcntl.LOCK_EX)
            self._try_to_lock(fcntl.LOCK_SH)
            if not is_alone:
                self.begin(reason)
                self.end(visit)
            return is_alone

    def use(self, visit: Visit, path: str, how: Use) -> bool:
        """Whether it may. If not, it has been killed."""
        with self.lock:
            if visit.ended or (path, how) in visit.used:
                return not visit.dropped or not visit.ended
            others = [
                other
                for clash in _CLASHES[how]
                for other in self._users.get((path, clash), ())
                if other is not visit and (not other.ended or (clash != "read" and other.ended > visit.began))
            ]
            if others and not self.reason and not visit.dropped:
                # Copies of a checkpoint share a name that it chose. New instances may each choose their own.
                copies = self.copies and any(one.copied for one in (visit, *others))
                self.begin("" if copies else f"its episodes all use {path}")
            if others and visit.dropped:
                self.end(visit)
                return False
            for other in others:
                self.end(other)
            visit.used.add((path, how))
            self._users[path, how].add(visit)
            return True

    def begin(self, reason: str, first: Visit | None = None) -> None:
        """Drop all that are live but `first`, and fork no more. One that is in a call ends it, so that it leaves no
        file half written. With a `reason`, episodes take turns from now on."""
        with self.lock:
            if self.reason:
                return
            self.reason, self.copies = reason, False
            for visit in self._live - {first}:
                visit.dropped = True
                if not visit.busy:
                    self.end(visit)

    def end(self, visit: Visit) -> None:
        with self.lock:
            if visit.ended:
                return
            visit.ended = next(self._clock)
            self._live.discard(visit)
            if visit.pid and (self.reason or visit.dropped):
                self._dying += _kill(visit.pid, but={other.pid for other in self._live})
            if not self._live:
                self._try_to_lock(fcntl.LOCK_UN)
            self._ended.append(visit)
            oldest = min((other.began for other in self._live), default=visit.ended + 1)
            while self._ended and (self._ended[0].ended or 0) < oldest:
                self._forget(self._ended.popleft())
            if not visit.files.written:
                self._forget(visit)

    def _try_to_lock(self, how: int) -> bool:
        try:
            if self._source is not None:
                fcntl.flock(self._source, how | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)  # Some file systems have no locks.
        return True

    def _forget(self, visit: Visit) -> None:
        while visit.used:
            self._users[key := visit.used.pop()].discard(visit)
            if not self._users[key]:
                del self._users[key]


def _kill(pid: int, but: set[int]) -> list[psutil.Process]:
    """A program that an episode leaves running would disturb the next one. The copies of a checkpoint are its
    children too, but are episodes themselves: their pids are in `but`."""
    family = []
    with suppress(psutil.Error):
        family = [worker := psutil.Process(pid), *worker.children(recursive=True)]
        spared = set(but)
        for process in family[1:]:  # Parents come before their children.
            with suppress(psutil.Error):
                if process.ppid() in spared:
                    spared.add(process.pid)
        family = [process for process in family if process.pid not in spared]
    killed = []
    for process in family:
        with suppress(psutil.Error):
            process.kill()
            killed.append(process)
    return killed


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False
