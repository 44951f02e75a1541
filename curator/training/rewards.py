"""How the rewards of a group of repairs become advantages."""

import statistics
from collections.abc import Sequence

from actor_rl.advantages import group_advantages
from replay.branching.utility import exceeds
from replay.episode import derive_seed

MEANINGFUL = 0.5
"""About two seeds of three turned. One lucky seed gives a useless hint 0.33."""

Rewards = Sequence[float | None]
Advantages = list[float | None]


def training_seeds(*purpose: str | int, count: int = 3) -> list[int]:
    return [derive_seed(*purpose, index) for index in range(count)]


def holds_benefit(rewards: Rewards, gate: float | None) -> bool:
    """The absolute-benefit gate. Without it, a group of useless hints would reward the least harmful one."""
    return gate is None or any(exceeds(reward, gate) for reward in rewards)


def gated_advantages(rewards: Rewards, gate: float | None) -> Advantages:
    """None marks a candidate that is not trained on."""
    return _normalised(rewards) if holds_benefit(rewards, gate) else [None] * len(rewards)


def factorized_advantages(rewards: Sequence[Rewards], gate: float | None) -> tuple[Advantages, list[Advantages]]:
    """From [step, hint]: each step's mean against the other steps', and each hint against the others at its step."""
    judged = [[reward for reward in hints if reward is not None] for hints in rewards]
    kept = holds_benefit([reward for hints in judged for reward in hints], gate)
    steps = _normalised([statistics.fmean(hints) if hints and kept else None for hints in judged])
    return steps, [gated_advantages(hints, gate) for hints in rewards]


def _normalised(rewards: Rewards) -> Advantages:
    """Rewards that are equal but for rounding must not be told apart."""
    return group_advantages([None if reward is None else round(reward, 9) for reward in rewards])
