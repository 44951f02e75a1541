"""The kinds of world that `engine.world` names, and what each brings with it."""

import os
import shutil
from collections.abc import Callable, Collection
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from actor_rl.models.files import chat_template, find_weights
from curator.curators.plugins import OWN
from curator.curators.protocol import APPWORLD_PROMPTS, GENERAL_PROMPTS, PROMPT_KEYS
from curator.starter.root import starter_root
from replay.actions.shell import SHELL_FORMATS
from replay.actions.text_calls import OPENING_TAG
from replay.cluster.engine import ClusterEngine, open_cluster
from replay.cluster.server import NodeSetup
from replay.errors import BadInput
from replay.files import expand, locate
from replay.limits import MAX_OUTPUT_CHARS
from replay.programs.tasks import ProgramTasks
from replay.protocols import Engine, TaskSet
from replay.settings.engines import (
    AS_NAMED,
    OWN_WORLD,
    PROGRAM,
    AppWorldSettings,
    EngineSettings,
    ProgramSettings,
    SweSettings,
)
from replay.settings.loader import Table
from replay.settings.schema import ActorSettings
from replay.worlds.appworld.interpreter import find_interpreter
from replay.worlds.appworld.root import Root
from replay.worlds.appworld.tasks import AppWorldTasks
from replay.worlds.bfcl.task_ids import MOST_STEPS
from replay.worlds.bfcl.tasks import BfclTasks
from replay.worlds.shell import for_actor
from replay.worlds.swe.tasks import SweTasks, source_of
from replay.worlds.tools.tasks import OwnTasks
from replay.worlds.tools.world_class import pack_live, unpack_live
from replay.worlds.trust import note_given, require_given

STARTER = "starter"


@dataclass(frozen=True)
class WorldKind:
    """To add a kind of world, give it an entry in `WORLDS`, and one in `replay.settings.engines.ENGINES`."""

    place: Callable[[Any, str], Table]
    """Makes the paths in its settings absolute, so that a run can continue from any folder."""
    load: Callable[[Any], TaskSet]
    formats: Collection[str]
    """The values of `actor.action_format` that suit it."""
    advice: str
    """What to try if many of its recorded steps do not reproduce."""
    variable: str = ""
    """Of the environment. On a node of a cluster, it tells where that node keeps the tasks."""
    actor: Table = field(default_factory=dict)
    curator: Table = field(default_factory=dict)
    """These two are defaults, under what a model was trained for."""
    has_tools: bool = False
    for_actor: Callable[[Engine, ActorSettings], Engine] = lambda engine, _: engine
    """The engine as this actor's harness meets it."""


def _absolute(path: str) -> str:
    return path and str(expand(path).absolute())


def _place_appworld(given: AppWorldSettings, _: str) -> Table:
    root = given.root or os.environ.get("APPWORLD_ROOT") or STARTER
    python = _absolute(given.python) if os.sep in given.python else given.python
    return {"root": root if root == STARTER else _absolute(root), "python": python}


def _place_swe(given: SweSettings, selection: str) -> Table:
    root = source_of(given.root, selection)
    return {"root": root, "images": _absolute(given.images), "visible": [*map(_absolute, given.visible)]}


def _place_own(given: EngineSettings, _: str) -> Table:
    """The root of MODULE:CLASS is the folder in which the module was first looked for."""
    place, _, member = given.world.rpartition(":")
    if place.endswith(".py"):
        return {"world": f"{locate(place).absolute()}:{member}", "root": ""}
    return {"root": given.root if Path(given.root).is_absolute() else str(Path.cwd())}


def _place_program(given: ProgramSettings, _: str) -> Table:
    """A program runs in the folder where its command was given."""
    is_placed = given.root and (given.stored_in("command") or not given.stored_in("root"))
    return {"root": _absolute(given.root) if is_placed else str(Path.cwd()), "tasks_file": _absolute(given.tasks_file)}


def appworld_tasks(settings: AppWorldSettings) -> AppWorldTasks:
    own_root = None if settings.root == STARTER else Root(Path(settings.root))
    interpreter = find_interpreter(settings.python)
    root = own_root or Root(starter_root(interpreter))
    if root.version and interpreter.data_version not in ("", root.version):
        raise BadInput(
            f"the data in {root.path} has version {root.version}, and AppWorld {interpreter.version} reads only "
            f"{interpreter.data_version}. Give the Python that the data came with as --appworld-python, or fetch the "
            "data for this one with `curator download`."
        )
    return AppWorldTasks(root, interpreter, settings)


_TOOL_ACTOR = {"prompt": "prompts/actor/tools_v1.txt"}
_TOOL_FORMATS = ["tools", "text", "shell_tool"]
WORLDS = {
    "appworld": WorldKind(
        _place_appworld,
        appworld_tasks,
        ["code"],
        "the agent had another engine: try --appworld-python, --set engine.random_seed=N (ACE uses 123) or "
        "--set engine.raise_on_extra_parameters=true (the default of AppWorld 0.2).",
        "APPWORLD_ROOT",
        curator=APPWORLD_PROMPTS,
    ),
    "swe": WorldKind(
        _place_swe,
        SweTasks,
        ["code", *SHELL_FORMATS],
        "that is harmless for times, paths and the order of files. If commands now fail, the agent had another "
        "image or a network, or more time than --step-timeout.",
        "CANOPY_CURATOR_SWE_TASKS",
        actor={"prompt": "prompts/actor/swe_v1.txt"},
        curator={key: f"prompts/swe/{role}_v1.txt" for role, key in PROMPT_KEYS.items()},
        for_actor=for_actor,
    ),
    "bfcl": WorldKind(
        lambda *_: {"root": ""},
        BfclTasks,
        _TOOL_FORMATS,
        "the logs are from another version of BFCL than the one that is run here.",
        actor=_TOOL_ACTOR | {"max_turns": MOST_STEPS},
        curator=GENERAL_PROMPTS,
        has_tools=True,
    ),
    OWN_WORLD: WorldKind(
        _place_own,
        OwnTasks,
        _TOOL_FORMATS,
        "the world does not answer as the agent's tools did. Compare the results above, and try `curator world check`.",
        actor=_TOOL_ACTOR,
        curator=GENERAL_PROMPTS,
        has_tools=True,
    ),
    PROGRAM: WorldKind(
        _place_program,
        ProgramTasks,
        ["tools", "text"],
        "the program does not repeat itself. Seed its random numbers, keep its state in CURATOR_SCRATCH, and leave "
        "durations and counters out of its prompts.",
        # The program decides how much of a result the model reads, and in the first place how long it goes on.
        actor=_TOOL_ACTOR | {"output_chars": MAX_OUTPUT_CHARS, "max_turns": 100},
        curator=GENERAL_PROMPTS,
        has_tools=True,
    ),
}
_PROGRAM_ON_A_SERVER = {"name": AS_NAMED, "max_tokens": 500_000}


def actor_defaults(engine: EngineSettings, actor: ActorSettings) -> Table:
    """In a world with tools, weights whose chat template has no <tool_call> tag write their calls as text."""
    kind = WORLDS[engine.kind]
    if not kind.has_tools:
        return kind.actor
    if engine.kind == PROGRAM and actor.url:
        return kind.actor | _PROGRAM_ON_A_SERVER | {"action_format": "tools"}
    has_weights = actor.name and not actor.url and not actor.name.startswith(OWN)
    native = not has_weights or OPENING_TAG in chat_template(find_weights(actor.name, actor.revision))
    return kind.actor | {"action_format": "tools" if native else "text"}


def place_engine(given: EngineSettings, selection: str = "") -> EngineSettings:
    """With paths that hold from any working directory. `selection` is the tasks that are asked for."""
    places = WORLDS[given.kind].place(given, selection) | {"memo": _absolute(given.memo)}
    return note_given(given.model_copy(update=places))


def find_tasks(settings: EngineSettings) -> TaskSet:
    require_given(settings)
    return WORLDS[settings.kind].load(settings)


def places_on_node(settings: EngineSettings) -> list[EngineSettings]:
    """The driver's paths, and then the node's own. A node that lacks the driver's Python takes the cache's."""
    own = os.environ.get(WORLDS[settings.kind].variable) if settings.root != STARTER else None
    roots = dict.fromkeys([settings.root, *([str(expand(own))] if own else [])])
    if isinstance(settings, AppWorldSettings) and not shutil.which(settings.python):
        settings = settings.model_copy(update={"python": ""})
    return [settings.model_copy(update={"root": root}).with_stored({}) for root in roots]


def _find_on_node(packed: str | None, settings: EngineSettings) -> TaskSet:
    unpack_live(settings.world, packed)
    return find_tasks(settings)


def spread_worlds(tasks: TaskSet, settings: EngineSettings) -> AbstractAsyncContextManager[ClusterEngine]:
    load = partial(_find_on_node, pack_live(settings.world))
    return open_cluster(tasks, NodeSetup(settings, tasks.facts(), places_on_node, load))


def open_worlds(tasks: TaskSet, settings: EngineSettings) -> AbstractAsyncContextManager[Engine]:
    """On this machine, or on the cluster that `engine.ray` names."""
    if settings.kind == PROGRAM and settings.ray not in ("", "local") and settings.outside != "separate":
        raise BadInput(
            "a program's episodes cannot take turns on a cluster. Leave out --ray, or give --outside separate."
        )
    return spread_worlds(tasks, settings) if settings.ray else tasks.open()


def lasting(settings: EngineSettings) -> Table:
    """What a run remembers. Not the cluster, which is gone sooner than the run: each command names its own."""
    return settings.model_dump(mode="json", exclude={"ray"})
