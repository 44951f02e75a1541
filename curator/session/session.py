"""What a command has open while it runs."""

from collections.abc import AsyncIterator, Hashable, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

from curator.curators.from_settings import CuratorModel
from curator.curators.plugins import OwnCurator, is_nameless
from curator.curators.protocol import Curator
from curator.repair.earlier import reused_in, set_aside_actor
from curator.session.actor_setup import ActorSetup
from replay.branching.replayer import Replayer
from replay.endpoints.token_budget import Meter
from replay.files import digest
from replay.progress import Progress
from replay.protocols import Engine
from replay.records import Usage
from replay.settings.schema import PlaySettings
from replay.store.run import Run, write_run
from replay.store.usage_log import accounted, observed
from replay.worlds.footprint import Ledger

T = TypeVar("T")


class Session:
    """A model or an engine is stopped when the command has done with it, since the next may need its memory."""

    def __init__(self, progress: Progress | None = None, engine: Engine | None = None) -> None:
        """Without an `engine`, each actor starts its own."""
        self.progress, self._engine = progress or Progress(), engine
        self._meter: Meter | None = None
        self._forgotten: set[tuple[Path, str, bool]] = set()

    def meter(self, settings: PlaySettings) -> Meter:
        """One budget covers all the models of a session. It is that of the first settings."""
        self._meter = self._meter or Meter(settings.token_budget)
        return self._meter

    @property
    def usage(self) -> dict[str, Usage]:
        return dict(self._meter.usage) if self._meter else {}

    @contextmanager
    def write_run(self, folder: Path) -> Iterator[Run]:
        with write_run(folder) as run:
            yield run
            self.progress.reused.update(reused_in(run))

    @asynccontextmanager
    async def engine(self, setup: ActorSetup) -> AsyncIterator[Engine]:
        """While this is held, every actor of the session plays on it."""
        async with nullcontext(self._engine) if self._engine else setup.engine() as engine:
            outer, self._engine = self._engine, engine
            try:
                yield engine
            finally:
                self._engine = outer

    @asynccontextmanager
    async def replayer(self, setup: ActorSetup, run: Run) -> AsyncIterator[Replayer]:
        """For a run that `setup.bind` has accepted."""
        Ledger(run.folder, setup.settings.engine).require_permission()
        self.forget_strangers(setup, run, trajectories=False)
        run.on_branch = self.progress.branch_played
        async with self._opened((run.folder, setup.name, digest(setup.facts)), self._replayer(setup, run)) as replayer:
            yield replayer

    def curator(self, model: CuratorModel | OwnCurator) -> AbstractAsyncContextManager[Curator]:
        if isinstance(model, OwnCurator):
            return model.open()
        return self._opened(digest(model.settings.model_dump(mode="json")), model.open())

    def forget_strangers(self, setup: ActorSetup, run: Run, *, trajectories: bool) -> None:
        """What an actor with no name finds in a run may be another object's, so it is set aside, once."""
        if is_nameless(setup.own) and (key := (run.folder, setup.name, trajectories)) not in self._forgotten:
            self._forgotten.add(key)
            if setup.name in run.judged_actors():
                set_aside_actor(run, setup.name, trajectories=trajectories)

    def _opened(self, key: Hashable, resource: AbstractAsyncContextManager[T]) -> AbstractAsyncContextManager[T]:
        return resource

    @asynccontextmanager
    async def _replayer(self, setup: ActorSetup, run: Run) -> AsyncIterator[Replayer]:
        """The engine warms up while the model loads."""
        settings, meter = setup.settings, self.meter(setup.settings)
        async with (
            nullcontext(self._engine) if self._engine else setup.engine() as engine,
            setup.actor.open() as actor,
            accounted(run, meter),
            observed(run, actor, settings.actor, meter) as watched,
        ):
            engine = Ledger(run.folder, settings.engine).around(setup.kind.for_actor(engine, settings.actor))
            yield Replayer(engine, watched, settings, run, setup.name, meter, setup.no_hints)


class RunSession(Session):
    """For several commands on one run. The engine and the models start on first use, and stay until `aclose`."""

    def __init__(self, run: Run, progress: Progress | None = None) -> None:
        super().__init__(progress)
        self._run, self._stack = run, AsyncExitStack()
        self._kept: dict[Hashable, Any] = {}

    async def aclose(self) -> None:
        self._kept.clear()
        await self._stack.aclose()

    @contextmanager
    def write_run(self, folder: Path) -> Iterator[Run]:
        assert folder == self._run.folder
        yield self._run

    @asynccontextmanager
    async def _opened(self, key: Hashable, resource: AbstractAsyncContextManager[T]) -> AsyncIterator[T]:
        if key not in self._kept:
            self._kept[key] = await self._stack.enter_async_context(resource)
        yield self._kept[key]
