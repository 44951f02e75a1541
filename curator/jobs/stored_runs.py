"""From a run that has trajectories to the actor and the engine that replay them."""

import logging
from collections.abc import Collection, Iterable, Sequence

from curator.curators.plugins import OWN
from curator.jobs.actor_setup import ActorSetup
from curator.jobs.resolver import RunSettings, record_of, resolve, run_curator, run_engine, to_continue
from curator.jobs.worlds import STARTER, WORLDS, find_tasks, lasting, open_worlds
from replay.actions.shell import SHELL_FORMATS
from replay.branching.replayer import refuse_test_hints
from replay.cluster.address import check_address
from replay.endpoints.token_budget import Meter
from replay.errors import BadInput
from replay.files import digest, portable_path
from replay.importers.formats import mini_swe_agent, swe_agent
from replay.importers.reproduction import check_all, not_replayable
from replay.limits import MAX_HINT_CHARS
from replay.progress import Progress
from replay.protocols import TaskSet
from replay.records import Trajectory
from replay.settings.engines import EngineSettings, SweSettings
from replay.settings.layers import Layers, Source
from replay.store.run import Run
from replay.worlds.appworld.root import TEST_SPLITS
from replay.worlds.footprint import Ledger, has_judged, require_same_inputs

log = logging.getLogger(__name__)


def has_swe_logs(run: Run) -> bool:
    """Whether all of an imported run's agents go on in the SWE world."""
    formats = {agent.settings.get("action_format") for agent in run.header.agents.values()}
    return bool(formats) and formats <= set(SHELL_FORMATS)


def with_logs_world(run: Run, chosen: Layers) -> Layers:
    """Logs of mini-swe-agent imply the SWE world. A run remembers that only with the file of its tasks."""
    return chosen.add(Source.WORLD, {"engine": {"world": "swe"}}) if has_swe_logs(run) else chosen


def lacks_swe_tasks(run: Run, chosen: Layers) -> bool:
    given = chosen.read(RunSettings).engine
    return bool(run.header.agents) and given.kind == "swe" and not given.root and "engine" not in run.header.settings


def known_engine(run: Run, chosen: Layers) -> EngineSettings:
    """For work that starts no world, and so needs no tasks."""
    return chosen.read(RunSettings).engine if lacks_swe_tasks(run, chosen) else run_engine(run, chosen)


def curator_layers(run: Run, chosen: Layers) -> Layers:
    """The run's curator. For imported logs, its prompts follow what the agent did, whatever world is named."""
    engine = known_engine(run, chosen)
    if run.header.agents and not WORLDS[engine.kind].has_tools:
        if any(trajectory.calls_tools for trajectory in run.trajectories):
            engine = EngineSettings(world="logs:World")
        elif any(t.origin and t.origin.kind in (mini_swe_agent.KIND, swe_agent.KIND) for t in run.trajectories):
            engine = SweSettings()
    return run_curator(run, chosen, engine)


def _require_world(settings: EngineSettings, trajectories: Iterable[Trajectory]) -> None:
    """Before AppWorld, the default, is set up for logs that are not its own."""
    if settings.kind == "appworld" and {t.calls_tools for t in trajectories if t.replayable} == {True}:
        raise BadInput(
            "these trajectories call tools, and no world is named. Give the agent's world as --world, such as "
            "FILE.py:CLASS. Without one, `curator repair --no-replay` can still propose repairs."
        )


def continue_run(
    run: Run,
    chosen: Layers,
    actor: str | None = None,
    other_actor: bool = False,
    own: object = None,
    meter: Meter | None = None,
) -> tuple[ActorSetup, RunSettings]:
    """For a command that replays trajectories of the run."""
    name, layers = to_continue(run, with_logs_world(run, chosen), actor)
    agent = run.header.agents.get(name or "")
    given = layers.read(RunSettings).actor.name
    if agent and not given:
        whose = f"{agent.model} made it" if agent.model else "its logs do not name the model"
        raise BadInput(
            f"{run.folder} is imported, so it has no default actor: {whose}. "
            "Give --actor, with --actor-url for a server."
        )
    if agent and name not in run.judged_actors() and not other_actor and not _same_model(agent.model, given):
        raise BadInput(
            f"these trajectories were made by {agent.model}, not by {given}. "
            "Give that as --actor, or add --other-actor to replay them with another model."
        )
    settings = resolve(RunSettings, layers)
    _require_world(settings.engine, (t for t in run.trajectories if agent and t.actor == name))
    setup = ActorSetup(settings, name, own, meter)
    if agent:
        _require_tasks(setup.tasks, settings.engine, [t for t in run.trajectories if t.actor == name])
    setup.bind(run)
    if agent:
        _remember_engine(run, settings.engine)
        made = f"were made by {agent.model}" if agent.model else "do not name their model"
        text = f"The trajectories of {name!r} {made}. Their branches are played by {given}."
        run.note(f"actor {name}", None if agent.model and _same_model(agent.model, given) else text)
    return setup, settings


def actors_to_replay(run: Run, chosen: Layers, other_actor: bool) -> list[str | None]:
    """An imported run can hold several agents. These are the ones that the chosen actor may stand for."""
    agents, judged, given = run.header.agents, run.judged_actors(), chosen.read(RunSettings).actor.name

    def fits(name: str) -> bool:
        if name in judged:
            played = record_of(run, name)[1].read(RunSettings).actor.name
            return not given or played in (given, portable_path(given))
        return bool(given) and (other_actor or _same_model(agents[name].model, given))

    present = sorted({t.actor for t in run.trajectories if t.origin and t.replayable})
    if agents and not present:
        raise BadInput(
            f"no trajectory of {run.folder} is replayable, so give --no-replay. See: curator check {run.folder}"
        )
    fitting: list[str | None] = [name for name in present if fits(name)]
    if fitting and len(fitting) < len(present):
        left = ", ".join(name for name in present if name not in fitting)
        log.warning("The trajectories of %s are left out. Run the command again with their model as --actor.", left)
    return fitting or [*present[:1]] or [None]


def _same_model(recorded: str | None, given: str) -> bool:
    """A log may have a provider in front of the name, as in hosted_vllm/Qwen/Qwen3-8B."""
    ours, theirs = (f"/{name.removeprefix(OWN).strip('/').lower()}" for name in (given, recorded or given))
    return ours.endswith(theirs) or theirs.endswith(ours)


def _require_tasks(tasks: TaskSet, settings: EngineSettings, trajectories: Sequence[Trajectory]) -> None:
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


def _remember_engine(run: Run, settings: EngineSettings) -> None:
    run.update(settings=run.header.settings | {"engine": lasting(settings)})


async def check_run(
    run: Run, settings: EngineSettings, ids: Sequence[str], concurrency: int, progress: Progress
) -> None:
    """The engine is started only if some trajectory has not been checked with it."""
    check_address(settings.ray)
    if ids and not any(run.find(name).replayable for name in ids):
        for name in ids:
            run.checks.put(not_replayable(run.find(name), ""))
        return
    _require_world(settings, map(run.find, ids))
    tasks = find_tasks(settings)
    identity, own = digest(facts := tasks.facts())[:16], str(facts.get("engine.version", "")).rpartition(" ")[2]
    if run.header.agents:
        _require_tasks(tasks, settings, [run.find(name) for name in ids])
        _remember_engine(run, settings)
    if not (judged := has_judged(run)):
        require_same_inputs(run, settings, identity)
    ledger = Ledger(run.folder, settings)
    ledger.require_permission()
    if ledger.changed():
        identity = ""  # Such a check holds for this command alone.
    due = []
    for name in ids:
        check = run.checks.get(name)
        holds = bool(identity and check and check.engine == identity and check.status != "quarantined")
        run.count("checks", name, reused=holds)
        due += [] if holds else [name]
    if not due:
        return
    origins = (run.find(name).origin for name in due)
    recorded = {origin.engine_version for origin in origins if origin and origin.engine_version}
    if others := sorted(version for version in recorded if version.split(".")[:3] != own.split(".")[:3]):
        log.warning(
            "These logs are from AppWorld %s, and this is %s. --appworld-python names another.",
            others[0],
            own,
        )
    async with open_worlds(tasks, settings) as engine:
        entered = engine if judged else ledger.around(engine)
        await check_all(run, entered, identity, due, concurrency, progress, shell=settings.kind == "swe")


def find_playable(run: Run, which: str) -> Trajectory:
    trajectory = run.find(which)
    if not trajectory.steps:
        raise BadInput(f"{trajectory.id} has no step to go back to: {trajectory.fault or 'it ended before its first'}")
    if trajectory.origin and not trajectory.replayable:
        raise BadInput(f"{trajectory.id} is not replayable: {trajectory.origin.reason}")
    if trajectory.origin and any(
        not trajectory.steps[i].output for i in trajectory.origin.missing_outputs if i < len(trajectory.steps) - 1
    ):
        raise BadInput(f"the log of {trajectory.id} lacks outputs. Fill them in with: curator check {run.folder}")
    return trajectory


def check_step(run: Run, trajectory: Trajectory, which: str, step: int) -> None:
    if not 0 <= step < len(trajectory.steps):
        raise BadInput(
            f"step {step} is out of range: {which} has steps 0 to {len(trajectory.steps) - 1}. "
            f"See them with: curator show {run.folder} --id {which}"
        )


def check_hint(hint: str) -> None:
    if not hint.strip():
        raise BadInput("the hint is empty. Say what the actor should do differently.")
    if len(hint) > MAX_HINT_CHARS:
        raise BadInput(f"the hint has {len(hint)} characters, and the limit is {MAX_HINT_CHARS}")
    if hint.encode(errors="replace").decode() != hint:
        raise BadInput("the hint is not valid UTF-8")
