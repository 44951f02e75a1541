"""What the studies of learning share: one engine with a memo, and an actor's passes on a split."""

import argparse
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from actor_rl.goal_completion import Passes
from curator.commands.actor import examine_actor
from curator.evaluation.actors import passes_of
from curator.evaluation.comparison import compare_passes
from curator.plan.choices import Choices
from curator.plan.configs import plan_exam
from curator.plan.resolver import plan_play
from curator.session.actor_setup import ActorSetup
from curator.session.session import Session
from replay.protocols import Engine, TaskSet
from replay.settings.loader import Table, read_toml

SEEDS = (42, 43, 44)


@dataclass(frozen=True)
class Study:
    work: Path
    shared: Table
    engine: Engine
    tasks: TaskSet

    def choices(self, config: str = "", /, **dotted: object) -> Choices:
        """`config` is the name of a file in configs/starter."""
        return Choices.of_call(Path(f"configs/starter/{config}.toml") if config else None, self.shared, dotted)

    @property
    def session(self) -> Session:
        return Session(engine=self.engine)

    async def passes(self, actor: object, split: str, episodes: int = 4, seed: int = 0, lessons: object = "") -> Passes:
        """Sampled as `curator actor eval configs/starter/actor.toml` does."""
        exam = {"eval.tasks": split, "eval.episodes": episodes, "eval.seed": seed, "out": str(self.work / "exams")}
        sampling = read_toml(Path("configs/starter/actor.toml"))["actor"]
        chosen = self.choices(**exam, actor=sampling | {"name": str(actor), "lessons": str(lessons)})
        return passes_of((await examine_actor(plan_exam(chosen), self.session))[1])

    def compare(self, first: list[Passes], second: list[Passes]) -> dict[str, Any]:
        """Over the episodes of all seeds. The intervals are over scenarios."""

        def brief(own: dict[str, Any]) -> dict[str, Any]:
            return {"a": own["a"]["tgc"], "b": own["b"]["tgc"], **own["difference"]}

        old, new = ({task: [p for own in side for p in own[task]] for task in side[0]} for side in (first, second))
        figures = compare_passes(old, new, self.tasks.scenario, {task: self.tasks.difficulty(task) for task in old})
        return brief(figures) | {"by_difficulty": {tier: brief(own) for tier, own in figures["by_difficulty"].items()}}


def tgc(passes: Passes) -> float:
    return sum(own.count(True) / len(own) for own in passes.values()) / len(passes)


@asynccontextmanager
async def open_study(work: Path) -> AsyncIterator[Study]:
    shared = {"engine": {"root": "starter", "memo": str(work.parent / "memo.sqlite")}, "concurrency": 256}
    work.mkdir(parents=True, exist_ok=True)
    setup = ActorSetup(plan_play(Choices.of(shared)))
    async with setup.engine() as engine:
        yield Study(work, shared, engine, setup.tasks)


def arguments(description: str | None, name: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--work", type=lambda path: Path(path).resolve(), default=f"runs/{name}", help="for the runs")
    parser.add_argument("--tune", action="store_true", help="try the alternatives on validation, and leave Dev alone")
    return parser.parse_args()


def read_results(path: str) -> dict[str, Any]:
    return dict(json.loads(Path(path).read_text())) if Path(path).exists() else {"format": 1}


def write_results(path: str, key: str, results: object) -> None:
    """The file's other keys stay."""
    file = Path(path)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(read_results(path) | {key: results}, indent=1) + "\n")
