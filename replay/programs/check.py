"""Runs a program again on its recorded replies, with no model, to see whether it repeats itself."""

from collections.abc import Sequence
from typing import cast

from replay.branching.replayer import wrong_world
from replay.branching.scheduling import for_each
from replay.errors import Fault
from replay.progress import Progress
from replay.protocols import Cue, Engine, Program, Unrepeatable, closed_after
from replay.records import Check, Trajectory
from replay.secrets import mask
from replay.store.run import Run
from replay.worlds.prefix import Diverged

_TRIES = 3


async def check_programs(
    run: Run, engine: Engine, identity: str, ids: Sequence[str], concurrency: int, progress: Progress
) -> None:
    advance = progress.stage("Checking trajectories", len(ids))

    async def check(trajectory_id: str) -> None:
        blank = Check(trajectory_id=trajectory_id, engine=identity, status="quarantined")
        run.checks.put(await _check(engine, run.find(trajectory_id), blank))
        advance(1)

    await for_each(ids, check, concurrency)


async def _check(engine: Engine, trajectory: Trajectory, blank: Check) -> Check:
    for _ in range(_TRIES):
        try:
            return blank.model_copy(update=await _rerun(engine, trajectory))
        except Diverged as how:
            return blank.model_copy(update={"status": "diverges", "step_id": how.step_id, "reason": mask(str(how))})
        except Unrepeatable as error:
            blank = blank.model_copy(update={"reason": mask(str(error))})
        except Fault as fault:
            return blank.model_copy(update={"reason": mask(str(fault))})
    return blank


async def _rerun(engine: Engine, trajectory: Trajectory) -> dict[str, object]:
    if reason := wrong_world(trajectory, engine.task(trajectory.task_id)):
        raise Fault(reason)
    async with closed_after(cast(Program, await engine.open(trajectory.task_id, trajectory.steps))) as program:
        if await program.begin(Cue()) and trajectory.ending == "completed":
            raise Diverged(len(trajectory.steps) - 1, "was the last, and now the program calls the model again")
        verdict, recorded = (await program.judge()).verdict, trajectory.verdict
    found: dict[str, object] = {"verdict": verdict, "drift": list(program.drift), "reason": None}
    if recorded and not recorded.agrees_with(verdict):
        reason = f"it {recorded.describe()} on record and {verdict.describe()} now"
        return found | {"status": "diverges", "reason": reason}
    return found | {"status": "drifts" if program.drift else "reproduces"}
