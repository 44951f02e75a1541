"""What must hold before the trajectories of a run are replayed."""

from collections.abc import Collection, Iterable, Sequence

from pydantic import JsonValue

from curator.plan.runs import RunPlan, same_model
from curator.session.actor_setup import ActorSetup
from curator.worlds import STARTER, lasting
from replay.branching.replayer import refuse_test_hints
from replay.errors import BadInput
from replay.limits import MAX_HINT_CHARS
from replay.protocols import TaskSet
from replay.records import Trajectory
from replay.settings.engines import EngineSettings
from replay.settings.loader import merge
from replay.store.run import ActorEntry, Run
from replay.worlds.appworld.root import TEST_SPLITS


def bound_setup(plan: RunPlan, name: str | None) -> ActorSetup:
    """The actor that replays the trajectories of `name`, accepted by the run."""
    run, actor = plan.run, plan.actor(name)
    engine, given = actor.settings.engine, actor.settings.actor.name
    agent = run.header.agents.get(actor.name or "")
    logged = [trajectory for trajectory in run.trajectories if trajectory.actor == actor.name] if agent else []
    require_world(engine, logged)
    setup = ActorSetup(actor)
    require_tasks(setup.tasks, engine, logged)
    setup.bind(run)
    if agent:
        remember_engine(run, engine)
        made = f"were made by {agent.model}" if agent.model else "do not name their model"
        text = f"The trajectories of {setup.name!r} {made}. Their branches are played by {given}."
        run.note(f"actor {setup.name}", None if agent.model and same_model(agent.model, given) else text)
    return setup


def require_world(settings: EngineSettings, trajectories: Iterable[Trajectory]) -> None:
    """Before AppWorld, the default, is set up for logs that are not its own."""
    if settings.kind == "appworld" and {t.calls_tools for t in trajectories if t.replayable} == {True}:
        raise BadInput(
            "these trajectories call tools, and no world is named. Give the agent's world as --world, such as "
            "FILE.py:CLASS. Without one, `curator repair --no-replay` can still propose repairs."
        )


def require_tasks(tasks: TaskSet, settings: EngineSettings, trajectories: Sequence[Trajectory]) -> None:
    wanted = {trajectory.task_id for trajectory in trajectories if trajectory.replayable}
    if wanted and not wanted & tasks.task_ids():
        known = "the starter tasks" if settings.root == STARTER else f"those of {settings.root or settings.world}"
        advice = "Give --appworld-root; `curator download DIR` fetches the official tasks."
        if settings.kind != "appworld" or any(trajectory.calls_tools for trajectory in trajectories):
            advice = "Give the agent's world as --world."
        if settings.kind == "swe":
            advice = "Give the file that has them as --tasks."
        raise BadInput(
            f"these trajectories' tasks, such as {min(wanted)}, are not among {known}. {advice} Without them, "
            "`curator repair --no-replay` can still propose repairs."
        )


def require_replayable(setup: ActorSetup, trajectories: Iterable[Trajectory], *, hinted: bool = True) -> None:
    if hinted and not setup.settings.engine.allow_test_hints:
        refuse_tests(trajectories, setup.tasks.test_tasks)
    setup.warn_if_greedy()


def refuse_tests(trajectories: Iterable[Trajectory], test_tasks: Collection[str]) -> None:
    refuse_test_hints(
        {t.task_id for t in trajectories if t.task_id in test_tasks or (t.origin and t.origin.split in TEST_SPLITS)}
    )


def remember_engine(run: Run, settings: EngineSettings) -> None:
    run.update(settings=run.header.settings | {"engine": lasting(settings)})


def with_outside(entry: ActorEntry, outside: JsonValue) -> ActorEntry:
    return entry.model_copy(update={"settings": merge(entry.settings, {"engine": {"outside": outside}})})


def check_hint(hint: str) -> None:
    if not hint.strip():
        raise BadInput("the hint is empty. Say what the actor should do differently.")
    if len(hint) > MAX_HINT_CHARS:
        raise BadInput(f"the hint has {len(hint)} characters, and the limit is {MAX_HINT_CHARS}")
    if hint.encode(errors="replace").decode() != hint:
        raise BadInput("the hint is not valid UTF-8")
