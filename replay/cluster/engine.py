"""One engine, whose worlds are spread over a cluster."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from replay.cluster.link import connect
from replay.cluster.node import Node
from replay.cluster.placement import Placement, Timeouts, open_placement
from replay.cluster.server import NodeSetup
from replay.cluster.world import ClusterWorld, Family
from replay.protocols import Task, TaskSet
from replay.records import Step
from replay.worlds.told_tools import ToldTools


class ClusterEngine:
    def __init__(self, tasks: TaskSet, placement: Placement) -> None:
        self._tasks, self.placement = tasks, placement
        self._told = ToldTools()

    def task(self, task_id: str) -> Task:
        return self._told.added_to(self._tasks.task(task_id))

    async def open(self, task_id: str, prefix: Sequence[Step] = (), node: Node | None = None) -> ClusterWorld:
        node = node or await self.placement.roomiest()
        world = ClusterWorld(Family(self.placement, task_id, tuple(prefix), node, self.task(task_id).exact))
        try:
            await world.open()
            if self.task(task_id).tools_unknown:
                self._told.note(task_id, await world.tools())
        except BaseException:
            await world.close()
            raise
        return world


@asynccontextmanager
async def open_cluster(tasks: TaskSet, setup: NodeSetup) -> AsyncIterator[ClusterEngine]:
    """On the Ray cluster that `engine.ray` names."""
    async with connect(setup.settings.ray) as cluster, open_placement(cluster, setup, Timeouts()) as placement:
        yield ClusterEngine(tasks, placement)
