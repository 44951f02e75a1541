"""An actor and its tasks, found and checked."""

import logging
from collections.abc import AsyncIterator, Collection, Iterable
from contextlib import asynccontextmanager, nullcontext
from functools import cached_property
from importlib import metadata
from pathlib import Path

from curator.curators.chat_models import Model, ProgramsModel
from curator.curators.from_settings import CuratorModel
from curator.curators.plugins import OWN, OwnActor, OwnCurator
from curator.curators.provenance import marked
from curator.plan.resolver import Plan
from curator.session.containment import tasks_for
from curator.session.older_identities import as_recorded
from curator.worlds import STARTER, WORLDS, find_tasks, lasting, open_worlds
from replay.actions.formats import format_facts
from replay.branching.lessons import lesson_facts, read_lessons
from replay.cluster.address import check_address
from replay.errors import BadInput
from replay.protocols import Engine, Facts
from replay.settings.engines import PROGRAM
from replay.settings.keys import Key
from replay.settings.schema import PlaySettings
from replay.store.output_folder import require_same
from replay.store.run import ActorEntry, Run
from replay.worlds.footprint import require_same_inputs
from replay.worlds.memo.engine import MemoEngine
from replay.worlds.memo.file import open_memo

log = logging.getLogger(__name__)

STARTER_NOTE = "These are starter tasks and starter models. The figures are not AppWorld benchmark scores."
TEST_NOTE = "Hints on the test splits were allowed, which AppWorld's authors forbid. Report no score on those splits."


class ActorSetup:
    """An actor and its tasks, checked but not yet started."""

    def __init__(self, plan: Plan[PlaySettings]) -> None:
        """Nothing is written, so that bad input leaves no folder behind."""
        settings, own = plan.settings, plan.own
        if not settings.actor.name and not settings.actor.url:
            find_tasks(settings.engine)  # A world that cannot be found is the first thing to mend.
            if settings.engine.kind == PROGRAM:
                raise BadInput("a program needs --actor-url, the server that its calls go on to, or weights as --actor")
            place = settings.engine.root or settings.engine.world
            raise BadInput(f"the tasks in {place} have no default actor. Give --actor, with --actor-url for a server.")
        if server := settings.actor.url or settings.actor.vllm:
            Key(
                settings.actor.api_key_env, server
            )  # A key that has no host yet is the actor's, whoever is asked first.
        if own is None and settings.actor.name.startswith(OWN):
            raise BadInput(f"the actor {settings.actor.name} is a Python object, so only its script can replay it")
        check_address(settings.engine.ray)
        self.lessons = read_lessons(settings.actor.lessons)
        self.settings, self.own, self.kind = settings, own, WORLDS[settings.engine.kind]
        self.actor = _find_actor(settings, own)
        if isinstance(self.actor, Model):
            self.actor.refuse_mismatches()
        self.name = plan.name or marked(settings.actor.name, self.actor.mismatches)
        self.tasks, self._engine_settings = tasks_for(self.actor, settings.engine)
        if settings.actor.action_format not in self.kind.formats:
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
        with open_memo(Path(settings.memo)) if settings.memo and not settings.is_users else nullcontext() as memo:
            async with open_worlds(self.tasks, settings) as engine:
                release = {"release": metadata.version("canopy-curator")}  # Another may judge differently.
                yield MemoEngine(engine, memo, self.tasks.facts() | release, settings.step_timeout) if memo else engine

    def warn_if_greedy(self) -> None:
        if self.settings.actor.temperature == 0:
            log.warning("At temperature 0 the seeds are not independent: they repeat one branch.")


def _find_actor(settings: PlaySettings, own: object) -> Model | OwnActor:
    if own is not None:
        return OwnActor(own, settings.actor)
    if settings.engine.kind == PROGRAM and settings.actor.url:
        return ProgramsModel(settings.actor)
    return Model(settings.actor, "actor")


def recorded_setup(plan: Plan[PlaySettings], folder: Path, recorded: ActorEntry) -> ActorSetup:
    """Refuses a plan that changes the identity which `folder` recorded."""
    setup = ActorSetup(plan)
    setup.facts = as_recorded(setup.tasks, setup.facts, recorded, folder)
    require_same(folder, f"another identity of {setup.name}", recorded.facts, setup.facts, "Restore the setting.")
    return setup
