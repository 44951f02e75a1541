"""Plays episodes from shared checkpoints, and decides whose fault it is when one cannot be finished."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from typing import Any

from replay.actions.conversation import opening
from replay.branching.lessons import LessonFile, read_lessons
from replay.branching.scheduling import CheckTally, CircuitBreaker
from replay.endpoints.prefix_cache import OneFirst
from replay.endpoints.token_budget import Meter, Metered
from replay.episode import Start, play
from replay.errors import CheckFault, Fatal, Fault, TaskFault
from replay.protocols import Actor, Cue, Displaced, Engine, Reply, Task, Unjudged, Unrepeatable, World
from replay.records import FAILED, Episode, Message, Step, Trajectory, Usage
from replay.secrets import mask
from replay.settings.engines import PROGRAM
from replay.settings.prompts import Prompt
from replay.settings.schema import PlaySettings

_RESTARTS = 3

Quarantine = Callable[[Fault], Episode]
OnReply = Callable[[int, Reply], None]
"""Called with the number of each reply. An episode that has to start over counts from 0 again."""


class Checkpoint:
    """A paused world, opened when the first episode needs it."""

    def __init__(self, engine: Engine, task_id: str, prefix: Sequence[Step], actor: Actor) -> None:
        self._engine, self._task_id, self._prefix = engine, task_id, prefix
        self.actor = actor
        """Plays the episodes that begin here."""
        self._opened: World | Fault | None = None
        self._opening = asyncio.Lock()
        self.playing: defaultdict[tuple[int, str | None], asyncio.Lock] = defaultdict(asyncio.Lock)
        self.drift: Sequence[int] = ()
        self.users = 0

    async def take(self) -> World:
        """A world for one episode: a fork, unless nobody else wants this one and it has no prefix to run again."""
        async with self._opening:
            if self._opened is None:
                try:
                    self._opened = await self._engine.open(self._task_id, self._prefix)
                    self.drift = self._opened.drift
                except Fault as fault:
                    self._opened = fault
            opened = self._opened
            if isinstance(opened, Fault):
                raise opened
            await asyncio.sleep(0)  # An engine may open at once, before the rest of a group has asked.
            if self.users == 1 and not self._prefix:
                self._opened = None
                return opened
        return await opened.fork()

    async def close(self) -> None:
        if self._opened and not isinstance(self._opened, Fault):
            await self._opened.close()


class EpisodeRunner:
    def __init__(self, engine: Engine, actor: Actor, settings: PlaySettings, meter: Meter | None = None) -> None:
        self.meter = meter or Meter(settings.token_budget)
        self._engine, self._actor, self._settings = engine, Metered(actor, self.meter), settings
        self._lessons = read_lessons(settings.actor.lessons)
        self._episodes = asyncio.Semaphore(settings.concurrency)
        self._episode_breaker, self._task_breaker = CircuitBreaker("episodes"), CircuitBreaker("tasks")
        self._task_tickets: defaultdict[str, int] = defaultdict(self._task_breaker.start)
        self.checks = CheckTally()
        self._checkpoints: dict[tuple[str, int], Checkpoint] = {}

    async def play_task(
        self,
        task_id: str,
        trajectory_id: str,
        seed: int,
        prompt: Prompt,
        quarantine: Quarantine,
        on_reply: OnReply | None = None,
        lessons: LessonFile | None = None,
        system: str = "",
    ) -> Trajectory:
        """One episode from the start. It names no actor yet. `lessons` and `system` replace the usual ones."""
        about: dict[str, Any] = {"id": trajectory_id, "task_id": task_id, "actor": ""}
        try:
            task = self._engine.task(task_id)
        except Fault as fault:
            return Trajectory(**dict(quarantine(fault)), **about, messages=[Message(role="user", content="")])
        lessons = lessons or self._lessons
        messages = lessons.added_to(opening(prompt, replace(task, system=system or task.system)), task.instruction)
        start = Start(trajectory_id, seed, task, messages, cue=Cue(advice=lessons.advice_for(task.instruction)))
        async with self.checkpoint(task_id, task_id, ()) as checkpoint:
            episode = await self.play(checkpoint, start, quarantine, on_reply)
        task = self._with_tools(task)
        about |= {"scenario": task.scenario, "instruction": task.instruction, "tools": list(task.tools)}
        trajectory = Trajectory(**dict(episode), **about, messages=messages)
        return _with_own_opening(trajectory) if task.is_program and trajectory.steps else trajectory

    async def play(
        self, checkpoint: Checkpoint, start: Start, quarantine: Quarantine, on_reply: OnReply | None = None
    ) -> Episode:
        steps: list[Step] = []

        def on_step(step: Step, reply: Reply) -> None:
            if on_reply:
                on_reply(len(steps), reply)
            steps.append(step)

        displaced = False
        async with self._episodes, self.meter.admit("actor"):
            for _ in range(_RESTARTS):
                world = None
                steps.clear()
                try:
                    world = await checkpoint.take()
                    start = replace(start, task=self._with_tools(start.task))
                    episode = await play(world, checkpoint.actor, self._settings.actor, start, on_step, self._charge)
                    self.checks.add(None)
                    return episode
                except CheckFault as fault:
                    self.checks.add(fault)
                    kept = fault.steps if isinstance(fault, Unjudged) and fault.steps else steps
                    return quarantine(fault).model_copy(update={"steps": [*kept]})
                except Unrepeatable as error:
                    lost, displaced = error, displaced or isinstance(error, Displaced)
                except Fault as fault:
                    return quarantine(fault)
                finally:
                    if world:
                        if start.task.is_program:
                            checkpoint.drift = sorted({*checkpoint.drift, *world.drift})
                        await world.close()
        if displaced:
            raise Fatal(
                f"stopped, because an episode of {start.trajectory_id} lost its world {_RESTARTS} times, at least once "
                "with its node, after steps that do not repeat. Whose fault that is cannot be told. Finished work is "
                "kept, and the same command continues it."
            )
        if isinstance(lost, Fault):
            return quarantine(lost)
        # If the world is lost on every try, after steps that cannot be repeated, the actor's steps are the cause.
        return Episode(steps=steps, verdict=FAILED, ending="crash")

    def _with_tools(self, task: Task) -> Task:
        """For a task that has been opened."""
        return self._engine.task(task.id) if task.tools_unknown and not task.tools else task

    def _charge(self, side_calls: Usage) -> None:
        self.meter.add("side calls", side_calls)

    @contextmanager
    def watched(self, task_id: str, *, retry: bool = False) -> Iterator[Quarantine]:
        """Tell the breakers of an episode once it is stored. A `retry` that faults again says nothing new."""
        ticket, task_ticket, faults = self._episode_breaker.start(), self._task_tickets[task_id], []

        def quarantine(fault: Fault) -> Episode:
            faults.append(fault)
            return Episode(steps=[], verdict=None, fault=mask(str(fault)))

        yield quarantine
        if not faults:
            self._task_breaker.clear(task_ticket)
        elif not retry and isinstance(faults[0], TaskFault):
            self._task_breaker.fault(task_ticket, mask(str(faults[0])))
        elif not retry:
            self._episode_breaker.fault(ticket, mask(str(faults[0])))

    @asynccontextmanager
    async def checkpoint(self, owner: str, task_id: str, prefix: Sequence[Step]) -> AsyncIterator[Checkpoint]:
        """Whoever holds the same `owner` and prefix at the same time shares one paused world."""
        key = owner, len(prefix)
        # A sampler, in this process or on vLLM, shares a prefix within a batch too, so waiting would only idle it.
        # Programs that have no prefix share little, and their own start already spreads their first requests.
        goes_first = self._settings.actor.url and (prefix or self._settings.engine.kind != PROGRAM)
        actor = OneFirst(self._actor) if goes_first else self._actor
        checkpoint = self._checkpoints.setdefault(key, Checkpoint(self._engine, task_id, prefix, actor))
        checkpoint.users += 1
        try:
            yield checkpoint
        finally:
            checkpoint.users -= 1
            if not checkpoint.users:
                await self._checkpoints.pop(key).close()


def _with_own_opening(trajectory: Trajectory) -> Trajectory:
    """A program's opening prompt and tools are those of its first request."""
    first, *rest = trajectory.steps
    steps = [first.model_copy(update={"saw": None, "tools": None}), *rest]
    opened = {"messages": first.saw or trajectory.messages, "tools": first.tools or [], "steps": steps}
    return trajectory.model_copy(update=opened)
