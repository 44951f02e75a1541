"""Playing and repairing from Python. The calls block, and work in a notebook too, where an event loop is running."""

import atexit
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, ExitStack
from pathlib import Path
from typing import Any, Literal, TypeVar

from anyio.from_thread import start_blocking_portal

from curator.api.analysis import Place, RowList, StoredRun
from curator.curators.from_settings import CuratorModel, find_curator
from curator.curators.plugins import OWN, OwnCurator, is_nameless, own_name
from curator.curators.protocol import Curator
from curator.jobs.actor_setup import ActorSetup, setup_for
from curator.jobs.imports import import_into_run
from curator.jobs.repairer import OWN_HINT, Repairer, ReplayOptions, Selection, check_own_system
from curator.jobs.resolver import RunSettings, run_engine, shared_settings
from curator.jobs.stored_runs import check_hint, check_run, check_step, find_playable, require_replayable
from curator.repair.earlier import reused_in, set_aside_actor
from curator.repair.rows import System, ask, make_row, replay_all
from curator.report.page import write_page
from replay.branching.replayer import Replayer
from replay.endpoints.token_budget import Meter
from replay.errors import BadInput
from replay.files import digest, expand
from replay.importers.trajectories import Imported
from replay.progress import Progress
from replay.records import Check, Proposal, Repair, Row, Trajectory, Usage
from replay.settings.layers import Layers, Source
from replay.settings.loader import nest
from replay.store import run as store
from replay.store.usage_log import account
from replay.worlds.outside import collecting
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
    given = {"actor": actor, "engine.world": world and name_of_world(world), "engine.outside": outside}
    chosen = Layers().add(Source.SET, nest(given), "settings")
    return import_into_run([expand(Path(path)) for path in sources], expand(Path(out)), chosen, task)


def load_curator(name: Place, url: str | None = None, **settings: Any) -> CuratorModel:
    """Name a curator, for `Workbench.propose` and `Workbench.repair`. Its weights are loaded when it is first asked.

    Args:
        name: An adapter or a chat model: a folder, a hub id, or a model of the server at `url`.
        url: An OpenAI-compatible server.
        **settings: `curator.*` settings.

    Example:
        ```python
        critic = curator.load_curator("Qwen/Qwen3-8B", "http://localhost:8000/v1", turn_tokens=2048)
        ```
    """
    return find_curator(Layers().add(Source.FLAG, nest({"name": str(name), "url": url})).add(Source.SET, settings))


def open_run(
    folder: Place,
    *,
    actor: object = None,
    actor_url: str | None = None,
    world: str | type | None = None,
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
    chosen = layers_of(settings, world, **flags, **{"engine.ray": ray, "engine.outside": outside})
    return Workbench(
        expand(Path(folder)), ReplayOptions(chosen, Meter(chosen.read(RunSettings).token_budget), other_actor, own)
    )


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

    def __init__(self, folder: Path, options: ReplayOptions) -> None:
        self._options = options
        self._replayers, self._curators = dict[str, tuple[ActorSetup, Replayer]](), dict[object, Curator]()
        # A notebook's cell is run again without closing what it opened.
        if earlier := _OPEN.get(place := folder.resolve()):
            earlier.close()
        with ExitStack() as stack:
            self._run = stack.enter_context(store.write_run(folder))
            # What a nameless actor finds in the run may be another object's.
            self._stale_episodes = set(self._run.judged_actors() if is_nameless(options.own) else ())
            self._stale_branches = set(self._stale_episodes)
            stack.callback(account, self._run, options.meter)
            self._portal = stack.enter_context(start_blocking_portal())
            self._started = stack.enter_context(ExitStack())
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
        self._options.meter.budget = 0  # An exiting interpreter can make no more requests, not even to test seeds.
        self.close()

    @property
    def usage(self) -> dict[str, Usage]:
        """What the actor and the curators have been asked since the run was opened.

        Example:
            ```python
            print(run.usage["actor"].tokens)
            ```
        """
        return dict(self._options.meter.usage)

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
        selection = tasks if isinstance(tasks, str) else ",".join(tasks)
        options = self._options
        setup, _ = setup_for(self._run.folder, RunSettings, options.chosen, own=options.own, tasks=selection)
        task_ids = setup.tasks.select(selection)
        setup.meter = self._options.meter
        setup.bind(self._run)
        if setup.name in self._stale_episodes:
            set_aside_actor(self._run, setup.name, trajectories=True)
            self._stale_episodes.remove(setup.name)
        with collecting():
            ids = self._call(self._replayer(setup).collect, task_ids, episodes, Progress())
        return [self._run.find(name) for name in ids]

    def check(self) -> list[Check]:
        """Run each trajectory's actions again with no model, as `curator check` does.

        Example:
            ```python
            doubtful = [check.trajectory_id for check in run.check() if check.status == "diverges"]
            ```
        """
        ids = [trajectory.id for trajectory in self.trajectories() if not trajectory.fault]
        engine = run_engine(self._run, self._options.chosen)
        self._call(check_run, self._run, engine, ids, self._settings.concurrency, Progress())
        return [check for check in map(self._run.checks.get, ids) if check]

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
        return self._call(ask, self._curator(as_model(curator)), found, draw, self._options.meter)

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
        run, which = self._run, trajectory if isinstance(trajectory, str) else trajectory.id
        found = find_playable(run, which)
        proposal = repair if isinstance(repair, Proposal) else Proposal(raw=repair.repair_hint, repair=repair)
        check_own_system(run, system)
        if proposal.repair:
            check_hint(proposal.repair.repair_hint)
            check_step(run, found, which, proposal.repair.step_id)
        setup = (
            self._replayers[found.actor][0] if found.actor in self._replayers else self._options.setup(run, found.actor)
        )
        require_replayable(setup, [found])
        row = self._call(make_row, self._replayer(setup), System(system), found, proposal, self._settings.seeds)
        if found.failed:
            run.rows.put(row)
        return row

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
        if candidates < 1:
            raise BadInput(f"candidates must be at least 1, not {candidates}")
        run, options, progress = self._run, self._options, Progress()
        repairer = Repairer.choose(run, as_model(curator), self._settings.seeds, system, candidates)
        plan = self._call(options.plan, run, options.setups(run), Selection(limit=limit), progress)
        repairer.bind(run)
        for setup, ids in (part for part in plan if part[1]):
            opened = self._curator(repairer.model)
            lost = self._call(repairer.propose, run, opened, ids, setup.settings.concurrency, options.meter, progress)
            self._call(replay_all, self._replayer(setup), [repairer.system], ids, lost, repairer.seeds, progress)
        return RowList(row for row in self.rows() if row.system == repairer.system.name)

    def report(self) -> Path:
        """Write report.html, and give its path.

        The engine and the models are stopped first, since a server's seeds are tested then.

        Example:
            ```python
            print(run.report())
            ```
        """
        self._require_open()
        self._replayers.clear()
        self._curators.clear()
        self._started.close()
        account(self._run, self._options.meter)
        return write_page(self._run)

    @property
    def _settings(self) -> RunSettings:
        return shared_settings(self._run, self._options.chosen)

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

    def _start(self, resource: AbstractAsyncContextManager[T]) -> T:
        return self._started.enter_context(self._portal.wrap_async_context_manager(resource))

    def _replayer(self, setup: ActorSetup) -> Replayer:
        if setup.name in self._stale_branches:
            set_aside_actor(self._run, setup.name, trajectories=False)
            self._stale_branches.remove(setup.name)
        known = self._replayers.get(setup.name)
        if known is None or known[0].facts != setup.facts:
            self._replayers[setup.name] = setup, self._start(setup.replayer(self._run))
        return self._replayers[setup.name][1]

    def _curator(self, model: CuratorModel | OwnCurator) -> Curator:
        if isinstance(model, OwnCurator):
            return model
        key = digest(model.settings.model_dump(mode="json"))
        if key not in self._curators:
            self._curators[key] = self._start(model.open())
        return self._curators[key]


def actor_named(actor: object) -> tuple[str | None, object]:
    """Its name, and the actor itself if it is an object."""
    if actor is None or isinstance(actor, str | os.PathLike):
        return (str(actor) if actor else None), None
    return OWN + own_name(actor), actor


def layers_of(settings: Mapping[str, object] | None, world: str | type | None = None, /, **flags: object) -> Layers:
    """A function's arguments count as a command's flags, and its `settings` as `--set`."""
    given = nest(flags | {"engine.world": world and name_of_world(world)})
    return Layers().add(Source.FLAG, given).add(Source.SET, nest(settings or {}), "settings")


def as_model(curator: object) -> CuratorModel | OwnCurator:
    return curator if isinstance(curator, CuratorModel) else OwnCurator(curator)
