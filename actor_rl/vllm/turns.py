"""A server and a training that have the same GPUs in turn."""

from collections.abc import Collection
from dataclasses import dataclass

from actor_rl.trainer.policy_gradient import Learning
from actor_rl.vllm.server import Server


@dataclass(frozen=True)
class Turns:
    """It begins with the learners' turn. In between, both hold their weights, but neither anything larger."""

    server: Server
    learners: Collection[Learning]

    async def to_sampler(self) -> None:
        for learner in self.learners:
            learner.park()
        await self.server.wake()

    async def to_learners(self) -> None:
        await self.server.sleep()
        for learner in self.learners:
            learner.restore()
