"""Plays episodes into a run: whole trajectories, and HINT and BASE branches from their checkpoints."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from typing import Any

from replay.actions.conversation import opening, seen_at, with_hint, with_reasoning_for_any_server
from replay.branching.fault_policy import Checkpoint, EpisodeRunner, Quarantine
from replay.branching.hint_place import place_for
from replay.branching.lessons import LessonFile, read_lessons
from replay.branching.scheduling import for_each, together
from replay.branching.utility import SEEDS
from replay.endpoints.dialects import HintRefused
from replay.endpoints.token_budget import Meter
from replay.episode import Start, derive_seed
from replay.errors import BadInput, Fault, TaskFault
from replay.files import digest
from replay.progress import Progress
from replay.protocols import Actor, Cue, Engine, Task
from replay.records import Branch, Control, Episode, HintPlace, Message, Pair, Repair, Row, Trajectory
from replay.secrets import mask
from replay.settings.prompts import Prompt
from replay.settings.schema import ActorSettings, PlaySettings
from replay.store.migrate import hint_place_of, thinks_without_echo
from replay.store.run import Run

BranchKey = tuple[int, int, str | None]
"""Which branch of a trajectory: its step, its seed, and its hint if it has one."""
UNFINISHED = "unfinished"
"""The subject of the note that a run has while a collection is under way, or has been stopped."""


def branch_keys(repair: Repair, seeds: Sequence[int], control: Control | None) -> list[tuple[BranchKey, BranchKey]]:
    """For each seed, the HINT branch and the BASE branch. Only a control sets them apart in step or seed."""
    base_step_id, hint_seeds = (control.base_step_id, control.hint_seeds) if control else (repair.step_id, seeds)
    return [
        ((repair.step_id, hint_seed, repair.repair_hint or None), (base_step_id, seed, None))
        for seed, hint_seed in zip(seeds, hint_seeds, strict=False)
    ]


def refuse_test_hints(task_ids: Collection[str]) -> None:
    if task_ids:
        raise BadInput(
            f"{len(task_ids)} task(s), such as {min(task_ids)}, are in a test split, where AppWorld's authors forbid "
            "trying hints. To go on all the same, give --allow-test-hints, and report no score on that split."
        )


def wrong_world(trajectory: Trajectory, task: Task) -> str | None:
    if task.is_program and trajectory.steps and not trajectory.is_programs:
        return "no program played it, so the calls that would take a program to its checkpoint are not on record."
    if not trajectory.steps or task.is_program or trajectory.calls_tools == task.has_tools:
        return None
    if task.has_tools and trajectory.origin and not any("```" in step.reply for step in trajectory.steps):
        return "it made no call, and was imported without its world. Run `curator check` with this --world first."
    agent, world = ("calls tools", "runs code") if trajectory.calls_tools else ("writes code", "has tools")
    return f"its agent {agent}, and this world {world}. Give the agent's own as --world."


def lacks_system_prompt(trajectory: Trajectory, task: Task) -> bool:
    """Whether its branches get their task's. Those of an older import do not, since it may have some without."""
    imported = trajectory.origin and trajectory.origin.entry and trajectory.origin.has_prompt
    return bool(imported and task.system) and all(message.role != "system" for message in trajectory.messages)


def branch_start(
    trajectory: Trajectory,
    find_task: Callable[[str], Task],
    actor: ActorSettings,
    key: BranchKey,
    place: HintPlace | None = None,
) -> Start:
    """What the actor sees first in a branch. Raises `TaskFault` if the trajectory cannot be replayed."""
    step_id, seed, hint = key
    if trajectory.origin and not trajectory.replayable:
        raise TaskFault(f"it is not replayable: {trajectory.origin.reason}")
    task = find_task(trajectory.task_id)
    if reason := wrong_world(trajectory, task):
        raise TaskFault(reason)
    if trajectory.origin and not trajectory.origin.has_prompt:
        trajectory = trajectory.model_copy(update={"messages": opening(Prompt(actor.prompt), task)})
    seen = seen_at(trajectory, step_id, actor)
    if lacks_system_prompt(trajectory, task):
        seen = [Message(role="system", content=mask(task.system)), *seen]
    if trajectory.origin:  # One that was played here has its lessons in its opening prompt.
        seen = read_lessons(actor.lessons).added_to(seen, task.instruction)
        seen = [*map(with_reasoning_for_any_server, seen)]
    cue = Cue(trajectory.steps[step_id:])
    if hint is not None:
        cue = replace(cue, hint=mask(hint), place=place or place_for(trajectory, step_id, actor) or "user")
        seen = with_hint(seen, hint, cue.place)
    if task.is_program:
        cue = replace(cue, advice=read_lessons(actor.lessons).advice_for(task.instruction))
    task = replace(task, tools=trajectory.tools or task.tools)
    return Start(trajectory.id, seed, task, seen, trajectory.steps[:step_id], cue)


def planned_ids(name: str, seed: int, task_ids: Sequence[str], episodes: int) -> list[tuple[str, str]]:
    """The task and the id of each trajectory that a collection plays."""
    marks = [digest([name, seed, index])[:8] for index in range(episodes)]
    return [(task_id, f"{task_id}-{mark}") for task_id in task_ids for mark in marks]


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
    def hint_lost(self) -> int | None:
        return min((branch.hint_lost for branch in self.hints if branch.hint_lost is not None), default=None)

    @property
    def drift(self) -> list[int]:
        return sorted({step_id for branch in (*self.hints, *self.bases) for step_id in branch.drift})


class Replayer:
    """Whatever the run already holds with a verdict is reused, so calling again plays only what is missing."""

    def __init__(
        self,
        engine: Engine,
        actor: Actor,
        settings: PlaySettings,
        run: Run,
        name: str,
        meter: Meter | None = None,
        no_hints: Collection[str] = (),
    ) -> None:
        """`name` is the actor's entry in the run. A hint on a task in `no_hints` is refused."""
        self.engine, self.settings, self.run = engine, settings, run
        self.name, self.identity = name, run.bound(name).identity
        self._actor = actor
        self._runner, self._no_hints = EpisodeRunner(engine, actor, settings, meter), no_hints
        self.meter, self.checks = self._runner.meter, self._runner.checks

    async def collect(self, task_ids: Sequence[str], episodes: int, progress: Progress) -> list[str]:
        """Play each task `episodes` times. Returns the trajectories' ids."""
        self.run.require_own_address(self.name)
        prompt = Prompt(self.settings.actor.prompt)
        advance = progress.stage("Playing tasks", len(task_ids) * episodes)
        wanted = planned_ids(self.name, self.settings.seed, task_ids, episodes)

        async def collect_one(item: tuple[str, str]) -> None:
            stored = self.run.trajectories.get(item[1])
            if stored is None or stored.verdict is None:
                with self._runner.watched(item[0], retry=stored is not None) as quarantine:
                    self.run.trajectories.put(await self._trajectory(*item, prompt, quarantine))
            self.run.count("trajectories", item[1], reused=bool(stored and stored.verdict))
            advance(1)

        if any(self.run.trajectories.get(name) is None for _, name in wanted):
            self.run.note(UNFINISHED, "A collection has not been played to its end, so some tasks may be missing.")
        await for_each(wanted, collect_one, self.settings.concurrency)
        self.run.note(UNFINISHED, None)
        return [trajectory_id for _, trajectory_id in wanted]

    async def score(
        self, trajectory: Trajectory, repair: Repair, seeds: Sequence[int] = SEEDS, control: Control | None = None
    ) -> Replay:
        """Play the repair and its no-hint control from the same checkpoint, seed by seed."""
        sides = branch_keys(repair, seeds, control)
        branches = await together(self.branch(trajectory, *key) for pair in sides for key in pair)
        return Replay(hints=branches[0::2], bases=branches[1::2])

    async def trial(self, task: Task, seed: int, lessons: LessonFile) -> Branch:
        """A whole episode with these lessons, played just as a collection would. It is stored as a branch."""
        advice, name = lessons.advice_for(task.instruction), f"{task.id}-trial"
        # Every trial of a task draws its seeds from `name`. The two places are told apart only where they are stored.
        key = f"{name}-system" if advice and lessons.place == "system" else name
        stored = self.run.branch(self.identity, key, 0, seed, advice)
        self.run.count("branches", (self.identity, key, seed, advice), reused=bool(stored and stored.verdict))
        if stored and stored.verdict:
            return stored
        with self._runner.watched(task.id, retry=stored is not None) as quarantine:
            prompt = Prompt(self.settings.actor.prompt)
            played = await self._runner.play_task(task.id, name, seed, prompt, quarantine, None, lessons, task.system)
            episode = {field: getattr(played, field) for field in Episode.model_fields}
            branch = Branch(**episode, trajectory_id=key, identity=self.identity, step_id=0, seed=seed, hint=advice)
            self.run.branches.put(branch)
        return branch

    def checkpoint(self, trajectory: Trajectory, step_id: int) -> AbstractAsyncContextManager[Any]:
        """While this is held, branches from that step share its checkpoint, even if they are played one by one."""
        return self._runner.checkpoint(trajectory.id, trajectory.task_id, trajectory.steps[:step_id])

    def reuses(self, row: Row, trajectory: Trajectory) -> bool:
        """Whether a stored row is what playing it again would give. Its branches then count as reused."""
        if not row.complete or row.identity != self.identity:
            return False
        pairs = branch_keys(row.repair, [pair.seed for pair in row.pairs], row.control) if row.repair else []
        place = self._place(trajectory, row.repair.step_id) if row.repair else None
        keys = [key for pair in pairs for key in pair]
        for key in keys if place or (trajectory.calls_tools and self.settings.actor.url) else ():
            if not self._fits(self.run.branch(self.identity, trajectory.id, *key), place):
                return False
        for key in keys:
            self._count(trajectory, key, reused=True)
        return True

    async def branch(self, trajectory: Trajectory, step_id: int, seed: int, hint: str | None) -> Branch:
        """Branches that are played at the same time share their checkpoint, and equal ones are played once."""
        if hint is not None and trajectory.task_id in self._no_hints:
            refuse_test_hints([trajectory.task_id])
        key = step_id, seed, hint and mask(hint)
        async with self.checkpoint(trajectory, step_id) as checkpoint, checkpoint.playing[seed, hint]:
            place = None if hint is None else self._place(trajectory, step_id)
            try:
                return await self._branch(trajectory, checkpoint, key, place)
            except HintRefused:
                branch = await self._branch(trajectory, checkpoint, key, "result")
                if branch.verdict and self.identity not in self.run.header.refusing:
                    self.run.update(refusing=[*self.run.header.refusing, self.identity])
                return branch

    async def _branch(
        self, trajectory: Trajectory, checkpoint: Checkpoint, key: BranchKey, place: HintPlace | None
    ) -> Branch:
        step_id, seed, hint = key
        current = stored = self.run.branch(self.identity, trajectory.id, *key)
        if not self._fits(current, place):
            aside = self.run.branch(self.identity, trajectory.id, *key, set_aside=True)
            stored = aside if self._fits(aside, place) else None
        if stored and stored.verdict:
            if stored is not current:
                stored = self._store(stored.model_copy(update={"set_aside": False}), current)
            self._count(trajectory, key, reused=True)
            return stored
        with self._runner.watched(trajectory.task_id, retry=stored is not None) as quarantine:
            episode = await self._play(trajectory, checkpoint, key, place, quarantine)
            branch = Branch(
                **dict(episode),
                trajectory_id=trajectory.id,
                identity=self.identity,
                step_id=step_id,
                seed=seed,
                hint=hint,
                hint_place=None if hint is None else place or "user",
                drift=list(checkpoint.drift),
                inline_thinking=thinks_without_echo(episode, self.settings.actor),
            )
            self._store(branch, current)
            self._count(trajectory, key, reused=False)
        return branch

    async def _play(
        self,
        trajectory: Trajectory,
        checkpoint: Checkpoint,
        key: BranchKey,
        place: HintPlace | None,
        quarantine: Quarantine,
    ) -> Episode:
        try:
            start = branch_start(trajectory, self.engine.task, self.settings.actor, key, place)
        except Fault as fault:
            return quarantine(fault)
        return await self._runner.play(checkpoint, start, quarantine)

    def _store(self, branch: Branch, replaced: Branch | None) -> Branch:
        """A judged branch that no longer fits is kept, since the hint's place may change back."""
        if replaced and replaced.verdict:
            self.run.branches.put(replaced.model_copy(update={"set_aside": True}))
        self.run.branches.put(branch)
        return branch

    def _count(self, trajectory: Trajectory, key: BranchKey, *, reused: bool) -> None:
        self.run.count("branches", (self.identity, trajectory.id, key), reused=reused)

    def _place(self, trajectory: Trajectory, step_id: int) -> HintPlace | None:
        place = place_for(trajectory, step_id, self.settings.actor, self._actor)
        return "result" if place and self.identity in self.run.header.refusing else place

    def _fits(self, branch: Branch | None, place: HintPlace | None) -> bool:
        if branch and not branch.inline_thinking and thinks_without_echo(branch, self.settings.actor):
            return False
        if branch is None or branch.hint is None or place is None:
            return True
        return place == hint_place_of(branch, self.run.bound(self.name).facts)

    async def _trajectory(self, task_id: str, trajectory_id: str, prompt: Prompt, quarantine: Quarantine) -> Trajectory:
        seed = derive_seed("collection", self.settings.seed)
        trajectory = await self._runner.play_task(task_id, trajectory_id, seed, prompt, quarantine)
        return trajectory.model_copy(update={"actor": self.name, "identity": self.identity})
