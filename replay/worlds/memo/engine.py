"""An engine that runs the same action from the same state only once.

Episodes that began at one checkpoint form a tree of their steps. They walk it on remembered outcomes, and a real
world is built only where one of them does something new. A step that turns out not to repeat is never shared again.
"""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from pydantic import TypeAdapter

from replay.actions.formats import action_of
from replay.files import digest
from replay.protocols import Action, Engine, Facts, Judgement, Outcome, Task, Unrepeatable, World, closed_after
from replay.records import FAILED, Step, Verdict
from replay.worlds.memo.file import Memo

_VOLATILE = "volatile"


_OUTCOME, _ACTION = TypeAdapter(Outcome), TypeAdapter(Action)


def _step_key(state: str, action: Action) -> str:
    return digest([state, _ACTION.dump_json(action).decode()])


def _state_after(step_key: str, output: str) -> str:
    return digest([step_key, output])


def _output(outcome: Outcome) -> str:
    """As its step has it."""
    return "\n".join(result.text for result in outcome.results) or outcome.output


class MemoEngine:
    def __init__(self, engine: Engine, memo: Memo, facts: Facts, step_timeout: float) -> None:
        """`facts` is all of `engine` that can change an outcome."""
        self._engine, self._memo, self._identity, self._step_timeout = engine, memo, digest(facts), step_timeout

    def task(self, task_id: str) -> Task:
        return self._engine.task(task_id)

    async def open(self, task_id: str, prefix: Sequence[Step] = ()) -> World:
        state, known = digest([self._identity, task_id]), True
        for step in prefix:
            key = _step_key(state, action_of(step))
            remembered = self._memo.get(key)
            known = (
                known and isinstance(remembered, dict) and _output(_OUTCOME.validate_python(remembered)) == step.output
            )
            state = _state_after(key, step.output)
        # A prefix that was played elsewhere has yet to show that it reproduces.
        root = _Node(None, Action(), "", state, world=None if known else await self._engine.open(task_id, prefix))
        if root.world and root.world.drift:
            return root.world
        return _MemoWorld(_Tree(self._engine, self._memo, task_id, prefix, self._step_timeout), root)


@dataclass(eq=False)
class _Node:
    """The state after `action`. It lasts while a walker stands on it or below it."""

    parent: "_Node | None"
    action: Action
    key: str
    state: str = ""
    outcome: Outcome | None = None
    judgement: Judgement | None = None
    world: World | None = None
    holders: int = 0
    lasting: bool = True
    """Whether what follows from this state may be stored."""
    children: dict[str, "_Node"] = field(default_factory=dict)
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


@dataclass(frozen=True)
class _Tree:
    engine: Engine
    memo: Memo
    task_id: str
    prefix: Sequence[Step]
    step_timeout: float

    async def world_at(self, node: _Node, leaving: int) -> World:
        """A world for the caller to keep, who holds `node.turn`. It is forked unless all holders are `leaving`."""
        world = node.world or await self.build(node)
        if node.holders > leaving:
            return await world.fork()
        node.world = None
        return world

    async def build(self, node: _Node) -> World:
        if node.parent is None:
            node.world = await self.engine.open(self.task_id, self.prefix)
            return node.world
        async with node.parent.turn:
            world = await self.world_at(node.parent, node.holders)
        try:
            began = time.monotonic()
            outcome = await world.execute(node.action)
            self._learn(node, _step_key(node.parent.state, node.action), outcome, time.monotonic() - began)
        except BaseException:
            await world.close()
            raise
        node.world = world
        return world

    def _learn(self, node: _Node, key: str, outcome: Outcome, seconds: float) -> None:
        if node.outcome and _OUTCOME.dump_json(node.outcome) != _OUTCOME.dump_json(outcome):
            self.memo.put(key, _VOLATILE)
            raise Unrepeatable("a remembered step came out differently")
        # Running into a limit depends on the machine's load, so it is shared only with episodes that are live.
        node.lasting &= outcome.ending in (None, "completed") and seconds < self.step_timeout
        if node.outcome is None and node.lasting:
            self.memo.put(key, _OUTCOME.dump_python(outcome, mode="json"))
        node.outcome, node.state = outcome, _state_after(key, _output(outcome))


class _MemoWorld:
    """One episode's place in the tree, or, past a step that does not repeat, a world of its own."""

    drift: Sequence[int] = ()

    def __init__(self, tree: _Tree, node: _Node) -> None:
        self._tree = tree
        self._own: World | None = None
        self._path = [node]
        while parent := self._path[0].parent:
            self._path.insert(0, parent)
        for held in self._path:
            held.holders += 1

    async def execute(self, action: Action) -> Outcome:
        if self._own:
            return await self._own.execute(action)
        parent = self._path[-1]
        key = _step_key(parent.state, action)
        remembered = self._tree.memo.get(key)
        if remembered == _VOLATILE:
            async with parent.turn:
                self._own = await self._tree.world_at(parent, 1)
            return await self._own.execute(action)

        node = parent.children.setdefault(key, _Node(parent, action, key, lasting=parent.lasting))
        node.holders += 1
        self._path.append(node)
        if node.outcome is None and remembered and not node.turn.locked():
            node.outcome = _OUTCOME.validate_python(remembered)
            node.state = _state_after(key, _output(node.outcome))
        if node.outcome is None:
            await asyncio.sleep(0)  # Those who were given the same code at the same time arrive, and save a fork.
            async with node.turn:
                if node.outcome is None:
                    await self._tree.build(node)
        assert node.outcome
        return node.outcome

    async def fork(self) -> World:
        return await self._own.fork() if self._own else _MemoWorld(self._tree, self._path[-1])

    async def judge(self) -> Judgement:
        if self._own:
            return await self._own.judge()
        node = self._path[-1]
        async with node.turn:
            node.judgement = node.judgement or await self._judge(node)
            return node.judgement

    async def _judge(self, node: _Node) -> Judgement:
        if remembered := self._tree.memo.get(node.state):
            return Judgement(Verdict(**remembered["verdict"]), remembered["flags"], remembered.get("patch"))
        ended = bool(node.outcome and node.outcome.ending)
        async with closed_after(await self._tree.world_at(node, node.holders if ended else 1)) as world:
            judgement = await world.judge()
        # A verifier that could give no verdict at all may have been short of time or memory.
        if node.lasting and (judgement.verdict != FAILED or judgement.flags):
            kept = {"verdict": judgement.verdict.model_dump(), "flags": [*judgement.flags], "patch": judgement.patch}
            self._tree.memo.put(node.state, kept)
        return judgement

    async def close(self) -> None:
        worlds = [self._own]
        while self._path:
            node = self._path.pop()
            node.holders -= 1
            if not node.holders:
                worlds.append(node.world)
                if node.parent:
                    del node.parent.children[node.key]
        for world in filter(None, worlds):
            await world.close()
