"""The results of a campaign's actor arms, as a table and as files."""

from collections.abc import Iterator
from pathlib import Path

from curator.campaign.actor_arms import ActorArms
from curator.evaluation.actors import Figures, percent
from replay.files import write_atomically
from replay.records import Record, scenario_of
from replay.store.jsonl import write_record, write_records
from replay.store.run import read_run

_TRAINED_BY = {
    "CANOPY": "learned from pass or fail alone",
    "Own passes": "was distilled from its own unaided passes",
    "Repairs": "was distilled from a teacher's proven repairs",
    "Repairs, then CANOPY": "was distilled from half of a teacher's proven repairs, and then learned from pass or fail",
}


class ArmRow(Record):
    """One episode. `passed` is null if it was quarantined."""

    split: str
    arm: str
    task_id: str
    scenario: str
    passed: bool | None


class ArmResults(Record):
    chosen: str
    """On validation."""
    tokens: dict[str, int]
    """What the actor wrote for each arm's training."""
    nothing_to_learn: list[str]
    splits: dict[str, dict[str, Figures]]

    @classmethod
    def of(cls, arms: ActorArms) -> "ArmResults":
        return cls(
            chosen=arms.chosen,
            tokens={name: arm.tokens for name, arm in arms.trained.items()},
            nothing_to_learn=[name for name, arm in arms.trained.items() if arm.weights is None],
            splits=arms.examined,
        )

    def to_markdown(self) -> str:
        lines = ["| split | actor | tokens | passed, % | gain, points | malformed calls, % | quarantined |"]
        lines.append("|---|---|---:|---:|---:|---:|---:|")
        for split, arms in self.splits.items():
            for name, own in arms.items():
                gain = percent(own["gain"]["tgc"], own["gain"]["interval"]) if own["gain"] else ""
                cells = [split, name, f"{self.tokens.get(name, 0):,}", percent(own["passed"], own["interval"]), gain]
                lines.append(f"| {' | '.join(cells)} | {percent(own['malformed_share'])} | {own['quarantined']} |")
        notes = [f"The intervals are 95%, over scenarios. Chosen on validation: {self.chosen}."]
        notes += [f"{name} had nothing to learn from, and is the untrained actor." for name in self.nothing_to_learn]
        return "\n".join([*lines, "", " ".join(notes), ""])

    def describe_chosen(self) -> str:
        said = [f"It is the arm `{self.chosen}`, which {_TRAINED_BY[self.chosen]}."]
        for split in (split for split in self.splits if split != "validation"):
            own = self.splits[split][self.chosen]
            gain = f", a gain of {percent(own['gain']['tgc'], own['gain']['interval'])} points" if own["gain"] else ""
            said.append(f"It passes {percent(own['passed'])}% of `{split}`{gain}.")
        return " ".join([*said, "These are the campaign's own splits, and no leaderboard's."])


def write_arm_results(arms: ActorArms, folder: Path) -> ArmResults:
    folder.mkdir(parents=True)
    write_record(folder / "figures.json", results := ArmResults.of(arms))
    write_records(folder / "rows.jsonl", _rows(arms))
    write_atomically(folder / "tables.md", [results.to_markdown().encode()])
    return results


def _rows(arms: ActorArms) -> Iterator[ArmRow]:
    for split in arms.splits:
        for name, folder in arms.runs(split).items():
            with read_run(folder) as run:
                for played in map(run.find, sorted(trajectory.id for trajectory in run.trajectories)):
                    scenario = scenario_of(played.task_id, played.scenario)
                    passed = played.verdict.passed if played.verdict else None
                    yield ArmRow(split=split, arm=name, task_id=played.task_id, scenario=scenario, passed=passed)
