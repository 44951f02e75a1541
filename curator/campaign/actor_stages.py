"""The stages of a campaign in which actors are made and play. They need no trained curator."""

import asyncio
import shutil
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from actor_rl.trainer.metrics_log import Metrics
from curator.campaign.inputs import check_tables, seed_table, shared_table, split_tasks, spread, stage_tables
from curator.campaign.recipe import CampaignConfig
from curator.campaign.stages import Stages
from curator.commands.actor import train_actor
from curator.commands.collect import play_tasks
from curator.commands.label import label_failures
from curator.evaluation.pool import freeze
from curator.plan.choices import Choices
from curator.plan.configs import plan_canopy, plan_labelling
from curator.plan.resolver import plan_play
from curator.session.actor_setup import ActorSetup
from curator.session.session import Session
from curator.starter.recipe import BuildConfig
from replay.files import bundled, expand, file_digest, tree_digest
from replay.progress import Progress
from replay.protocols import Engine
from replay.settings.loader import Table, merge, validate
from replay.settings.schema import ActorSettings, PlaySettings
from replay.store.output_folder import replacing

T = TypeVar("T")
_Command = Callable[..., Coroutine[Any, Any, T]]


class ActorStages:
    """Each method asks for the stages that it depends on, and returns what it made."""

    def __init__(self, chosen: Choices, progress: Progress, loop: asyncio.Runner, stack: AsyncExitStack):
        self.config = config = chosen.read(CampaignConfig)
        table, source = chosen.table, chosen.name
        self.out = expand(config.out).absolute()
        self._table, self._source, self._progress, self._loop, self._stack = table, source, progress, loop, stack
        self.shared, self.seed, self.tables = shared_table(chosen), seed_table(config.seed), stage_tables(chosen)
        check_tables(chosen)
        _ = self.tasks
        self.stages = Stages(self.out, self._first_setup.settings.engine)

    @cached_property
    def tasks(self) -> dict[str, list[str]]:
        return split_tasks(self._first_setup.tasks, self.config)

    @cached_property
    def built(self) -> Path | None:
        """The starter base and actor, if the campaign makes them."""
        if self.config.build is None:
            return None

        def work(table: Table) -> int:
            from curator.starter.build import build

            build(validate(BuildConfig, {k: v for k, v in table.items() if k != "prompts"}), self._progress)
            return 0

        prompts = tree_digest(folder := bundled("prompts/starter"), folder.iterdir())
        return self.stages.run("build", "build", self.config.build | self.seed | {"prompts": prompts}, work) / "final"

    @cached_property
    def canopy(self) -> Path | None:
        steps = sorted({evaluated.step for evaluated in self.config.actors.values()} - {0})
        if not steps:
            return None
        table = self.canopy_table({"steps": steps[-1], "keep_steps": steps})
        return self.stages.run(
            "canopy", "canopy", table, partial(self.reinforce, train_actor, plan_canopy), retries=False
        )

    def canopy_table(self, changes: Table) -> Table:
        """`changes` are to its `train` table."""
        train = {"tasks": ",".join(self.tasks["train"])} | changes
        return merge(self.tables["canopy"], {"actor": self._first_actor, "train": train})

    def actor(self, name: str, weights: Path | None = None) -> Table:
        """The settings of one of `actors`, or of other `weights` in its place."""
        step, own = self.config.actors[name].step, self._table["actors"][name].get("actor", {})
        trained = {"name": str(self.canopy / "steps" / str(step)), "revision": ""} if step and self.canopy else {}
        other = {"name": str(weights), "revision": ""} if weights else {}
        return merge(self.config.canopy.get("actor", {}), self._first_actor, trained, own, other)

    @cached_property
    def labels(self) -> list[str]:
        if self.config.actor_arms:
            return [*self.half_of_labels, *self.rest_of_labels]
        return self._labels("labels", self.tables["label"])

    @cached_property
    def half_of_labels(self) -> list[str]:
        """For the arm that leaves half of its tokens to CANOPY."""
        return self._labels(
            "half of the labels", self.tables["label"] | {"tasks": ",".join(spread(self.tasks["train"], 0.5))}
        )

    @cached_property
    def rest_of_labels(self) -> list[str]:
        half = spread(self.tasks["train"], 0.5)
        rest = [task_id for task_id in self.tasks["train"] if task_id not in half]
        return self._labels("rest of the labels", self.tables["label"] | {"tasks": ",".join(rest)}) if rest else []

    def _labels(self, title: str, recipe: Table, earlier: Sequence[str] = ()) -> list[str]:
        """A folder for each actor. With `earlier` ones, each begins as a copy of those, and is added to."""

        def work(name: str, start: str, table: Table) -> int:
            begin_as_copy(start, Path(table["out"]))
            own = {key: value for key, value in table.items() if key != "labels"}
            plan = replace(plan_labelling(self.choices(own)), name=name)
            return len(self.play(label_failures, plan)[1])

        folders, actors = [], {name: own for name, own in self.config.actors.items() if own.label_episodes}
        for name, start in zip(actors, earlier or [""] * len(actors), strict=True):
            own = {"tasks": ",".join(self.tasks["train"]), "episodes": actors[name].label_episodes}
            table = own | recipe | {"actor": self.actor(name)} | ({"labels": start} if start else {})
            folders.append(str(self.stages.run("labels", f"{title} of {name}", table, partial(work, name, start))))
        return folders

    def episodes(self, split: str, name: str, arm: str = "", weights: Path | None = None) -> Path:
        """A run in which one of `actors` has played a split, or the `weights` of an `arm` have in its place."""

        def work(table: Table) -> int:
            played = self.play(play_tasks, self.setup(table), Path(table["out"]), table["tasks"], table["episodes"])
            return len(played.faults)

        evaluated = self.config.actors[name]
        count = evaluated.validation_episodes if split == "validation" else evaluated.dev_episodes
        own = {"name": name, "actor": self.actor(name, weights), "episodes": count, "tasks": self.tasks[split]}
        return self.stages.run("episodes", f"{split} episodes of {arm or name}", self.shared | self.seed | own, work)

    def setup(self, table: Table) -> ActorSetup:
        chosen = self.choices({key: table[key] for key in PlaySettings.model_fields if key in table})
        return ActorSetup(plan_play(chosen, name=table["name"]))

    def pool(self, split: str) -> Path:
        runs = [self.episodes(split, name) for name in self.config.actors]

        def work(table: Table) -> int:
            freeze(runs, Path(table["out"]))
            return 0

        return self.stages.run(
            "pool", f"{split} pool", {"runs": [file_digest(run / "trajectories.jsonl") for run in runs]}, work
        )

    def reinforce(self, train: _Command[list[Metrics]], plan: Callable[[Choices], object], table: Table) -> int:
        return sum(line["quarantined"] for line in self.play(train, plan(self.choices(table))))

    def play(self, command: _Command[T], plan: object, *arguments: object) -> T:
        return self._loop.run(command(plan, Session(self._progress, self._engine), *arguments))

    def choices(self, table: Table) -> Choices:
        return Choices.of(table, self._source)

    @cached_property
    def _engine(self) -> Engine:
        return self._loop.run(self._stack.enter_async_context(self._first_setup.engine()))

    @property
    def _placement(self) -> Table:
        """Where and how each actor runs now. Labels and pools remember how it ran when they were made."""
        movable = ActorSettings.incidental - {"name", "prompt", "lessons"}
        return {"actors": {n: {k: v for k, v in self.actor(n).items() if k in movable} for n in self.config.actors}}

    @property
    def _first_actor(self) -> Table:
        return {"name": str(self.built / "actor")} if self.built else {}

    @cached_property
    def _first_setup(self) -> ActorSetup:
        return ActorSetup(plan_play(self.choices(self.shared | {"actor": self.config.canopy.get("actor", {})})))


def begin_as_copy(start: Path | str | None, out: Path) -> None:
    if start and not out.exists():
        with replacing(out) as draft:
            shutil.copytree(start, draft, dirs_exist_ok=True)
