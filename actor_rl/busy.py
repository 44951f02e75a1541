"""How long a sampler or a learner has had work, from which a step's idle shares follow."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Busy:
    """Work that overlaps counts once. Use it from one thread at a time."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._users, self._since = 0, 0.0

    @contextmanager
    def __call__(self) -> Iterator[None]:
        if not self._users:
            self._since = time.monotonic()
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self.seconds += time.monotonic() - self._since
