"""The AppWorld engine: worlds in one family of processes, and verdicts from another."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from replay.protocols import Facts, Task
from replay.records import FAILED, Step, Verdict
from replay.settings.engines import AppWorldSettings
from replay.worlds.appworld.interpreter import Interpreter
from replay.worlds.appworld.root import Root
from replay.worlds.appworld.sandbox import Sandbox, choose_sandbox
from replay.worlds.appworld.starter_code import StarterCode
from replay.worlds.appworld.verifier import Verifier
from replay.worlds.processes.engine import ProcessEngine
from replay.worlds.processes.fork_server import ForkServer
from replay.worlds.processes.process import Message, Process
from replay.worlds.processes.world import ProcessWorld
from replay.worlds.scratch import scratch_folder

_RESIDENT_JUDGES = 16


def engine_facts(root: Root, interpreter: Interpreter, settings: AppWorldSettings) -> Facts:
    return settings.facts("engine") | {"engine.version": f"appworld {interpreter.version}", "engine.data": root.hash}


@dataclass(frozen=True)
class Workers:
    players: ForkServer
    judges: ForkServer
    home: Path
    """The players'."""
    sandbox: Sandbox


class AppWorldEngine(ProcessEngine):
    """Use `open_engine` to get one."""

    settings: AppWorldSettings

    def __init__(self, root: Root, settings: AppWorldSettings, workers: Workers) -> None:
        super().__init__(workers.players, settings)
        self.root = root
        self._home = workers.home
        self.sandbox = workers.sandbox
        self._verifier = Verifier(workers.judges, _RESIDENT_JUDGES)
        self._starter_code = StarterCode(self.sandbox.lacking) if self.sandbox.kind == "none" else None

    def task(self, task_id: str) -> Task:
        return self.root.task(task_id)

    def opening(self, task_id: str) -> Message:
        self.root.lend(task_id, self._home)
        settings = self.settings.model_dump() | {"arguments": self.settings.arguments}
        task = {"task_id": task_id, "data": str(self.root.data)}
        return {"op": "open", **task, "settings": settings, "landlock": self.sandbox.landlock}

    async def open(self, task_id: str, prefix: Sequence[Step] = ()) -> ProcessWorld:
        if self._starter_code:
            self._starter_code.require(task_id, prefix)
        return await super().open(task_id, prefix)

    async def call(self, process: Process, request: Message, seconds: float) -> Message:
        if self._starter_code and request["op"] == "execute":
            self._starter_code.add(request["code"])
        return await super().call(process, request, seconds)

    async def state(self, world: ProcessWorld) -> str | None:
        """The changes to its databases. None if the actor's code has left the process unable to give them."""
        state = (await world.ask({"op": "state"})).get("state")
        return state if isinstance(state, str) else None

    async def judge(self, world: ProcessWorld) -> Verdict:
        state = await self.state(world)
        await world.close()
        return FAILED if state is None else await self.verdict(world.task.id, state)

    async def verdict(self, task_id: str, state: str) -> Verdict:
        return await self._verifier.judge(task_id, state)

    def close(self) -> None:
        self._verifier.close()


@contextmanager
def open_workers(root: Root, interpreter: Interpreter, settings: AppWorldSettings) -> Iterator[Workers]:
    """Their processes start on first use."""
    with scratch_folder() as scratch:
        player_home, judge_home = scratch / "player", scratch / "judge"
        root.lay_out(player_home)
        (judge_home / "experiments" / "outputs").mkdir(parents=True)
        (judge_home / "data").symlink_to(root.data)
        sandbox = choose_sandbox(settings, interpreter, player_home, root.data)
        playing = [*sandbox.wrapper, *interpreter.command("player")]
        players = ForkServer(playing, player_home, interpreter.environment(player_home), fork=settings.fork)
        judging = interpreter.command("judge")
        judges = ForkServer(judging, judge_home, interpreter.environment(judge_home), fork=settings.fork)
        with closing(players), closing(judges):
            yield Workers(players, judges, player_home, sandbox)


@asynccontextmanager
async def open_engine(
    root: Root, interpreter: Interpreter, settings: AppWorldSettings
) -> AsyncIterator[AppWorldEngine]:
    """The workers warm up in the background, so whatever the caller does next runs beside that."""
    with (
        open_workers(root, interpreter, settings) as workers,
        closing(AppWorldEngine(root, settings, workers)) as engine,
    ):
        # A failure to start is met again, and reported, by the first world that is opened.
        warming = asyncio.gather(workers.players.warm(), workers.judges.warm(), return_exceptions=True)
        await asyncio.sleep(0)
        try:
            yield engine
        finally:
            warming.cancel()
            with suppress(asyncio.CancelledError):
                await warming
