"""Repair-guided RL: a group in which every episode failed gives no gradient, so a curator repairs some of them.

The branches from a repair's checkpoint, with the failure's own continuation, form a group. The actor learns from it
in the context without the hint, and from no token before the checkpoint.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from actor_rl.advantages import group_advantages
from actor_rl.recipe import Guidance
from actor_rl.samplers.token_sampler import Sampled
from actor_rl.samplers.transcriber import Transcriber
from actor_rl.trainer.metrics_log import Metrics
from actor_rl.trainer.micro_batches import Experience
from actor_rl.trainer.token_traces import Tokens, trace_of, without_first
from replay.branching.fault_policy import EpisodeRunner
from replay.branching.hint_place import place_for
from replay.branching.replayer import branch_start
from replay.branching.scheduling import together
from replay.episode import derive_seed
from replay.errors import Fault
from replay.protocols import Reply, Task
from replay.records import Episode, Repair, Trajectory, Verdict
from replay.settings.schema import ActorSettings

Propose = Callable[[Trajectory], Awaitable[Repair | None]]
"""None if there is no repair to try. Raises `Fault` if the curator cannot be asked."""


@dataclass(frozen=True)
class Rescue:
    """What came of repairing one failure."""

    experiences: Sequence[Experience[Tokens]] = ()
    verdicts: Sequence[Verdict] = ()
    faults: Sequence[str] = ()


@dataclass(frozen=True)
class Guide:
    settings: Guidance
    propose: Propose
    runner: EpisodeRunner
    find_task: Callable[[str], Task]
    actor: ActorSettings
    transcriber: Transcriber

    async def rescue(
        self, failure: Trajectory, parts: Sequence[Tokens], seed: int, reward: Callable[[Verdict], float]
    ) -> Rescue:
        """`parts` are the failure's own tokens."""
        try:
            repair = await self.propose(failure)
        except Fault as fault:
            return Rescue(faults=[f"the curator could not be asked: {fault}"])
        if repair is None:
            return Rescue()
        seeds = [derive_seed("guided", seed, number) for number in range(self.settings.branches)]
        branches = await together(self._branch(failure, repair, own) for own in seeds)
        episodes = [failure, *(episode for episode, _ in branches)]
        first, *others = group_advantages([reward(e.verdict) if e.verdict else None for e in episodes])
        experiences = []
        if first:
            before = sum(step.tokens for step in failure.steps[: repair.step_id])
            floor = self.settings.floor if self.settings.hint else None
            pairs = zip(branches, others, strict=True)
            experiences = [Experience(own, advantage, floor) for (_, own), advantage in pairs if advantage is not None]
            experiences.append(Experience(without_first(parts, before), first))
        played = episodes[1:]
        return Rescue(experiences, [e.verdict for e in played if e.verdict], [e.fault for e in played if e.fault])

    async def _branch(self, failure: Trajectory, repair: Repair, seed: int) -> tuple[Episode, list[Tokens]]:
        """The episode, and the very ids that were sampled in it, placed in the context that lacks the hint."""
        place = place_for(failure, repair.step_id, self.actor, self.transcriber)
        start, unhinted = (
            branch_start(failure, self.find_task, self.actor, (repair.step_id, seed, hint), place)
            for hint in (repair.repair_hint if self.settings.hint else None, None)
        )
        sampled: list[Sampled] = []

        def keep(turn: int, reply: Reply) -> None:
            sampled[turn:] = [Sampled(list(reply.token_ids), list(reply.logprobs))]

        async with self.runner.checkpoint(failure.id, failure.task_id, start.prefix) as checkpoint:
            with self.runner.watched(failure.task_id) as quarantine:
                episode = await self.runner.play(checkpoint, start, quarantine, keep)
        return episode, trace_of(await self.transcriber.transcribe(unhinted, episode.steps, sampled))


def describe_rescues(rescues: Sequence[Rescue]) -> Metrics:
    passes = [verdict.passed for rescue in rescues for verdict in rescue.verdicts]
    return {
        "guided_failures": len(rescues),
        "guided_rescued": sum(any(verdict.passed for verdict in rescue.verdicts) for rescue in rescues),
        "guided_branches": len(passes),
        "guided_reward": sum(passes) / len(passes) if passes else None,
    }
