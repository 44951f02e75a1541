"""A world on some node. It remembers its steps, so that another node can take it over by running them again."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from replay.actions.formats import action_of
from replay.cluster.node import Node
from replay.cluster.placement import Placement
from replay.cluster.protocols import ServerLost
from replay.errors import TaskFault
from replay.protocols import Action, Asked, Cue, Displaced, Judgement, Outcome, Unrepeatable
from replay.records import FAILED, FAILURE, Ending, Step, Tool
from replay.worlds.prefix import BROKEN_OFF, as_step, divergence

T = TypeVar("T")

_SHARED_TRIES, _LONE_TRIES = 2, 2
_KILLED = f"{FAILURE} The step killed the engine that ran it, so the episode was ended."


class _Deadly(Unrepeatable):
    """The episode's code kills the server that runs it."""


@dataclass
class Family:
    """A world that was opened, and all its forks. They share a node."""

    placement: Placement
    task_id: str
    prefix: Sequence[Step]
    node: Node
    exact: bool = False

    async def home(self) -> Node:
        if self.node.lost:
            node = await self.placement.roomiest()
            self.node = node if self.node.lost else self.node
        return self.node


class ClusterWorld:
    def __init__(self, family: Family, steps: Sequence[tuple[Step, Ending | None]] = ()) -> None:
        self._family, self._steps = family, list(steps)
        self._place: tuple[Node, int] | None = None
        self._building, self._in_prefix = asyncio.Lock(), False
        self._has_begun = False
        self.drift: Sequence[int] = ()

    async def open(self) -> None:
        await self._persist(lambda node, number: asyncio.sleep(0))

    async def tools(self) -> list[Tool]:
        """As the engine that has opened the task knows them."""
        return list(await self._persist(lambda node, _: node.call("tools", self._family.task_id)))

    async def begin(self, cue: Cue) -> Asked | None:
        begun: tuple[Asked | None, list[int]] = await self._persist(
            lambda node, number: node.call("begin", number, cue)
        )
        asked, self.drift = begun
        self._has_begun = True
        return asked

    async def execute(self, action: Action) -> Outcome:
        try:
            outcome: Outcome = await self._persist(lambda node, number: node.call("execute", number, action))
        except _Deadly:
            outcome = Outcome(_KILLED, "crash", failed=True)
        except asyncio.CancelledError:
            await self.close()
            raise
        self._steps.append((as_step(action, outcome), outcome.ending))
        return outcome

    async def fork(self) -> "ClusterWorld":
        child = ClusterWorld(self._family, self._steps)

        async def fork(node: Node, number: int) -> None:
            own = node.reserve()
            try:
                child.drift, child._place = await node.call("fork", own, number), (node, own)
            except BaseException:
                node.release(own)
                raise

        await self._persist(fork)
        return child

    async def judge(self) -> Judgement:
        # A fail that the episode has earned stands, whatever becomes of its node.
        try:
            if not any(ending in BROKEN_OFF for _, ending in self._steps):
                return await self._persist(_judge)
            if self._place:
                return await _judge(*self._place)
        except (_Deadly, ServerLost):
            pass
        return Judgement(FAILED)

    async def close(self) -> None:
        if self._place:
            (node, number), self._place = self._place, None
            node.release(number)

    async def _persist(self, work: Callable[[Node, int], Awaitable[T]]) -> T:
        """Do `work` on this world, wherever it has to be rebuilt for that.

        A server that dies takes many calls with it. One is blamed only if, twice, it ran alone on a server that had
        just answered, and the machine lived on.
        """
        losses = strikes = 0
        while strikes < _LONE_TRIES:
            node, alone, watched = await self._family.home(), losses >= _SHARED_TRIES, False
            try:
                async with node.turn(alone=alone):
                    if alone:
                        await node.call("ping")
                        watched = True
                    return await work(node, await self._number_on(node))
            except ServerLost:
                losses += 1
            strikes += watched and await self._family.placement.outlived(node)
        if self._in_prefix:
            raise TaskFault(f"task {self._family.task_id}, or its recorded steps, kill the engine that opens it")
        raise _Deadly("its steps kill the engine that runs them")

    async def _number_on(self, node: Node) -> int:
        async with self._building:
            if self._place and self._place[0] is node:
                return self._place[1]
            number = node.reserve()
            try:
                await self._rerun(node, number)
            except BaseException:
                node.release(number)
                raise
            self._place = node, number
            return number

    async def _rerun(self, node: Node, number: int) -> None:
        if self._has_begun:
            raise Displaced("its node was lost, and its program with it")
        family, self._in_prefix = self._family, True
        self.drift = await node.call("open", number, family.task_id, family.prefix)
        self._in_prefix = False
        for step, ending in self._steps:
            again = await node.call("execute", number, action_of(step))
            if again.ending != ending or divergence(step, again, exact=family.exact):
                raise Displaced("its node was lost, and its steps did not come out the same on another")


async def _judge(node: Node, number: int) -> Judgement:
    judgement: Judgement = await node.call("judge", number)
    return judgement
