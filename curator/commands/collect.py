"""Play tasks, and keep the trajectories."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from curator.plan.resolver import Plan
from curator.repair.cost_estimate import Estimate, estimate_collection
from curator.session.actor_setup import ActorSetup
from curator.session.session import Session
from replay.branching.replayer import planned_ids
from replay.settings.engines import PROGRAM
from replay.settings.schema import PlaySettings
from replay.store.run import HEADER, read_run
from replay.worlds.outside import collecting

log = logging.getLogger(__name__)

_SAMPLE = 200


@dataclass(frozen=True)
class Collected:
    ids: list[str]
    passed: int
    faults: list[str | None]
    """Why each quarantined episode was."""

    @property
    def tally(self) -> dict[str, int]:
        count, lost = len(self.ids), len(self.faults)
        return {"trajectories": count, "passed": self.passed, "failed": count - self.passed - lost, "quarantined": lost}


async def collect_tasks(
    plan: Plan[PlaySettings], session: Session, folder: Path, tasks: str, episodes: int
) -> Collected:
    setup = ActorSetup(plan)
    with collecting():
        return await play_tasks(setup, session, folder, setup.tasks.select(tasks), episodes)


async def play_tasks(
    setup: ActorSetup, session: Session, folder: Path, task_ids: Sequence[str], episodes: int
) -> Collected:
    """Other commands play this way too, but their tools may not reach outside unasked."""
    with session.write_run(folder) as run:
        setup.bind(run)
        session.forget_strangers(setup, run, trajectories=True)
        async with session.replayer(setup, run) as replayer:
            ids = await replayer.collect(task_ids, episodes, session.progress)
        ends = [(trajectory.verdict, trajectory.fault) for trajectory in map(run.find, ids)]
        if setup.settings.engine.kind == PROGRAM:
            _warn_of_budget([t.id for t in map(run.find, ids) if t.failed and t.ending in ("turns", "tokens")], setup)
    passed = sum(verdict.passed for verdict, _ in ends if verdict)
    return Collected(ids, passed, [fault for verdict, fault in ends if verdict is None])


def _warn_of_budget(ids: Sequence[str], setup: ActorSetup) -> None:
    """A program has limits of its own, so its user may not expect ours."""
    if ids:
        log.warning(
            "%d episode(s), such as %s, failed because the program was still calling the model at the limit of "
            "actor.max_turns = %d or actor.max_tokens = %d. It may be in a loop.",
            *(len(ids), ids[0], setup.settings.actor.max_turns, setup.settings.actor.max_tokens),
        )


def estimate_collect(plan: Plan[PlaySettings], folder: Path, tasks: str, episodes: int) -> Estimate:
    setup = ActorSetup(plan)
    wanted, played = planned_ids(setup.name, setup.settings.seed, setup.tasks.select(tasks), episodes), []
    if (folder / HEADER).is_file():
        with read_run(folder) as run:
            played = list(itertools.islice((t for t in run.trajectories if t.verdict), _SAMPLE))
            done = {t.id for t in run.trajectories if t.verdict}
        wanted = [(task_id, name) for task_id, name in wanted if name not in done]
    return estimate_collection(setup.tasks, setup.settings.actor, [task_id for task_id, _ in wanted], played)
