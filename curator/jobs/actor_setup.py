"""An actor and its tasks, from typed settings to a running replayer."""

import logging
from collections.abc import AsyncIterator, Collection, Iterable
from contextlib import asynccontextmanager, nullcontext
from functools import cached_property
from pathlib import Path

from curator.curators.chat_models import Model
from curator.curators.from_settings import CuratorModel
from curator.curators.plugins import OWN, OwnActor, OwnCurator
from curator.curators.provenance import marked
from curator.jobs.containment import tasks_for
from curator.jobs.older_identities import as_recorded
from curator.jobs.resolver import S, resolve, to_start
from curator.jobs.worlds import STARTER, WORLDS, lasting, open_worlds
from replay.actions.formats import format_facts
from replay.actions.shell import SHELL_FORMATS
from replay.branching.lessons import lesson_facts, read_lessons
from replay.branching.replayer import Replayer
from replay.cluster.address import check_address
from replay.endpoints.token_budget import Meter
from replay.errors import BadInput
from replay.protocols import Engine, Facts
from replay.settings.engines import OWN_WORLD
from replay.settings.layers import Layers, Source
from replay.settings.schema import PlaySettings
from replay.store.output_folder import require_same
from replay.store.run import HEADER, ActorEntry, Run
from replay.store.usage_log import accounted, observed
from replay.worlds.footprint import Ledger, require_same_inputs
from replay.worlds.memo.engine import MemoEngine
from replay.worlds.memo.file import open_memo
from replay.worlds.shell import for_actor

log = logging.getLogger(__name__)

STARTER_NOTE = "These are starter tasks and starter models. The figures are not AppWorld benchmark scores."
TEST_NOTE = "Hints on the test splits were allowed, which AppWorld's authors forbid. Report no score on those splits."


def _suits(action_format: str, kind: str) -> bool:
    if kind == "swe" and action_format in SHELL_FORMATS:
        return True
    return action_format not in ("code", "shell") if WORLDS[kind].has_tools else action_format == "code"


class ActorSetup:
    """An actor and its tasks, checked but not yet started."""

    def __init__(
        self, settings: PlaySettings, name: str | None = None, own: object = None, meter: Meter | None = None
    ) -> None:
        """`name` is the actor's entry in a run that is continued. `own` is an actor that is a Python object."""
        if own is None and settings.actor.name.startswith(OWN):
            raise BadInput(f"the actor {settings.actor.name} is a Python object, so only its script can replay it")
        check_address(settings.engine.ray)
        self.lessons = read_lessons(settings.actor.lessons)
        self.settings = settings
        self.actor = Model(settings.actor, "actor") if own is None else OwnActor(own, settings.actor)
        if isinstance(self.actor, Model):
            self.actor.refuse_mismatches()
        self.name = name or marked(settings.actor.name, self.actor.mismatches)
        self.meter = meter or Meter(settings.token_budget)
        self.tasks, self._engine_settings = tasks_for(self.actor, settings.engine)
        if not _suits(settings.actor.action_format, settings.engine.kind):
            raise BadInput(
                f"actor.action_format = {settings.actor.action_format} does not suit {settings.engine.world}"
            )
        self.warn_if_out_of_depth(self.actor)

    @property
    def no_hints(self) -> Collection[str]:
        return () if self.settings.engine.allow_test_hints else self.tasks.test_tasks

    @property
    def is_starter(self) -> bool:
        return self.settings.engine.root == STARTER

    def trained_on(self, task_ids: Iterable[str]) -> list[str]:
        """The scenarios of these tasks that the actor's weights or its lessons were made from. It warns of them."""
        known = {*self.lessons.scenarios, *(self.actor.provenance.training_scenarios if self.actor.provenance else ())}
        if seen := sorted(known.intersection(map(self.tasks.scenario, task_ids))):
            text = "The actor was trained on %d of these scenarios, such as %s: they are not held out."
            log.warning(text, len(seen), seen[0])
        return seen

    def warn_if_out_of_depth(self, model: Model | CuratorModel | OwnActor | OwnCurator) -> None:
        if model.provenance and model.provenance.starter and not self.is_starter:
            log.warning("%s knows the starter tasks and nothing else.", model.settings.name)

    @cached_property
    def facts(self) -> Facts:
        actor = self.settings.actor
        return self.actor.facts() | format_facts(actor) | lesson_facts(actor.lessons) | self.tasks.facts()

    def bind(self, run: Run) -> None:
        """Refuses a run whose episodes were played under another identity."""
        if entry := run.header.actors.get(self.name):
            self.facts = as_recorded(self.tasks, self.facts, entry, run.folder)
        kept = self.settings.model_dump(mode="json", include=set(PlaySettings.model_fields) - {"token_budget"})
        run.bind(self.name, self.facts, kept | {"engine": lasting(self.settings.engine)})
        require_same_inputs(run, self.settings.engine)
        if self.settings.engine.allow_test_hints:
            run.note("test split", TEST_NOTE)
        run.note("starter", STARTER_NOTE if self.is_starter else None)

    @asynccontextmanager
    async def engine(self) -> AsyncIterator[Engine]:
        settings = self._engine_settings
        # A user's world runs every step, since only that shows what it reads and touches.
        with open_memo(Path(settings.memo)) if settings.memo and settings.kind != OWN_WORLD else nullcontext() as memo:
            async with open_worlds(self.tasks, settings) as engine:
                yield MemoEngine(engine, memo, self.tasks.facts(), settings.step_timeout) if memo else engine

    @asynccontextmanager
    async def replayer(self, run: Run, running: Engine | None = None) -> AsyncIterator[Replayer]:
        """For a run that `bind` has accepted. Unless one is `running`, an engine warms up while the model loads."""
        (ledger := Ledger(run.folder, self.settings.engine)).require_permission()
        async with (
            nullcontext(running) if running else self.engine() as engine,
            self.actor.open() as actor,
            accounted(run, self.meter),
            observed(run, actor, self.settings.actor, self.meter) as watched,
        ):
            own = for_actor(engine, self.settings.actor) if self.settings.engine.kind == "swe" else engine
            yield Replayer(
                ledger.around(own),
                watched,
                self.settings,
                run,
                self.name,
                self.meter,
                self.no_hints,
            )

    def warn_if_greedy(self) -> None:
        if self.settings.actor.temperature == 0:
            log.warning("At temperature 0 the seeds are not independent: they repeat one branch.")


def setup_for(
    folder: Path, schema: type[S], chosen: Layers, own: object = None, tasks: str = ""
) -> tuple[ActorSetup, S]:
    """For a command that may start a run. Nothing is written, so that bad input leaves no folder behind."""
    name, layers = to_start(folder, chosen)
    settings = resolve(schema, layers, tasks)
    return ActorSetup(settings, name, own), settings


def recorded_setup(folder: Path, name: str, recorded: ActorEntry, chosen: Layers) -> ActorSetup:
    """The actor as `folder` recorded it. What `chosen` changes, in `actors.NAME` or `actor`, must keep its identity."""
    own = Layers.of(chosen.section("actors").section(name).merged, chosen.name) + chosen.section("actor")
    layers = chosen.only("engine", "concurrency", "token_budget") + own.under("actor")
    setup = ActorSetup(resolve(PlaySettings, layers.add(Source.RUN, recorded.settings, str(folder / HEADER))), name)
    setup.facts = as_recorded(setup.tasks, setup.facts, recorded, folder)
    require_same(folder, f"another identity of {name}", recorded.facts, setup.facts, "Restore the setting.")
    return setup
