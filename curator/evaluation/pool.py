"""A frozen set of failed trajectories, with all that is needed to replay them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from replay.errors import BadInput
from replay.files import digest
from replay.records import Record, Trajectory, scenario_of
from replay.store.jsonl import read_record, read_records, write_record, write_records
from replay.store.migrate import as_hashed
from replay.store.output_folder import claim, is_free, require_same
from replay.store.run import HEADER as RUN_HEADER
from replay.store.run import ActorEntry, Run, read_run
from replay.worlds.footprint import joint_footprint, write_footprint

HEADER, TRAJECTORIES = "pool.json", "pool.jsonl"


class PoolHeader(Record):
    hash: str
    """Of the trajectories and the actors' identities, whatever runs they came from and in whatever order."""
    actors: dict[str, ActorEntry]
    sizes: dict[str, int]
    tasks: list[str]
    declared: dict[str, str] = {}
    """The scenarios of those tasks whose ids do not tell them."""

    @property
    def scenarios(self) -> list[str]:
        return sorted({scenario_of(task_id, self.declared.get(task_id)) for task_id in self.tasks})


@dataclass(frozen=True)
class Pool:
    folder: Path
    header: PoolHeader

    def trajectories(self) -> Iterator[Trajectory]:
        return read_records(self.folder / TRAJECTORIES, Trajectory)


def freeze(folders: Sequence[Path], out: Path) -> PoolHeader:
    with ExitStack() as stack:
        actors: dict[str, ActorEntry] = {}
        sources: dict[str, Run] = {}
        hashes: dict[str, str] = {}
        sizes: dict[str, int] = {}
        tasks: dict[str, str | None] = {}
        for run in (stack.enter_context(read_run(folder)) for folder in folders):
            for trajectory in (trajectory for trajectory in run.trajectories if trajectory.failed):
                _admit_actor(run, trajectory.actor, actors)
                if hashes.setdefault(trajectory.id, _hash(trajectory)) != _hash(trajectory):
                    raise BadInput(
                        f"{sources[trajectory.id].folder} and {run.folder} hold different trajectories under the id "
                        f"{trajectory.id}. Collect one of them with another --seed."
                    )
                sizes[trajectory.actor] = sizes.get(trajectory.actor, 0) + (trajectory.id not in sources)
                sources[trajectory.id] = run
                tasks[trajectory.task_id] = trajectory.scenario
        if not sources:
            raise BadInput(f"there is no failed trajectory in {', '.join(map(str, folders))}")

        footprint = joint_footprint(folders)
        header = PoolHeader(hash=_pool_hash(hashes, actors), actors=actors, sizes=sizes, **_listing(tasks))
        stack.enter_context(claim(out, HEADER))
        if (out / HEADER).exists() and read_record(out / HEADER, PoolHeader).hash != header.hash:
            raise BadInput(
                f"{out} is already a pool of other trajectories, and a pool never changes. Choose a new folder."
            )
        if (out / TRAJECTORIES).exists():
            return read_pool(out).header  # It refuses a pool that was edited, which therefore stays as it is.
        write_record(out / HEADER, header)
        write_footprint(out, footprint)
        write_records(out / TRAJECTORIES, (sources[name].find(name) for name in sorted(sources)))
        return header


def read_pool(folder: Path) -> Pool:
    if not (folder / HEADER).is_file():
        if (folder / RUN_HEADER).is_file():
            raise BadInput(
                f"{folder} is a run, not a pool. Freeze its failures with `curator pool {folder} --out {folder}-pool`, "
                f"and give {folder}-pool as the pool."
            )
        if not is_free(folder):
            raise BadInput(f"{folder} is not a pool. Give the folder that `curator pool RUN --out POOL` made.")
        raise BadInput(f"{folder} is not a pool. Make one with: curator pool RUN --out {folder}")
    pool = Pool(folder, read_record(folder / HEADER, PoolHeader))
    hashes, tasks = {}, {}
    for trajectory in pool.trajectories():
        hashes[trajectory.id], tasks[trajectory.task_id] = _hash(trajectory), trajectory.scenario
    same_tasks = _listing(tasks) == pool.header.model_dump(include={"tasks", "declared"})
    if not same_tasks or _pool_hash(hashes, pool.header.actors) != pool.header.hash:
        raise BadInput(f"the pool {folder} was changed after it was frozen: its content does not match its hash")
    return pool


def _listing(scenarios: dict[str, str | None]) -> dict[str, Any]:
    return {"tasks": sorted(scenarios), "declared": {task_id: own for task_id, own in scenarios.items() if own}}


def _admit_actor(run: Run, name: str, actors: dict[str, ActorEntry]) -> None:
    if name not in run.header.actors:
        raise BadInput(f"{run.folder} does not record how {name} was played, so its failures cannot be replayed")
    entry = run.header.actors[name]
    first = actors.setdefault(name, entry)
    what = f"another {name} than the runs before it"
    require_same(run.folder, what, first.facts, entry.facts, "A pool holds one identity per actor.")
    if not first.identities.keys() & entry.identities.keys():
        here, there = (next(reversed(own.identities)) for own in (entry, first))
        raise BadInput(
            f"{run.folder} was played at {here}, and the runs before it at {there}, which may serve another model. "
            f"If it is the same, run its `curator collect` again with --actor-url {there} --set actor.moved_from={here}"
        )


def _hash(trajectory: Trajectory) -> str:
    # Defaults do not count, so that a field which a later release adds leaves old hashes as they are.
    fields = trajectory.model_dump(mode="json", exclude_defaults=True)
    return digest(fields | {"steps": as_hashed(fields["steps"])})


def _pool_hash(hashes: dict[str, str], actors: dict[str, ActorEntry]) -> str:
    return digest([hashes, {name: entry.facts for name, entry in actors.items()}])
