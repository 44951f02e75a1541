"""`curator label`: a teacher proposes repairs, and those that replay shows to help become SFT data."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from pydantic import Field

from curator.repairing import failed_ids
from replay.episode import derive_seed
from replay.errors import BadInput
from replay.files import file_digest
from replay.jsonl import read_record, read_records, write_record, write_records
from replay.progress import Progress
from replay.records import Record, Repair, Step, Trajectory, scenario_of
from replay.replayer import Replayer
from replay.scheduling import for_each
from replay.settings import PlaySettings
from replay.utility import exceeds, utility

EXAMPLES, MANIFEST = "sft.jsonl", "manifest.json"


class Teacher(Protocol):
    name: str

    async def propose(self, trajectory: Trajectory, count: int) -> list[Repair]: ...


class LabelConfig(PlaySettings):
    out: str
    tasks: str
    episodes: int = Field(default=1, gt=0)
    teacher: str
    candidates: int = Field(default=3, gt=0)
    meaningful: float = 0.5


class Example(Record):
    """A repair that was meaningful, and still positive on fresh seeds."""

    trajectory_id: str
    task_id: str
    task: str
    steps: list[Step]
    repair: Repair
    utility: float
    confirmed_utility: float


class Manifest(Record):
    """What a set of labels was made from. Its hash goes into the provenance of whatever is trained on it."""

    teacher: str
    identity: str
    tasks: list[str]
    scenarios: list[str]
    failures: int
    candidates: int
    examples: int
    quarantined: int
    files: dict[str, str]


async def label(
    replayer: Replayer, teacher: Teacher, config: LabelConfig, task_ids: Sequence[str], progress: Progress
) -> Manifest:
    run = replayer.run
    collected = set(await replayer.collect(task_ids, config.episodes, progress))
    failures = [trajectory_id for trajectory_id in failed_ids(run, replayer.name) if trajectory_id in collected]
    lost = {t.id for t in run.trajectories if t.id in collected and t.verdict is None}
    advance = progress.stage("Scoring repairs", len(failures))
    examples: dict[str, Example] = {}
    tried = 0

    async def score(trajectory: Trajectory, repair: Repair, purpose: str) -> float | None:
        seeds = [derive_seed(purpose, config.seed, index) for index in range(3)]
        replay = await replayer.score(trajectory, repair, seeds)
        if replay.fault:
            lost.add(trajectory.id)
        # A hint that leads the actor to reach for ground truth is no example, whatever else it does.
        return None if any(branch.flags for branch in replay.hints) else utility(replay.pairs)

    async def label_one(trajectory_id: str) -> None:
        nonlocal tried
        trajectory = run.find(trajectory_id)
        for repair in await teacher.propose(trajectory, config.candidates):
            tried += 1
            first = await score(trajectory, repair, "labelling")
            if first is None or not exceeds(first, config.meaningful):
                continue
            second = await score(trajectory, repair, "confirmation")
            if second is not None and exceeds(second, 0):
                examples[trajectory_id] = Example(
                    trajectory_id=trajectory_id,
                    task_id=trajectory.task_id,
                    task=trajectory.instruction,
                    steps=trajectory.steps,
                    repair=repair,
                    utility=first,
                    confirmed_utility=second,
                )
                break
        advance(1)

    await for_each(failures, label_one, config.concurrency)
    write_records(run.folder / EXAMPLES, (examples[name] for name in failures if name in examples))
    manifest = Manifest(
        teacher=teacher.name,
        identity=replayer.identity,
        tasks=sorted(task_ids),
        scenarios=sorted({scenario_of(task_id) for task_id in task_ids}),
        failures=len(failures),
        candidates=tried,
        examples=len(examples),
        quarantined=len(lost),
        files={EXAMPLES: file_digest(run.folder / EXAMPLES)},
    )
    write_record(run.folder / MANIFEST, manifest)
    return manifest


def read_labels(folder: Path) -> tuple[Manifest, list[Example]]:
    if not (folder / MANIFEST).is_file():
        raise BadInput(f"{folder} holds no labels. Make them with: curator label CONFIG --out {folder}")
    manifest, examples = read_record(folder / MANIFEST, Manifest), list(read_records(folder / EXAMPLES, Example))
    if file_digest(folder / EXAMPLES) != manifest.files.get(EXAMPLES):
        raise BadInput(f"{folder / EXAMPLES} is not the file that {MANIFEST} describes. Run `curator label` again.")
    return manifest, examples
