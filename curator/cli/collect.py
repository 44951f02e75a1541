"""`curator collect`."""

import asyncio
from pathlib import Path
from typing import Annotated

from typer import Option

from curator.cli.assembly import stage_for
from curator.cli.options import Json, OptionalConfig, PlayFlags, Seed, exit_if_quarantined, with_play_flags
from curator.cli.terminal import print_json, progress_bars, say
from replay.run import Run, write_run
from replay.settings import PlaySettings


@with_play_flags
def collect(
    flags: PlayFlags,
    tasks: Annotated[str, Option(metavar="SPLIT|ID,ID…", help="Splits and task ids, separated by commas.")],
    out: Annotated[Path, Option(metavar="RUN", help="The run folder. Running again continues it.")],
    episodes: Annotated[int, Option(metavar="K", min=1, max=100_000, help="Episodes per task.")] = 1,
    seed: Seed = None,
    config: OptionalConfig = None,
    as_json: Json = False,
) -> None:
    """Play each task and keep the trajectories."""
    stage, _ = stage_for(out, PlaySettings, flags.table(config, seed=seed))
    task_ids = stage.root.select(tasks)

    async def play(run: Run) -> list[str]:
        with progress_bars() as progress:
            async with stage.replayer(run) as replayer:
                return await replayer.collect(task_ids, episodes, progress)

    with write_run(out) as run:
        stage.bind(run)
        ids = asyncio.run(play(run))
        tally, faults = count_verdicts(run, ids)
    if as_json:
        print_json({"run": str(out), **tally})
    else:
        say(f"{describe_verdicts(tally)}\nRead them with: curator show {out}")
    exit_if_quarantined(faults, "episode")


def count_verdicts(run: Run, ids: list[str]) -> tuple[dict[str, int], list[str | None]]:
    """How many passed, failed and were quarantined, and why those were."""
    ends = [(trajectory.verdict, trajectory.fault) for trajectory in map(run.find, ids)]
    passed, faults = sum(bool(v and v.passed) for v, _ in ends), [fault for verdict, fault in ends if verdict is None]
    failed = len(ids) - passed - len(faults)
    return {"trajectories": len(ids), "passed": passed, "failed": failed, "quarantined": len(faults)}, faults


def describe_verdicts(tally: dict[str, int]) -> str:
    return "{trajectories} episodes: {passed} passed, {failed} failed, {quarantined} quarantined.".format(**tally)
