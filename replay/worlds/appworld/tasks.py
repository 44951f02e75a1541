"""The tasks of an AppWorld root, with the interpreter that plays them."""

import json
import shlex
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path

from replay.branching.scheduling import for_each
from replay.progress import Progress
from replay.protocols import Engine, Facts, Task
from replay.records import Trajectory, scenario_of
from replay.settings.engines import AppWorldSettings
from replay.worlds.appworld.engine import engine_facts, open_engine
from replay.worlds.appworld.experiment import lay_out_experiments, write_task
from replay.worlds.appworld.interpreter import Interpreter
from replay.worlds.appworld.root import Root
from replay.worlds.appworld.sandbox import choose_sandbox, for_starter_actor, may_do_without
from replay.worlds.scratch import scratch_folder

_EXPORTED_AT_ONCE = 16


@dataclass(frozen=True)
class AppWorldTasks:
    root: Root
    interpreter: Interpreter
    settings: AppWorldSettings

    @property
    def test_tasks(self) -> set[str]:
        return self.root.test_tasks

    def task_ids(self) -> set[str]:
        return self.root.task_ids()

    def splits(self) -> dict[str, list[str]]:
        return {name: self.root.members(name) for name in self.root.splits()}

    def select(self, selection: str) -> list[str]:
        return self.root.select(selection)

    def task(self, task_id: str) -> Task:
        return self.root.task(task_id)

    def scenario(self, task_id: str) -> str:
        return scenario_of(task_id)

    def difficulty(self, task_id: str) -> int:
        path = self.root.data / "tasks" / task_id / "ground_truth" / "metadata.json"
        try:
            return int(json.loads(path.read_bytes())["difficulty"])
        except (OSError, ValueError, KeyError, TypeError):
            return 0  # The task is broken, which judging it reports.

    def facts(self) -> Facts:
        return engine_facts(self.root, self.interpreter, self.settings)

    def require_sandbox(self) -> None:
        """Refuse now, before anything is spent, what `open` would refuse on this machine."""
        if not may_do_without(self.settings):
            with scratch_folder() as scratch:
                self.root.lay_out(scratch)
                choose_sandbox(self.settings, self.interpreter, scratch, self.root.data)

    def open(self) -> AbstractAsyncContextManager[Engine]:
        return open_engine(self.root, self.interpreter, self.settings)

    async def export(
        self, runs: Sequence[Sequence[Trajectory]], folder: Path, name: str, progress: Progress
    ) -> list[str]:
        """`folder` becomes a root with an experiment for each run."""
        outputs, names = lay_out_experiments(self.root, folder), [f"{name}-{n}" for n in range(1, len(runs) + 1)]
        wanted = [(trajectory, outputs / own) for own, run in zip(names, runs, strict=True) for trajectory in run]
        advance = progress.stage("Exporting", len(wanted))
        # Only stored steps are run, and without a sandbox the engine takes none but the starter actor's.
        async with open_engine(self.root, self.interpreter, for_starter_actor(self.settings)) as engine:

            async def write(item: tuple[Trajectory, Path]) -> None:
                await write_task(engine, self.interpreter.version, *item)
                advance(1)

            await for_each(sorted(wanted, key=lambda item: item[0].task_id), write, _EXPORTED_AT_ONCE)
        played = {trajectory.task_id for trajectory in runs[0]}
        split = next((split for split in self.root.splits() if set(self.root.select(split)) == played), "SPLIT")
        program = str(self.interpreter.executable.with_name("appworld"))
        return [shlex.join([program, "evaluate", own, split, "--root", str(folder)]) for own in names]
