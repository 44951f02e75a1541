"""Decides whether an actor's code needs a sandbox, and refuses early if it has none."""

from curator.curators.chat_models import Model
from curator.curators.provenance import weights_digest
from curator.worlds import find_tasks
from replay.protocols import TaskSet
from replay.settings.engines import AppWorldSettings, EngineSettings, ProgramSettings
from replay.worlds.appworld.sandbox import for_starter_actor
from replay.worlds.appworld.tasks import AppWorldTasks
from replay.worlds.trust import require_given


def tasks_for(actor: object, engine: EngineSettings) -> tuple[TaskSet, EngineSettings]:
    """The tasks that `actor` may play, and the settings to open their worlds with.

    Several actors can share an engine, so each is checked here. The nodes of a cluster cannot be, and therefore
    need a sandbox even for the starter actor.
    """
    require_given(engine)
    if isinstance(engine, ProgramSettings) and isinstance(actor, Model):
        engine = engine.beside(actor.settings)
    on_this_machine = engine.ray in ("", "local")
    if isinstance(engine, AppWorldSettings) and on_this_machine and _is_starter(actor):
        engine = for_starter_actor(engine)
    tasks = find_tasks(engine)
    if isinstance(tasks, AppWorldTasks) and on_this_machine:
        tasks.require_sandbox()
    return tasks, engine


def _is_starter(actor: object) -> bool:
    """A server may have any model under that name, and a provenance file may have been copied."""
    if not isinstance(actor, Model) or not actor.weights or actor.settings.vllm:
        return False
    known = actor.provenance
    return bool(known and known.starter and known.weights_sha256 == weights_digest(actor.weights.folder))
