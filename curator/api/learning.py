"""Making an agent better from Python. The calls block, and work in a notebook too."""

import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from anyio.from_thread import start_blocking_portal

from curator.api.analysis import Place
from curator.api.workbench import Outside, actor_named, as_model, choices_of
from curator.commands import actor as actor_commands
from curator.commands import lessons as lesson_commands
from curator.commands import proven
from curator.commands.proven import Conversations, sieve_of
from curator.curators.from_settings import CuratorModel
from curator.plan.configs import plan_canopy, plan_side
from curator.plan.runs import RunPlan
from curator.repair.proven import Admission
from curator.session.session import Session
from curator.training.datasets import Kind, Origin
from replay.branching.lessons import LessonPlace
from replay.files import expand
from replay.store.run import read_run

T = TypeVar("T")
Settings = Mapping[str, object] | None


def make_dataset(
    run: Place,
    kind: Kind = "sft",
    *,
    per_step: bool = False,
    origin: Origin = "repairs",
    systems: str | Iterable[str] = (),
    include_leaks: bool = False,
    include_held_out: bool = False,
    settings: Settings = None,
) -> list[dict[str, Any]]:
    """Give the rows that `curator dataset` writes: proven repairs, without their hints, as TRL's trainers read them.

    Args:
        run: The folder of a run that has been repaired.
        kind: "sft" for conversations that passed, or "preferences" for each against one that failed.
        per_step: One reply to a row.
        origin: "repairs", the "passes" that needed no help, or "both".
        systems: Only the repairs of these systems.
        include_leaks: Also repairs whose hint gives the answer away.
        include_held_out: Also tasks that are held out, or are for validation.
        settings: Any others, by their dotted keys.

    Example:
        ```python
        rows = curator.make_dataset("runs/fit", "preferences")
        print(rows[0]["chosen"])
        ```
    """
    admission = Admission(include_leaks, include_held_out, _listed(systems))
    with read_run(expand(Path(run))) as opened:
        found = Conversations(*sieve_of(RunPlan(opened, choices_of(settings)), admission), origin)
        return list(found.rows(kind, per_step=per_step))


def distil_actor(
    runs: Place | Iterable[Place],
    out: Place,
    *,
    actor: Place | None = None,
    origin: Origin = "repairs",
    systems: str | Iterable[str] = (),
    include_leaks: bool = False,
    include_held_out: bool = False,
    settings: Settings = None,
) -> Path:
    """Train an actor on its proven repairs, as `curator actor distil` does, and give the folder of the result.

    Args:
        runs: The folders of runs that have been repaired.
        out: The training folder. Calling again continues it.
        actor: The weights to start from. By default, those that played the first run.
        origin: "repairs", the "passes" that needed no help, or "both".
        systems: Only the repairs of these systems.
        include_leaks: Also repairs whose hint gives the answer away.
        include_held_out: Also tasks that are held out, or are for validation.
        settings: Any others, by their dotted keys, such as `{"distil.epochs": 2}`.

    Example:
        ```python
        better = curator.distil_actor("runs/fit", "runs/distilled")
        ```
    """
    chosen = choices_of(settings, **{"out": str(expand(Path(out))), "actor.name": actor and str(actor)})
    folders = [expand(Path(folder)) for folder in _listed(runs)]
    admission = Admission(include_leaks, include_held_out, _listed(systems))
    return _block(proven.distil_actor, chosen, Session(), folders, admission, origin).final


def learn_lessons(
    run: Place,
    out: Place,
    *,
    actor: object = None,
    tasks: str | Iterable[str] = (),
    episodes: int = lesson_commands.LessonOptions.episodes,
    candidates: int = lesson_commands.LessonOptions.candidates,
    also_try: str | Iterable[str] = (),
    place: LessonPlace | None = None,
    curator: CuratorModel | None = None,
    systems: str | Iterable[str] = (),
    include_held_out: bool = False,
    outside: Outside | None = None,
    settings: Settings = None,
) -> dict[str, Any]:
    """Write the lessons that help to a file, and give the figures that `curator lessons --json` prints.

    Args:
        run: The folder of a run that has been repaired.
        out: The file. Give it to an actor as the setting `actor.lessons`.
        actor: The object that played the run, if one did.
        tasks: A split or the ids of tasks, to try the lessons on. They need eight scenarios or more.
        episodes: Pairs of episodes for each task and lesson.
        candidates: How many lessons to draft.
        also_try: Lessons of your own.
        place: "system" for the system prompt, or "task" for the user's message. By default, as `--place` has it.
        curator: A chat model from `load_curator`, which writes general rules. By default, the run's curator.
        systems: Only the hints of these systems.
        include_held_out: Also hints from held-out tasks. No lesson is tried on those.
        outside: What `--outside` takes, for a world that reaches outside its process.
        settings: Any others, by their dotted keys.

    Example:
        ```python
        print(curator.learn_lessons("runs/fit", "lessons.json")["paste"])
        ```
    """
    name, own = actor_named(actor)
    chosen = choices_of(settings, None, outside, **{"actor.name": name})
    given = map(lesson_commands.own_lesson, _listed(also_try))
    admission = Admission(False, include_held_out, _listed(systems))
    selection = ",".join(_listed(tasks))
    options = lesson_commands.LessonOptions(selection, episodes, candidates, [*given], admission, place, curator)
    with read_run(expand(Path(run))) as opened:
        plan = RunPlan(opened, chosen, own)
        return _block(lesson_commands.learn_lessons, plan, Session(), expand(Path(out)), options).model_dump()


def compare_actors(
    a: object,
    b: object = None,
    *,
    lessons: Place | None = None,
    world: str | type | None = None,
    tasks: str | Iterable[str] = (),
    episodes: int = 4,
    out: Place | None = None,
    outside: Outside | None = None,
    settings: Settings = None,
) -> dict[str, Any]:
    """Play two actors on the same tasks and seeds, and give the figures that `curator actor compare --json` prints.

    Args:
        a: A model's name, or an object with a method `reply`.
        b: Another. By default `a`, which is then compared without and with `lessons`.
        lessons: A file of lessons, for `b` alone.
        world: A class, or what `--world` takes.
        tasks: A split, or the ids of tasks. By default `dev`, or all tasks if there is no such split.
        episodes: How often each actor plays each task.
        out: Where the episodes are kept. Naming it again reuses them. By default, a new folder under runs/.
        outside: What `--outside` takes, for a world that reaches outside its process.
        settings: Any others, by their dotted keys, such as `{"actor.url": "http://localhost:8000/v1"}`.

    Example:
        ```python
        print(curator.compare_actors("adapters/actor", "runs/distilled")["difference"])
        ```
    """
    (first, own_first), (second, own_second) = map(actor_named, (a, a if b is None else b))
    chosen, selection = choices_of(settings, world, outside), ",".join(_listed(tasks))
    sides = [
        plan_side(chosen, selection, first or "", own=own_first),
        plan_side(chosen, selection, second or "", lessons=str(lessons) if lessons else None, own=own_second),
    ]
    folder = expand(Path(out)) if out else None
    return _block(actor_commands.compare_actors, sides, Session(), folder, selection, episodes)[0]


def train_actor(
    config: Place | None = None,
    *,
    out: Place | None = None,
    world: str | type | None = None,
    guide: object = None,
    outside: Outside | None = None,
    settings: Settings = None,
) -> Path:
    """Train an actor by RL, as `curator actor train` does, and give the folder of the result.

    Args:
        config: A config file. Without one, `settings` say everything.
        out: The training folder, beside whose result `metrics.jsonl` lies. Calling again continues it.
        world: A class, or what `--world` takes.
        guide: A curator for the groups that all fail: what `load_curator` gave, or an object with a method `propose`.
        outside: What `--outside` takes, for a world that reaches outside its process.
        settings: Any others, by their dotted keys, such as `{"guide.branches": 4}`.

    Example:
        ```python
        better = curator.train_actor("configs/starter/guided.toml", out="runs/guided")
        ```
    """
    chosen = choices_of(settings, world, outside, config, out=out and str(expand(Path(out))))
    plan = plan_canopy(chosen if guide is None else chosen.or_else({"guide": {}}))
    _block(actor_commands.train_actor, plan, Session(), None if guide is None else as_model(guide))
    return Path(plan.settings.out, "final")


def _listed(values: Place | Iterable[Place]) -> list[str]:
    return list(map(str, [values] if isinstance(values, str | os.PathLike) else values))


def _block(work: Callable[..., Awaitable[T]], *arguments: object) -> T:
    """A notebook's own event loop is running, so this one gets a thread. An interrupt stops the work too."""
    with start_blocking_portal() as portal:
        return portal.call(work, *arguments)
