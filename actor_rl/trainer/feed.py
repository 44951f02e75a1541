"""When a learner gets a batch: group by group while the rest is sampled, or all at once afterwards."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from actor_rl.trainer.micro_batches import Experience
from actor_rl.trainer.policy_gradient import Learning


@dataclass(frozen=True)
class Feed:
    learner: Learning
    make_room: Callable[[], Awaitable[None]] | None = None
    """Awaited before learning, where the sampler has had the learner's GPUs."""
    beside: Executor | None = None
    """Where the learner works during sampling, if it does. The weights move only at the end, so it stays on-policy."""
    _errors: list[BaseException] = field(default_factory=list)

    async def offer(self, part: Sequence[Experience[Any]]) -> None:
        if self.beside:
            await asyncio.get_running_loop().run_in_executor(self.beside, self._gather, part)

    async def learn(self, batch: Sequence[Experience[Any]], step: int) -> dict[str, float]:
        """All of `batch` has been offered."""
        if self.make_room:
            await self.make_room()
        return self.learner.learn(() if self.beside else batch, step)

    def _gather(self, part: Sequence[Experience[Any]]) -> None:
        """After an error the other ranks are still in the part before, and sending them another would hang."""
        if self._errors:
            raise self._errors[0]
        try:
            self.learner.gather(part)
        except BaseException as error:
            self._errors.append(error)
            raise


@contextmanager
def learning_thread() -> Iterator[Executor]:
    """Leaving waits for the part that is being learned, since the other ranks are in the middle of it too."""
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else -1  # Each thread has its own. -1 is none.
    pool = ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(gpu,))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
