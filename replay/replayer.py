"""Plays episodes into a run: whole trajectories, and HINT and BASE branches from their checkpoints."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

from replay.conversation import history, opening, with_hint
from replay.episode import Start, derive_seed, play
from replay.errors import Fault, TaskFault
from replay.files import digest
from replay.progress import Progress
from replay.prompts import Prompt
from replay.protocols import Actor, Engine, Unrepeatable, World
from replay.records import FAILED, Branch, Control, Episode, Message, Pair, Repair, Step, Trajectory
from replay.run import Run
from replay.scheduling import Breaker, for_each, together
from replay.settings import PlaySettings
from replay.utility import SEEDS

_RESTARTS = 3

_Quarantine = Callable[[Fault], Episode]
BranchKey = tuple[int, int, str | None]
"""Which branch of a trajectory: its step, its seed, and its hint if it has one."""


def branch_keys(repair: Repair, seeds: Sequence[int], control: Control | None) -> list[tuple[BranchKey, BranchKey]]:
    """For each seed, the HINT branch and the BASE branch. Only a control sets them apart in step or seed."""
    base_step_id, hint_seeds = (control.base_step_id, control.hint_seeds) if control else (repair.step_id, seeds)
    return [
        ((repair.step_id, hint_seed, repair.repair_hint or None), (base_step_id, seed, None))
        for seed, hint_seed in zip(seeds, hint_seeds, strict=False)
    ]


class _Checkpoint:
    """A paused world, opened when the first episode needs it."""

    def __init__(self, engine: Engine, task_id: str, prefix: Sequence[Step]) -> None:
        self._engine, self._task_id, self._prefix = engine, task_id, prefix
        self._opened: World | Fault | None = None
        self._opening = asyncio.Lock()
        self.playing: defaultdict[tuple[int, str | None], asyncio.Lock] = defaultdict(asyncio.Lock)
        self.drift: Sequence[int] = ()
        self.users = 0

    async def fork(self) -> World:
        async with self._opening:
            if self._opened is None:
                try:
                    self._opened = await self._engine.open(self._task_id, self._prefix)
                    self.drift = self._opened.drift
                except Fault as fault:
                    self._opened = fault
        if isinstance(self._opened, Fault):
            raise self._opened
        return await self._opened.fork()

    async def close(self) -> None:
        if self._opened and not isinstance(self._opened, Fault):
            await self._opened.close()


@dataclass(frozen=True)
class Replay:
    """One repair's branches, seed by seed."""

    hints: Sequence[Branch]
    bases: Sequence[Branch]

    @property
    def pairs(self) -> list[Pair]:
        return [Pair(seed=b.seed, hint=h.verdict, base=b.verdict) for h, b in zip(self.hints, self.bases, strict=True)]

    @property
    def fault(self) -> str | None:
        return next((branch.fault for branch in (*self.hints, *self.bases) if branch.fault), None)

    @property
    def drift(self) -> list[int]:
        return sorted({step_id for branch in (*self.hints, *self.bases) for step_id in branch.drift})


class Replayer:
    """Whatever the run already holds with a verdict is reused, so calling again plays only what is missing."""

    def __init__(self, engine: Engine, actor: Actor, settings: PlaySettings, run: Run, name: str) -> None:
        """`name` is the actor's entry in the run."""
        self.engine, self.settings, self.run = engine, settings, run
        self.name, self.identity, self._actor = name, run.header.actors[name].identity, actor
        self._episodes = asyncio.Semaphore(settings.concurrency)
        self._episode_breaker, self._task_breaker = Breaker("episodes"), Breaker("tasks")
        self._task_tickets: defaultdict[str, int] = defaultdict(self._task_breaker.start)
        self._checkpoints: dict[tuple[str, int], _Checkpoint] = {}

    async def collect(self, task_ids: Sequence[str], episodes: int, progress: Progress) -> list[str]:
        """Play each task `episodes` times. Returns the trajectories' ids."""
        prompt = Prompt(self.settings.actor.prompt)
        advance = progress.stage("Playing tasks", len(task_ids) * episodes)
        marks = [digest([self.name, self.settings.seed, index])[:8] for index in range(episodes)]
        wanted = [(task_id, f"{task_id}-{mark}") for task_id in task_ids for mark in marks]

        async def collect_one(item: tuple[str, str]) -> None:
            stored = self.run.trajectories.get(item[1])
            if stored is None or stored.verdict is None:
                with self._watched(item[0], retry=stored is not None) as quarantine:
                    self.run.trajectories.put(await self._trajectory(*item, prompt, quarantine))
            advance(1)

        await for_each(wanted, collect_one, self.settings.concurrency)
        return [trajectory_id for _, trajectory_id in wanted]

    async def score(
        self, trajectory: Trajectory, repair: Repair, seeds: Sequence[int] = SEEDS, control: Control | None = None
    ) -> Replay:
        """Play the repair and its no-hint control from the same checkpoint, seed by seed."""
        sides = branch_keys(repair, seeds, control)
        branches = await together(self.branch(trajectory, *key) for pair in sides for key in pair)
        return Replay(hints=branches[0::2], bases=branches[1::2])

    async def branch(self, trajectory: Trajectory, step_id: int, seed: int, hint: str | None) -> Branch:
        """Branches that are played at the same time share their checkpoint, and equal ones are played once."""
        prefix, identity = trajectory.steps[:step_id], self.identity
        async with (
            self._checkpoint(trajectory.id, trajectory.task_id, prefix) as checkpoint,
            checkpoint.playing[seed, hint],
        ):
            stored = self.run.branch(identity, trajectory.id, step_id, seed, hint)
            if stored and stored.verdict:
                return stored
            seen = history(trajectory.messages, prefix, self.settings.actor)
            messages = seen if hint is None else with_hint(seen, hint)
            start = Start(trajectory.id, seed, messages, turn=step_id, tokens=sum(step.tokens for step in prefix))
            with self._watched(trajectory.task_id, retry=stored is not None) as quarantine:
                branch = Branch(
                    **dict(await self._play(checkpoint, start, quarantine)),
                    trajectory_id=trajectory.id,
                    identity=identity,
                    step_id=step_id,
                    seed=seed,
                    hint=hint,
                    drift=list(checkpoint.drift),
                )
                self.run.branches.put(branch)
            return branch

    async def _trajectory(
        self, task_id: str, trajectory_id: str, prompt: Prompt, quarantine: _Quarantine
    ) -> Trajectory:
        try:
            task = self.engine.task(task_id)
        except Fault as fault:
            instruction, messages, episode = "", [Message(role="user", content="")], quarantine(fault)
        else:
            instruction, messages = task.instruction, opening(prompt, task)
            async with self._checkpoint(task_id, task_id, ()) as checkpoint:
                start = Start(trajectory_id, derive_seed("collection", self.settings.seed), messages)
                episode = await self._play(checkpoint, start, quarantine)
        return Trajectory(
            **dict(episode),
            id=trajectory_id,
            task_id=task_id,
            actor=self.name,
            identity=self.identity,
            instruction=instruction,
            messages=messages,
        )

    async def _play(self, checkpoint: _Checkpoint, start: Start, quarantine: _Quarantine) -> Episode:
        steps: list[Step] = []
        async with self._episodes:
            for _ in range(_RESTARTS):
                world = None
                steps.clear()
                try:
                    world = await checkpoint.fork()
                    return await play(
                        world, self._actor, self.settings.actor, start, lambda step, _: steps.append(step)
                    )
                except Unrepeatable:
                    continue
                except Fault as fault:
                    return quarantine(fault)
                finally:
                    if world:
                        await world.close()
        # Losing the world every time, after steps that cannot be repeated, takes the actor's help.
        return Episode(steps=steps, verdict=FAILED, ending="crash")

    @contextmanager
    def _watched(self, task_id: str, *, retry: bool) -> Iterator[_Quarantine]:
        """Tell the breakers of an episode once it is stored. A `retry` that faults again says nothing new."""
        ticket, task_ticket, faults = self._episode_breaker.start(), self._task_tickets[task_id], []

        def quarantine(fault: Fault) -> Episode:
            faults.append(fault)
            return Episode(steps=[], verdict=None, fault=str(fault))

        yield quarantine
        if not faults:
            self._task_breaker.clear(task_ticket)
        elif not retry and isinstance(faults[0], TaskFault):
            self._task_breaker.fault(task_ticket, str(faults[0]))
        elif not retry:
            self._episode_breaker.fault(ticket, str(faults[0]))

    @asynccontextmanager
    async def _checkpoint(self, owner: str, task_id: str, prefix: Sequence[Step]) -> AsyncIterator[_Checkpoint]:
        key = owner, len(prefix)
        checkpoint = self._checkpoints.setdefault(key, _Checkpoint(self.engine, task_id, prefix))
        checkpoint.users += 1
        try:
            yield checkpoint
        finally:
            checkpoint.users -= 1
            if not checkpoint.users:
                await self._checkpoints.pop(key).close()
