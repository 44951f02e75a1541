"""Facts in the form in which a folder has them. Format 1 has fewer of SWE tasks."""

from pathlib import Path

from curator.training.folder import stored_arguments
from replay.protocols import Facts, TaskSet
from replay.store.run import ActorEntry
from replay.worlds.swe.tasks import SweTasks


def as_recorded(tasks: TaskSet, facts: Facts, recorded: ActorEntry, folder: Path) -> Facts:
    """For a run or a pool."""
    return tasks.as_recorded(facts, recorded, folder) if isinstance(tasks, SweTasks) else facts


def as_begun(tasks: TaskSet, facts: Facts, out: Path) -> Facts:
    """For a training folder."""
    begun = stored_arguments(out)
    return as_recorded(tasks, facts, ActorEntry(identity="", facts=begun, settings={}), out) if begun else facts
