"""Playing and repairing from Python. The calls block, and work in a notebook too, where an event loop is running."""

import atexit
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal, TypeVar

from anyio.from_thread import start_blocking_portal

from curator.api.analysis import Place, RowList, StoredRun
from curator.commands.check import check_trajectories
from curator.commands.collect import collect_tasks
from curator.commands.imports import import_into_run
from curator.commands.repair import repair_failures
from curator.commands.repairer import RepairOrder
from curator.commands.replay import OWN_HINT, replay_repair
from curator.commands.report import write_report
from curator.curators.from_settings import CuratorModel, find_curator
from curator.curators.plugins import OWN, OwnCurator, own_name
from curator.curators.protocol import CuratorSettings
from curator.plan.choices import Choices
from curator.plan.resolver import RunSettings
from curator.plan.runs import RunPlan, plan_collection
from curator.repair.earlier import reused_in
from curator.repair.rows import ask
from curator.session.session import RunSession
from replay.files import expand
from replay.importers.batch import Imported
from replay.records import Check, Proposal, Repair, Row, Trajectory, Usage
from replay.store import run as store
from replay.store.usage_log import account
from replay.worlds.tools.world_class import name_of_world

T = TypeVar("T")
Outside = Literal["shared", "separate"]
_OPEN: dict[Path, "Workbench"] = {}


def import_logs(
    paths: Place | Iterable[Place],
    out: Place,
    *,
    task: str | None = None,
    world: str | type | None = None,
    outside: Outside | None = None,
    **actor: Any,
) -> Imported:
    """Bring episodes that were played elsewhere into a run, as `curator import` does.

    Args:
        paths: A log file or a folder of them, or several.
        out: The run. It is made if it does not exist.
        task: The task's id, for a log that does not name its own.
        world: The world that they were played in: a class, or what `--world` takes.
        outside: What `--outside` takes, for a world that reaches outside its process.
        **actor: `actor.*` settings, such as `name` or `code_rule`.

    Returns:
        An object with `added`, `known`, `fidelity`, `skipped` and `dropped_fields`.

    Example:
        ```python
        result = curator.import_logs("logs/my-agent", "runs/mine")
        print(result.added, result.skipped)
        ```
    """
    sources = [paths] if isinstance(paths, str | os.PathLike) else paths
    chosen = choices_of({"actor": actor}, world, outside)
    return import_into_run(chosen, [expand(Path(path)) for path in sources], expand(Path(out)), task)


def load_curator(name: Place, url: str | None = None, **settings: Any) -> CuratorModel:
    """Name a curator, for `Workbench.propose` and `Workbench.repair`. Its weights are loaded when it is first asked.

    Unless it was trained for a prompt or is given one, it gets that of the world in which it is used.

    Args:
        name: An adapter or a chat model: a folder, a hub id, or a model of the server at `url`.
        url: An OpenAI-compatible server.
        **settings: `curator.*` settings.

    Example:
        ```python
        critic = curator.load_curator("Qwen/Qwen3-8B", "http://localhost:8000/v1", turn_tokens=2048)
        ```
    """
    return find_curator(Choices.of_call(None, {"name": str(name), "url": url}, settings).read(CuratorSettings), {})


def open_run(
    folder: Place,
    *,
    actor: object = None,
    actor_url: str | None = None,
    world: str | type | None = None,
    agent: str | None = None,
    tasks_file: Place | None = None,
    outside: Outside | None = None,
    appworld_root: Place | None = None,
    ray: str | None = None,
    other_actor: bool = False,
    settings: Mapping[str, object] | None = None,
) -> "Workbench":
    """Open a run to play and repair in. It is locked until it is closed. Only to read one, use `read_run`.

    Args:
        folder: The run. It is made if it does not exist.
        actor: A model's name, or an object with a method `reply`. By default, the run's own.
        actor_url: An OpenAI-compatible server that has the model.
        world: A class, or what `--world` takes. By default, the run's own.
        agent: The command of an agent program, in place of a world.
        tasks_file: The tasks of that program.
        outside: What `--outside` takes, for a world that reaches outside its process. The run remembers it.
        appworld_root: The folder of AppWorld's tasks.
        ray: "local", or the address of a Ray cluster that is to run the worlds.
        other_actor: Allow imported episodes to be replayed by another model than theirs.
        settings: Any others, by their dotted keys, such as `{"actor.max_turns": 20}`.

    Example:
        ```python
        with curator.open_run("runs/dev") as run:
            run.collect("dev")
        ```
    """
    name, own = actor_named(actor)
    flags = {"actor.name": name, "actor.url": actor_url, "engine.root": appworld_root and str(appworld_root)}
    flags |= {"agent.command": agent, "agent.tasks_file": tasks_file and str(tasks_file)}
    chosen = choices_of(settings, world, outside, **flags, **{"engine.ray": ray})
    chosen.read(RunSettings)
    return Workbench(expand(Path(folder)), chosen, own, other_actor)


class Workbench(StoredRun):
    """A run that `open_run` has opened for writing. It has all the methods of `StoredRun` too.

    The engine and the models start on first use, and stay until it is closed.

    Example:
        ```python
        with curator.open_run("runs/dev") as run:
            run.collect("dev")
            run.repair(curator.load_curator("adapters/step2_supervision/joint_sft"))
        ```
    """

    def __init__(self, folder: Path, chosen: Choices, own: object, other_actor: bool) -> None:
        # A notebook's cell is run again without closing what it opened.
        if earlier := _OPEN.get(place := folder.resolve()):
            earlier.close()
        with ExitStack() as stack:
            self._run = stack.enter_context(store.write_run(folder))
            self._plan, self._session = RunPlan(self._run, chosen, own, other_actor), RunSession(self._run)
            self._meter = self._session.meter(self._plan.shared)
            stack.callback(account, self._run, self._meter)
            self._portal = stack.enter_context(start_blocking_portal())
            stack.callback(self._portal.call, self._session.aclose)
            _OPEN[place] = self
            stack.callback(_OPEN.pop, place)
            atexit.register(self._abandon)
            stack.callback(atexit.unregister, self._abandon)
            self._stack: ExitStack | None = stack.pop_all()

    def close(self) -> None:
        """Stop the engine and the models, and unlock the run. The end of a `with` block does this.

        Example:
            ```python
            run.close()
            ```
        """
        stack, self._stack = self._stack, None
        if stack:
            stack.close()

    def _abandon(self) -> None:
        """Left to the garbage collector, closing would wait for ever on a thread that has gone by then."""
        self._meter.budget = 0  # An exiting interpreter can make no more requests, not even to test seeds.
        self.close()

    @property
    def usage(self) -> dict[str, Usage]:
        """What the actor and the curators have been asked since the run was opened.

        Example:
            ```python
            print(run.usage["actor"].tokens)
            ```
        """
        return self._session.usage

    @property
    def reused(self) -> dict[str, int]:
        """How many stored trajectories, proposals, branches and rows have stood in for new work since it was opened.

        Example:
            ```python
            print(run.reused["branches"])
            ```
        """
        return reused_in(self._run)

    def collect(self, tasks: str | Iterable[str], episodes: int = 1) -> list[Trajectory]:
        """Play tasks and keep the trajectories, as `curator collect` does. Those that the run has are not played again.

        Args:
            tasks: A split, or the ids of tasks.
            episodes: How often each is played.

        Example:
            ```python
            played = run.collect("dev", episodes=2)
            ```
        """
        self._require_open()
        folder, selection = self._run.folder, tasks if isinstance(tasks, str) else ",".join(tasks)
        plan = plan_collection(folder, self._plan.chosen, selection, self._plan.own)
        played = self._call(collect_tasks, plan, self._session, folder, selection, episodes)
        return [self._run.find(name) for name in played.ids]

    def check(self) -> list[Check]:
        """Run each trajectory's actions again with no model, as `curator check` does.

        Example:
            ```python
            doubtful = [check.trajectory_id for check in run.check() if check.status == "diverges"]
            ```
        """
        self._require_open()
        return self._call(check_trajectories, self._plan, self._session)

    def propose(self, curator: object, trajectory: Trajectory | str, draw: int = 0) -> Proposal:
        """Ask a curator for one repair, which is neither replayed nor stored. It needs no actor and no task data.

        Args:
            curator: What `load_curator` gave, or an object with a method `propose`.
            trajectory: A failure, or its id.
            draw: Which sample to take, from a curator that samples.

        Example:
            ```python
            print(run.propose(critic, run.failures()[0]).repair)
            ```
        """
        self._require_open()
        found = self._run.find(trajectory) if isinstance(trajectory, str) else trajectory
        model = self._plan.curator(as_model(curator))

        async def propose() -> Proposal:
            async with self._session.curator(model) as opened:
                return await ask(opened, found, draw, self._meter)

        return self._call(propose)

    def replay(self, trajectory: Trajectory | str, repair: Repair | Proposal, system: str = OWN_HINT) -> Row:
        """Replay a repair with and without its hint, and store the row, as `curator replay` does.

        Args:
            trajectory: A failure, or its id.
            repair: A `Repair`, or a `Proposal`. An invalid proposal gives an invalid row.
            system: The name that the row goes under.

        Example:
            ```python
            row = run.replay(run.failures()[0], curator.Repair(step_id=1, repair_hint="Read every page."))
            ```
        """
        self._require_open()
        which = trajectory if isinstance(trajectory, str) else trajectory.id
        proposal = repair if isinstance(repair, Proposal) else Proposal(raw=repair.repair_hint, repair=repair)
        return self._call(replay_repair, self._plan, self._session, which, proposal, system)

    def repair(
        self, curator: object, *, candidates: int = 1, limit: int | None = None, system: str | None = None
    ) -> list[Row]:
        """Have a curator propose a repair for each failure, and replay it, as `curator repair` does.

        Args:
            curator: What `load_curator` gave, or an object with a method `propose`.
            candidates: How many repairs to try for each failure. Replay picks the best.
            limit: Only this many failures.
            system: The name that the rows go under. By default, the curator's.

        Returns:
            All the rows of that system, those from earlier calls included.

        Example:
            ```python
            rows = run.repair(critic, candidates=4, limit=10)
            ```
        """
        self._require_open()
        order = RepairOrder((), limit, system, candidates, as_model(curator))
        done = self._call(repair_failures, self._plan, self._session, order)
        if done.spent:
            raise done.spent
        return RowList(row for row in self.rows() if row.system == done.system.name)

    def report(self) -> Path:
        """Write report.html, and give its path.

        The engine and the models are stopped first, since a server's seeds are tested then.

        Example:
            ```python
            print(run.report())
            ```
        """
        self._require_open()
        self._call(self._session.aclose)
        account(self._run, self._meter)
        return write_report(self._run)

    @property
    def _closed(self) -> bool:
        return self._stack is None

    def _call(self, work: Callable[..., Awaitable[T]], *arguments: object) -> T:
        """An interrupt, such as a notebook's, stops the work too."""
        future = self._portal.start_task_soon(work, *arguments)
        try:
            return future.result()
        finally:
            future.cancel()


def actor_named(actor: object) -> tuple[str | None, object]:
    """Its name, and the actor itself if it is an object."""
    if actor is None or isinstance(actor, str | os.PathLike):
        return (str(actor) if actor else None), None
    return OWN + own_name(actor), actor


def choices_of(
    settings: Mapping[str, object] | None,
    world: str | type | None = None,
    outside: Outside | None = None,
    config: Place | None = None,
    /,
    **flags: object,
) -> Choices:
    flags |= {"engine.world": world and name_of_world(world), "engine.outside": outside}
    return Choices.of_call(expand(Path(config)) if config else None, flags, settings)


def as_model(curator: object) -> CuratorModel | OwnCurator:
    return curator if isinstance(curator, CuratorModel) else OwnCurator(curator)
