"""Curators that are no model: the starter kit's scripted teacher, or a class in a file."""

from curator.curators.plugins import FileCurator, OwnCurator, names_file
from curator.curators.protocol import CuratorSettings
from curator.session.actor_setup import ActorSetup
from curator.starter.teacher import ScriptedTeacher, names_scripted
from replay.errors import BadInput


def is_script(settings: CuratorSettings) -> bool:
    return names_scripted(settings.name, settings.url) or names_file(settings.name, settings.url)


def script_of(settings: CuratorSettings, setup: ActorSetup) -> OwnCurator:
    """Refuses the scripted teacher for tasks that it does not know."""
    if names_file(settings.name, settings.url):
        return FileCurator(settings.name)
    if not setup.is_starter:
        raise BadInput(
            "the scripted teacher knows only the starter tasks. Give --teacher, with --teacher-url for a server."
        )
    return OwnCurator(ScriptedTeacher(setup.settings.seed))
