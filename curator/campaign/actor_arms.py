"""Four ways to train one actor at equal tokens, and how each then does on tasks that it was not trained on.

Labelling sets the budget: each arm may have the actor write as many tokens as it wrote there.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from actor_rl.trainer.metrics_log import METRICS
from curator.campaign.actor_stages import ActorStages
from curator.campaign.inputs import spread
from curator.campaign.recipe import ActorArmsConfig
from curator.commands.actor import train_actor
from curator.commands.collect import play_tasks
from curator.commands.compare import compare_runs
from curator.commands.proven import NothingToLearn, distil_actor
from curator.evaluation.actors import Figures
from curator.plan.configs import plan_canopy
from curator.repair.proven import Admission
from curator.training.datasets import Origin
from replay.files import file_digest
from replay.records import Episode, Record
from replay.settings.loader import Table
from replay.store.jsonl import read_records
from replay.store.run import read_run

UNTRAINED = "Untrained"


@dataclass(frozen=True)
class Arm:
    weights: Path | None
    """None if there was nothing to learn from, so that the actor is as it was."""
    tokens: int


class _Step(Record):
    tokens_total: int


class ActorArms:
    def __init__(self, campaign: ActorStages, config: ActorArmsConfig) -> None:
        self._campaign, self._config = campaign, config
        (self._actor,) = campaign.config.actors

    @property
    def _trainings(self) -> dict[str, Callable[[], Arm]]:
        campaign = self._campaign
        return {
            "CANOPY": lambda: self._reinforce("canopy alone", Arm(None, 0)),
            "Own passes": lambda: self._distil("own passes", [self._retries(self._budget)], "passes"),
            "Repairs": lambda: self._distil("repairs", campaign.labels, "repairs"),
            "Repairs, then CANOPY": lambda: self._reinforce(
                "canopy after repairs", self._distil("half of the repairs", campaign.half_of_labels, "repairs")
            ),
        }

    @property
    def goals(self) -> dict[str, Callable[[], object]]:
        """Each arm as a stage, such as `arm_own_passes`: it is trained, and plays validation.

        They do not wait for each other, so several commands can share them out.
        """

        def validate(name: str) -> Path:
            return self._played("validation", name, self._trainings[name]())

        def play_untrained() -> list[Path]:
            return [self._campaign.episodes(split, self._actor) for split in self.splits]

        arms = {re.sub(r"\W+", "_", f"arm {name.lower()}"): partial(validate, name) for name in self._config.arms}
        return {"untrained": play_untrained, **arms}

    @cached_property
    def trained(self) -> dict[str, Arm]:
        return {name: self._trainings[name]() for name in self._config.arms}

    @cached_property
    def _budget(self) -> int:
        return self._config.tokens or sum(_written_in(Path(folder)) for folder in self._campaign.labels)

    @cached_property
    def chosen(self) -> str:
        """The arm that passes most on validation, the first on a tie."""
        found = self.figures("validation")
        return max(self.trained, key=lambda name: found[name]["passed"] or 0)

    @property
    def splits(self) -> list[str]:
        return ["validation", *self._config.also, "dev"]

    @cached_property
    def examined(self) -> dict[str, dict[str, Figures]]:
        """By split and arm. No arm plays what is held out before the choice is made."""
        _ = self.chosen
        return {split: self.figures(split) for split in self.splits}

    def runs(self, split: str) -> dict[str, Path]:
        arms = {UNTRAINED: Arm(None, 0)} | self.trained
        return {name: self._played(split, name, arm) for name, arm in arms.items()}

    def _played(self, split: str, name: str, arm: Arm) -> Path:
        """Each arm plays under the untrained actor's name, and so meets the same seeds."""
        return self._campaign.episodes(split, self._actor, name if arm.weights else "", arm.weights)

    def figures(self, split: str) -> dict[str, Figures]:
        """The intervals are over scenarios, and `gain` is paired with the untrained actor."""
        found, runs = {}, self.runs(split)
        for name, run in runs.items():
            compared = compare_runs(runs[UNTRAINED], run)
            own = compared["b"]
            found[name] = {
                "passed": own["tgc"],
                "interval": own.get("intervals", {}).get("tgc"),
                "gain": None if name == UNTRAINED else compared["difference"],
                **{key: own[key] for key in ("episodes", "quarantined", "malformed_share")},
            }
        return found

    def _retries(self, budget: int) -> Path:
        """A run of unaided episodes, in rounds. The last round has as many tasks as the rest of the budget pays for.

        The first round shows what one costs. Those that follow are played together, so that they share their prefixes.
        """
        campaign, task_ids = self._campaign, self._campaign.tasks["train"]

        def work(table: Table) -> int:
            setup, out = campaign.setup(table), Path(table["out"])
            rounds = written = 0
            while written < budget:
                affordable = (budget - written) / (written / rounds) if rounds else 1
                rounds += max(int(affordable), 1)
                played = campaign.play(play_tasks, setup, out, spread(task_ids, min(affordable, 1)), rounds)
                if played.faults or affordable < 1:
                    return len(played.faults)
                with read_run(out) as run:
                    written = _written(map(run.find, played.ids))
                if not written:
                    break
            return 0

        own = {"actor": campaign.actor(self._actor), "name": self._actor, "tasks": task_ids, "tokens": budget}
        return campaign.stages.run("episodes", "unaided episodes", campaign.shared | campaign.seed | own, work)

    def _distil(self, title: str, folders: Sequence[Path | str], origin: Origin) -> Arm:
        campaign, runs = self._campaign, [*map(Path, folders)]
        admission = Admission(held_out=campaign.config.tasks.include_held_out)

        def work(table: Table) -> int:
            settings = {key: value for key, value in table.items() if key not in ("run", "origin")}
            try:
                campaign.play(distil_actor, campaign.choices(settings | campaign.shared), runs, admission, origin)
            except NothingToLearn:
                Path(table["out"]).mkdir(parents=True, exist_ok=True)
            return 0

        files = [file_digest(file) for run in runs for file in sorted(run.glob("*.jsonl"))]
        table = campaign.tables["actor_arms.distil"] | {"run": files, "origin": origin}
        final = campaign.stages.run("distil", f"distilled from {title}", table, work) / "final"
        return Arm(final if final.is_dir() else None, sum(map(_written_in, runs)))

    def _reinforce(self, title: str, start: Arm) -> Arm:
        """It stops after the step in which the budget is reached."""
        campaign, tokens = self._campaign, max(self._budget - start.tokens, 1)
        table = campaign.canopy_table({"tokens": tokens, "steps": tokens})
        table["actor"] = campaign.actor(self._actor, start.weights)
        if start.weights:
            table.pop("lora", None)
        work = partial(campaign.reinforce, train_actor, plan_canopy)
        folder = campaign.stages.run("canopy", title, table, work, retries=False)
        *_, last = read_records(folder / METRICS, _Step)
        return Arm(folder / "final", start.tokens + last.tokens_total)


def _written(episodes: Iterable[Episode]) -> int:
    return sum(step.tokens for episode in episodes for step in episode.steps)


def _written_in(folder: Path) -> int:
    """By the actor and the teacher. It is counted from the records, so an interruption does not change it."""
    with read_run(folder) as run:
        return _written(run.trajectories) + _written(run.branches) + sum(p.proposal.tokens for p in run.proposals)
