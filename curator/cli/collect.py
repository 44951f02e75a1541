"""`curator collect`."""

import asyncio
import itertools
import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from curator.cli.options import (
    Budget,
    DryRun,
    Json,
    OptionalConfig,
    PlayFlags,
    Seed,
    exit_if_quarantined,
    with_play_flags,
)
from curator.cli.terminal import print_json, progress_bars, say
from curator.cli.views import print_estimate, usage_json
from curator.jobs.actor_setup import ActorSetup, setup_for
from curator.jobs.resolver import RunSettings
from curator.repair.cost_estimate import Estimate, estimate_collection
from curator.repair.earlier import reused_in
from replay.branching.replayer import planned_ids
from replay.store.run import HEADER, Run, read_run, write_run
from replay.worlds.outside import collecting

_SAMPLE = 200


@with_play_flags
def collect(
    flags: PlayFlags,
    tasks: Annotated[
        str,
        Option(
            metavar="SPLIT|ID,ID…",
            help="Splits, task ids or files that list them. With --world swe, a file or hub id of tasks.",
        ),
    ],
    out: Annotated[Path, Option(metavar="RUN", help="The run folder. Running again continues it.")],
    episodes: Annotated[int, Option(metavar="K", min=1, max=100_000, help="Episodes per task.")] = 1,
    seed: Seed = None,
    dry_run: DryRun = False,
    token_budget: Budget = None,
    config: OptionalConfig = None,
    as_json: Json = False,
) -> None:
    """Play each task and keep the trajectories."""
    setup, _ = setup_for(out, RunSettings, flags.layers(config, seed=seed, token_budget=token_budget), tasks=tasks)
    task_ids = setup.tasks.select(tasks)
    if dry_run:
        print_estimate(_estimate(setup, out, task_ids, episodes), "episodes to play", as_json)
        return

    async def play(run: Run) -> list[str]:
        with progress_bars() as progress:
            async with setup.replayer(run) as replayer:
                return await replayer.collect(task_ids, episodes, progress)

    with write_run(out) as run, collecting():
        setup.bind(run)
        ids = asyncio.run(play(run))
        tally, faults = count_verdicts(run, ids)
    if as_json:
        print_json({"run": str(out), **tally, "usage": usage_json(setup.meter.usage), "reused": reused_in(run)})
    else:
        say(f"{describe_verdicts(tally)}\nRead them with: curator show {shlex.quote(str(out))}")
    exit_if_quarantined(faults, "episode")


def _estimate(setup: ActorSetup, folder: Path, task_ids: list[str], episodes: int) -> Estimate:
    wanted, played = planned_ids(setup.name, setup.settings.seed, task_ids, episodes), []
    if (folder / HEADER).is_file():
        with read_run(folder) as run:
            played = list(itertools.islice((t for t in run.trajectories if t.verdict), _SAMPLE))
            done = {t.id for t in run.trajectories if t.verdict}
        wanted = [(task_id, name) for task_id, name in wanted if name not in done]
    return estimate_collection(setup.tasks, setup.settings.actor, [task_id for task_id, _ in wanted], played)


def count_verdicts(run: Run, ids: list[str]) -> tuple[dict[str, int], list[str | None]]:
    """How many passed, failed and were quarantined, and why those were."""
    ends = [(trajectory.verdict, trajectory.fault) for trajectory in map(run.find, ids)]
    passed, faults = sum(bool(v and v.passed) for v, _ in ends), [fault for verdict, fault in ends if verdict is None]
    failed = len(ids) - passed - len(faults)
    return {"trajectories": len(ids), "passed": passed, "failed": failed, "quarantined": len(faults)}, faults


def describe_verdicts(tally: dict[str, int]) -> str:
    return "{trajectories} episodes: {passed} passed, {failed} failed, {quarantined} quarantined.".format(**tally)
