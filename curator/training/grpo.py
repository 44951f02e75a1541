"""`curator train grpo`: the curator samples repairs, and replay utility is their reward."""

import asyncio
import statistics
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from actor_rl.busy import Busy
from actor_rl.distributed.learners import Learners, LearnersSpec, PolicySpec
from actor_rl.trainer.loop import batch_of, run_steps
from actor_rl.trainer.metrics_log import Metrics
from actor_rl.trainer.micro_batches import Experience
from actor_rl.trainer.token_policy import TokenPolicy
from actor_rl.trainer.token_traces import Tokens
from actor_rl.vllm.publisher import Publisher
from curator.curators.from_weights import LocalParts, ServedParts, writer_of
from curator.curators.prompt_text import Role
from curator.curators.prompt_tokens import PromptTokenizer
from curator.curators.protocol import CuratorSettings, draw_step
from curator.curators.selector import Choice, SelectorPolicy
from curator.training import rewards
from curator.training.lineage import Lineage
from curator.training.policies import open_policies
from curator.training.recipes import GrpoConfig
from curator.training.scoring import RepairScorer
from replay.branching.scheduling import together
from replay.episode import derive_seed
from replay.progress import Progress
from replay.records import Trajectory
from replay.store.output_folder import replacing


@dataclass(frozen=True)
class Failure:
    trajectory: Trajectory
    scorer: RepairScorer


@dataclass(frozen=True)
class _Candidate:
    parts: Sequence[Tokens]
    valid: bool
    reward: float | None


@dataclass(frozen=True)
class _Group:
    """All that was sampled for one failure, and what each role learns from it."""

    candidates: Sequence[_Candidate] = ()
    lessons: Mapping[Role, Sequence[Experience[Any]]] = field(default_factory=dict)


class GrpoTrainer:
    """Of a joint curator, or of a selector and a decoder."""

    def __init__(
        self,
        config: GrpoConfig,
        lineage: Lineage,
        failures: Sequence[Failure],
        settings: CuratorSettings,
        learners: Learners,
        publisher: Publisher | None,
    ) -> None:
        self._config, self._lineage, self._failures, self._publisher = config, lineage, failures, publisher
        starts = lineage.start.weights
        self.learners = {str(role): learners.by_name[_policy_name(role)] for role in starts}
        self._trainables = {role: learners.trainables[_policy_name(role)] for role in starts}
        parts = (
            ServedParts(starts, {role: publisher.served[_policy_name(role)] for role in starts})
            if publisher
            else LocalParts(learners.model, {role: trainable.live for role, trainable in self._trainables.items()})
        )
        self._writing: Role = "joint" if "joint" in starts else "decoder"
        self._reader = PromptTokenizer(starts[self._writing], settings)
        self._writer = writer_of(parts, self._writing, self._reader, settings)
        self._selector = parts.selector(self._reader, settings) if "selector" in starts else None
        self._gate = config.train.meaningful if config.train.gate else None
        self.sampling = Busy()
        # In this process, each reply holds a KV cache. A server has its own limit.
        self._writers = asyncio.Semaphore(config.concurrency if settings.vllm else settings.batch_size)

    async def step(self, step: int) -> Metrics:
        batch = batch_of(self._failures, self._config.train.failures_per_step, self._config.seed, step)
        sample = self._joint_group if self._writing == "joint" else self._factorized_group
        groups = await together(sample(failure, step) for failure in batch)
        train = self._config.train
        for replayer in {failure.scorer.replayer for failure in batch}:
            replayer.checks.require_few(train.steps * len(batch) * train.group_size)
        line = self._describe(groups)
        if self._publisher:
            await self._publisher.make_room()
        for role in self._trainables:
            learned = self.learners[role].learn([one for group in groups for one in group.lessons.get(role, ())], step)
            line |= learned if role == self._writing else {f"{key}/{role}": value for key, value in learned.items()}
        return line

    def save(self, folder: Path, steps: int) -> None:
        lineage = replace(self._lineage, arguments=self._lineage.arguments | {"train.steps": steps})
        with replacing(folder) as draft:
            for role, trainable in self._trainables.items():
                lineage.write(role, trainable.save, self._reader.tokenizer, draft / role)

    async def _joint_group(self, failure: Failure, step: int) -> _Group:
        candidates = await together(self._try(failure, step, n) for n in range(self._config.train.group_size))
        advantages = rewards.gated_advantages([candidate.reward for candidate in candidates], self._gate)
        return _Group(candidates, {"joint": _experiences([c.parts for c in candidates], advantages)})

    async def _factorized_group(self, failure: Failure, step: int) -> _Group:
        trajectory, train = failure.trajectory, self._config.train
        selector = self._selector
        assert selector
        with self.sampling():
            options, chances = selector.options(trajectory), await selector.probabilities(trajectory)
        if options is None or chances is None:
            return _Group()
        chosen = [draw_step(chances, trajectory.id, self._draw(step, n)) for n in range(train.steps_per_failure)]
        each = train.hints_per_step
        candidates = await together(self._try(failure, step, n, chosen[n // each]) for n in range(len(chosen) * each))
        hints = [candidates[first : first + each] for first in range(0, len(candidates), each)]
        of_steps, of_hints = rewards.factorized_advantages([[hint.reward for hint in own] for own in hints], self._gate)
        choices = [[Choice.of(options, chances, step_id)] for step_id in chosen]
        decoder = _experiences([c.parts for c in candidates], [advantage for own in of_hints for advantage in own])
        return _Group(candidates, {"selector": _experiences(choices, of_steps), "decoder": decoder})

    async def _try(self, failure: Failure, step: int, number: int, step_id: int | None = None) -> _Candidate:
        async with self._writers:
            with self.sampling():
                proposal, reply = await self._writer.write(failure.trajectory, self._draw(step, number), step_id)
        parts = [Tokens.of(reply)] if reply else []
        del reply  # It holds a KV cache, and replay takes long.
        seeds = rewards.training_seeds("grpo", self._config.seed, step)
        reward = await failure.scorer.reward(failure.trajectory, proposal.repair, seeds)
        return _Candidate(parts, proposal.repair is not None, reward)

    def _draw(self, step: int, number: int) -> int:
        return derive_seed("candidate", self._config.seed, step, number)

    def _describe(self, groups: Sequence[_Group]) -> Metrics:
        candidates = [candidate for group in groups for candidate in group.candidates]
        scored = [candidate.reward for candidate in candidates if candidate.reward is not None]
        kept = [rewards.holds_benefit([c.reward for c in group.candidates], self._gate) for group in groups]
        lost = len(candidates) - len(scored)
        return {
            "reward": statistics.fmean(scored) if scored else None,
            "gated": kept.count(False) / len(groups),
            "invalid": statistics.fmean([not candidate.valid for candidate in candidates] or [0]),
            "candidates": len(candidates),
            "quarantined": lost,
            "fault": next((f.scorer.faults[-1] for f in self._failures if f.scorer.faults), None) if lost else None,
        }


def _experiences(samples: Sequence[Sequence[Any]], advantages: Sequence[float | None]) -> list[Experience[Any]]:
    return [Experience(parts, own) for parts, own in zip(samples, advantages, strict=True) if own is not None]


async def train_grpo(
    config: GrpoConfig, lineage: Lineage, failures: Sequence[Failure], progress: Progress
) -> list[Metrics]:
    """Into a folder that `training_folder` has accepted. The curator samples from its whole distribution."""
    start, out, temperature = lineage.start, Path(config.out), config.train.temperature
    free = {"temperature": temperature, "top_p": 1.0, "top_k": 0, "abstain_below": None}
    settings, writing = start.settings.model_copy(update=free), partial(TokenPolicy, temperature=temperature)
    specs = {
        _policy_name(role): PolicySpec(weights, SelectorPolicy if role == "selector" else writing)
        for role, weights in start.weights.items()
    }
    async with (
        next(iter(start.parts.values())).host() if settings.vllm else nullcontext() as host,
        open_policies(LearnersSpec(specs, settings, config.train), host, out) as (learners, publisher),
    ):
        trainer = GrpoTrainer(config, lineage, failures, settings, learners, publisher)
        step = publisher.before(trainer.step) if publisher else trainer.step
        return await run_steps(out, config.train, trainer.learners, step, trainer.save, progress, trainer.sampling)


def _policy_name(role: Role) -> str:
    """PEFT would take the bare name of a role, such as "decoder", for that of a module."""
    return f"as_{role}"
