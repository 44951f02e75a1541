"""CANOPY: large groups of episodes per task, a 0/1 reward, and one update per batch."""

import asyncio
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from actor_rl.advantages import group_advantages
from actor_rl.guidance import Guide, Rescue, describe_rescues
from actor_rl.recipe import CanopyConfig
from actor_rl.trainer.feed import Feed
from actor_rl.trainer.loop import batch_of
from actor_rl.trainer.metrics_log import Metrics
from actor_rl.trainer.micro_batches import Experience
from actor_rl.trainer.token_traces import Tokens, TokenTrace
from replay.branching.fault_policy import EpisodeRunner
from replay.branching.scheduling import for_each, together
from replay.episode import derive_seed
from replay.records import Trajectory, Verdict
from replay.settings.prompts import Prompt


@dataclass(frozen=True)
class Rollout:
    parts: Sequence[Tokens]
    verdict: Verdict | None
    turns: int = 0
    flagged: bool = False
    fault: str | None = None
    failure: Trajectory | None = None
    """The episode itself, if it failed and a guide may want it."""


@dataclass(frozen=True)
class _Group:
    rollouts: Sequence[Rollout]
    experiences: Sequence[Experience[Tokens]]
    rescues: Sequence[Rescue]


def reward_of(verdict: Verdict, *, dense: bool = False) -> float:
    return verdict.score if dense else float(verdict.passed)


def experiences(group: Sequence[Rollout], *, dense: bool = False) -> list[Experience[Tokens]]:
    """A quarantined episode is left out."""
    rewards = [reward_of(rollout.verdict, dense=dense) if rollout.verdict else None for rollout in group]
    pairs = zip(group, group_advantages(rewards), strict=True)
    return [Experience(rollout.parts, advantage) for rollout, advantage in pairs if advantage is not None]


class CanopyTrainer:
    def __init__(
        self,
        config: CanopyConfig,
        tiers: Mapping[str, int],
        runner: EpisodeRunner,
        feed: Feed,
        guide: Guide | None = None,
    ) -> None:
        """`tiers` has the difficulty of each training task. The runner's actor samples from the learner's policy."""
        self._config, self._tiers, self._runner, self._feed, self._guide = config, tiers, runner, feed, guide
        self._prompt, self._dense = Prompt(config.actor.prompt), config.train.reward == "dense"

    async def step(self, step: int) -> Metrics:
        config, written = self._config, self._runner.meter.written
        task_ids = batch_of(sorted(self._tiers), config.train.tasks_per_step, config.seed, step)
        seed = derive_seed("training", config.seed, step)
        groups = await self._play(task_ids, seed)
        self._runner.checks.require_few(config.train.steps * len(task_ids) * config.train.group_size)
        rescues = [rescue for group in groups for rescue in group.rescues]
        batch = [experience for group in groups for experience in group.experiences]
        batch += [experience for rescue in rescues for experience in rescue.experiences]
        line = _describe([group.rollouts for group in groups], [self._tiers[task_id] for task_id in task_ids], rescues)
        line |= describe_rescues(rescues) if self._guide else {}
        return line | {"tokens": self._runner.meter.written - written} | await self._feed.learn(batch, step)

    async def _play(self, task_ids: Sequence[str], seed: int) -> list[_Group]:
        """Each group goes on to its guide and the learner as soon as its own last episode has ended."""
        size, loop = self._config.train.group_size, asyncio.get_running_loop()
        rollouts: list[asyncio.Future[Rollout]] = [loop.create_future() for _ in range(len(task_ids) * size)]
        groups: dict[int, _Group] = {}

        async def play(number: int) -> None:
            rollouts[number].set_result(await self._rollout(task_ids[number // size], number, seed))

        async def follow(first: int) -> None:
            own = await asyncio.shield(asyncio.gather(*rollouts[first : first + size]))
            rescues = await self._rescue(self._guide, own, seed) if self._guide else []
            groups[first] = group = _Group(own, experiences(own, dense=self._dense), rescues)
            await self._feed.offer([*group.experiences, *(one for rescue in rescues for one in rescue.experiences)])

        firsts = range(0, len(rollouts), size)
        await together([for_each(range(len(rollouts)), play, self._config.concurrency), *map(follow, firsts)])
        return [groups[first] for first in firsts]

    async def _rollout(self, task_id: str, number: int, seed: int) -> Rollout:
        trace = TokenTrace()
        with self._runner.watched(task_id) as quarantine:
            episode = await self._runner.play_task(
                task_id, f"{task_id}-{number}", seed, self._prompt, quarantine, trace.add
            )
        failure = episode if self._guide and episode.failed and episode.steps else None
        return Rollout(trace.parts, episode.verdict, len(episode.steps), bool(episode.flags), episode.fault, failure)

    async def _rescue(self, guide: Guide, group: Sequence[Rollout], seed: int) -> list[Rescue]:
        if any(rollout.verdict and rollout.verdict.passed for rollout in group):
            return []
        failures = [(r.failure, r.parts) for r in group if r.failure][: guide.settings.failures]
        reward = partial(reward_of, dense=self._dense)
        return await together(guide.rescue(*failure, seed, reward) for failure in failures)


def _describe(groups: Sequence[Sequence[Rollout]], tiers: Sequence[int], rescues: Sequence[Rescue]) -> Metrics:
    """The reward that is reported is the pass rate, also where the dense one is trained on."""
    outcomes = [[r.verdict.passed for r in group if r.verdict] for group in groups]
    rollouts = [rollout for group in groups for rollout in group]
    line, faults = _shares(outcomes), [fault for rescue in rescues for fault in rescue.faults]
    for tier in sorted(set(tiers)):
        own = _shares([passes for passes, its in zip(outcomes, tiers, strict=True) if its == tier])
        line |= {f"{key}/tier_{tier}": value for key, value in own.items()}
    return line | {
        "episodes": len(rollouts),
        "quarantined": sum(rollout.verdict is None for rollout in rollouts) + len(faults),
        "fault": next(filter(None, [*(rollout.fault for rollout in rollouts), *faults]), None),
        "flagged": sum(rollout.flagged for rollout in rollouts),
        "turns": statistics.fmean([rollout.turns for rollout in rollouts if rollout.verdict] or [0]),
    }


def _shares(outcomes: Sequence[Sequence[bool]]) -> Metrics:
    kinds = Counter("all_pass" if all(group) else "mixed" if any(group) else "all_fail" for group in outcomes if group)
    if not kinds:
        return dict.fromkeys(("reward", "all_fail", "mixed", "all_pass"))
    reward = statistics.fmean(passed for group in outcomes for passed in group)
    return {"reward": reward} | {kind: kinds[kind] / kinds.total() for kind in ("all_fail", "mixed", "all_pass")}
