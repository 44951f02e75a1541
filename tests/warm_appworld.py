"""Starting AppWorld takes seconds, so the commands that run in the tests' process hand its warm workers on."""

import asyncio
from contextlib import ExitStack, contextmanager
from functools import cache

import pytest

from curator.starter.root import starter_root
from replay.worlds.appworld.engine import open_workers
from replay.worlds.appworld.interpreter import find_interpreter
from replay.worlds.appworld.root import Root


class WarmAppWorld:
    """Only the parents are kept. Each engine is new, and each episode and verdict is in a new fork of them."""

    def __init__(self):
        self._stack, self._idle = ExitStack(), {}
        self._interpreter, self._starter_root, self._starter = cache(find_interpreter), cache(starter_root), cache(Root)
        self._starter_paths = set()

    def close(self):
        self._stack.close()

    @contextmanager
    def in_use(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("replay.worlds.appworld.engine.open_workers", self._lend)
            patch.setattr("curator.worlds.find_interpreter", self._find_interpreter)
            patch.setattr("curator.worlds.starter_root", self._find_starter)
            patch.setattr("curator.worlds.Root", self._root)
            yield

    def _find_interpreter(self, chosen):
        return find_interpreter(chosen) if chosen else self._interpreter()

    def _find_starter(self, interpreter):
        self._starter_paths.add(path := self._starter_root(interpreter))
        return path

    def _root(self, path):
        """No test changes the starter root, so it is hashed once."""
        return self._starter(path) if path in self._starter_paths else Root(path)

    @contextmanager
    def _lend(self, root, interpreter, settings):
        idle = self._idle.setdefault((root.data, root.hash, interpreter, settings.sandbox, settings.fork), [])
        workers = idle.pop() if idle else self._stack.enter_context(open_workers(root, interpreter, settings))
        for server in (workers.players, workers.judges):
            server._starting = asyncio.Lock()  # Each command has an event loop of its own.
        try:
            yield workers
        finally:
            idle.append(workers)
