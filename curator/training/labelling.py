"""`curator label`: a teacher proposes repairs, and replay sorts them into SFT examples and DPO pairs."""

import math
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import Field

from actor_rl.gpu_layout import Node
from curator.curators.protocol import Curator, CuratorSettings, NamedCurator
from curator.repair.earlier import bind_curator
from curator.repair.rows import System, draw_name, failed_ids, proposal_row, propose_all, stored_proposals
from curator.training.label_files import EXAMPLES, MANIFEST, PREFERENCES, TEACHER, Manifest, write_labels
from curator.training.recipes import HELD_OUT
from curator.training.rewards import MEANINGFUL
from curator.training.scoring import Baseline, EarlyStop, RepairScorer, Trial
from curator.training.sorting import Sorted, Sorter
from replay.branching.replayer import Replayer
from replay.branching.scheduling import for_each
from replay.errors import BadInput, Spent
from replay.files import digest
from replay.progress import Progress
from replay.protocols import Facts
from replay.records import StoredProposal
from replay.settings.schema import PlaySettings
from replay.store.jsonl import read_record
from replay.store.output_folder import Fingerprint, fingerprints, merged_into, merging, require_ours
from replay.store.run import Run

_RECEIPT = "labels"
STUDENT = "Student"
TEACHER_TEMPERATURE = 1.0


class LabelConfig(PlaySettings):
    out: str = Field(description="The folder for the labels. Labels that it already has are added to.")
    tasks: str = Field(description="The training tasks to play: splits, ids or a file.")
    include_held_out: bool = Field(default=False, description=HELD_OUT)
    episodes: int = Field(default=1, gt=0, description="How many times each task is played.")
    teacher: NamedCurator = Field(
        description="What proposes repairs: a model's name, a table of curator settings, or FILE.py:CLASS."
    )
    candidates: int = Field(default=4, gt=0, le=64, description="How many repairs the teacher proposes per failure.")
    examples_per_failure: int = Field(default=1, gt=0, description="How many of a failure's repairs become examples.")
    meaningful: float = Field(default=MEANINGFUL, ge=0, description="The utility that an example must exceed.")
    seed_count: int = Field(
        default=3,
        gt=0,
        le=64,
        description="The seeds that score a repair. As many fresh ones confirm it. One will do if BASE seldom passes.",
    )
    limit: int | None = Field(default=None, gt=0, description="Stop once the folder has this many failures.")
    baseline: Baseline = "step"
    early_stop: EarlyStop = False
    student: NamedCurator | None = Field(
        default=None, description="A curator in training, whose own repairs are replayed after the teacher's."
    )
    student_candidates: int = Field(default=2, gt=0, le=64, description="How many repairs it proposes per failure.")
    node: Node = Field(default=Node(), description="The GPUs of the machine, for --dry-run.")


@dataclass(frozen=True)
class Teacher:
    name: str
    curator: Curator
    facts: Facts
    settings: CuratorSettings


async def label(
    replayer: Replayer,
    teacher: Teacher,
    config: LabelConfig,
    scenarios: Mapping[str, str],
    progress: Progress,
    student: Teacher | None = None,
    held_out: Collection[str] = (),
    check: Callable[[Sequence[str]], Awaitable[None]] | None = None,
) -> tuple[Manifest, list[str]]:
    """`scenarios` has that of each task to play. Also returns why work was quarantined.

    `check` sees the failures before any teacher does.
    Labels that the folder has are added to. Their repairs and branches are stored, so keeping them asks no model.
    """
    run, scorer = replayer.run, RepairScorer(replayer, config.baseline, config.early_stop)
    asked = {System(TEACHER, candidates=config.candidates): teacher}
    bind_curator(run, TEACHER, teacher.facts, teacher.settings)
    if student:
        facts = student.facts | {"candidates": config.student_candidates}
        bind_curator(run, name := f"{STUDENT} {digest(facts)[:6]}", facts, student.settings)
        asked[System(name, candidates=config.student_candidates)] = student
    before = read_record(run.folder / MANIFEST, Manifest) if (run.folder / MANIFEST).is_file() else None
    ours = _check_labels(run.folder, before)
    tasks, failures, faults = await _collect(replayer, config, list(scenarios), before, progress)
    if check:
        await check(failures)
    for system, own in asked.items():
        lost = await propose_all(run, own.curator, system, failures, config.concurrency, progress, replayer.meter)
        faults += lost.values()

    advance = progress.stage("Scoring repairs", len(failures))
    sorter = Sorter(config.seed, config.meaningful, config.examples_per_failure, config.seed_count)
    systems, found = [next(iter(asked)), *_students(run)], dict[str, Sorted]()

    async def label_one(trajectory_id: str) -> None:
        stored = [own for system in systems for own in stored_proposals(run, system, trajectory_id)]
        repairs = list(dict.fromkeys(own.proposal.repair for own in stored if own.proposal.repair))
        found[trajectory_id] = await sorter.sort(Trial(scorer, run.find(trajectory_id)), repairs)
        _store_rows(replayer, stored, found[trajectory_id], sorter.seeds)
        advance(1)

    def write() -> Manifest:
        done = [found[name] for name in failures if name in found]
        # Only new tasks are marked, so that the hash of finished labels holds.
        added = set(tasks).difference(before.tasks if before else ())
        manifest = Manifest(
            teacher=teacher.name,
            identity=replayer.identity,
            calls_tools=config.actor.action_format not in ("code", "shell"),
            tasks=sorted(added.union(before.tasks if before else ())),
            held_out=sorted(added.intersection(held_out).union(before.held_out if before else ())),
            scenarios=sorted({*(scenarios[task_id] for task_id in tasks), *(before.scenarios if before else ())}),
            failures=len(done),
            candidates=sum(len(own.scores) for own in done),
            examples=sum(len(own.examples) for own in done),
            pairs=sum(len(own.preferences) for own in done),
            quarantined=len(faults) + len(scorer.faults),
            files={},
        )
        return _replace_labels(run.folder, done, manifest, before, ours)

    run.note("labels", " ".join(_describe(config)))
    lanes = config.concurrency // (2 if config.early_stop else 2 * config.candidates)
    try:
        # Under a budget, failures are finished one after another, so that little of it goes to unfinished ones.
        await for_each(failures, label_one, 1 if config.token_budget else max(1, lanes))
    except Spent:
        with suppress(BadInput):
            write()
        raise
    return write(), faults + scorer.faults


async def _collect(
    replayer: Replayer, config: LabelConfig, task_ids: list[str], before: Manifest | None, progress: Progress
) -> tuple[list[str], list[str], list[str]]:
    """The tasks that were played, the failures to label, and why episodes were quarantined."""
    run, earlier = replayer.run, set(before.tasks if before else ())
    collected = {t.id for t in run.trajectories if t.task_id in earlier and t.verdict}
    limit = config.limit and max(config.limit, before.failures if before else 0)
    played, waiting = list[str](), sorted(task_ids) if limit else task_ids

    def failed() -> list[str]:
        return [trajectory_id for trajectory_id in failed_ids(run, replayer.name) if trajectory_id in collected]

    failures, old = failed(), {stored.trajectory_id for stored in run.proposals}
    while waiting and not (limit and len(failures) >= limit):
        # With a limit, no more tasks are played than would reach it if every episode failed.
        count = math.ceil((limit - len(failures)) / config.episodes) if limit else len(waiting)
        ids = await replayer.collect(waiting[:count], config.episodes, Progress() if limit else progress)
        played, waiting, collected = played + waiting[:count], waiting[count:], collected.union(ids)
        failures = failed()
    kept = set(sorted(failures, key=lambda name: name not in old)[:limit])  # A limit never drops earlier work.
    faults = [str(t.fault) for t in run.trajectories if t.id in collected and not t.verdict]
    return played, [name for name in failures if name in kept], faults


def _students(run: Run) -> list[System]:
    """Those of earlier rounds too, so that their failed repairs stay among the pairs."""
    known = {name: facts for name, facts in run.header.systems.items() if name.startswith(f"{STUDENT} ")}
    return [System(name, candidates=int(str(facts.get("candidates", 1)))) for name, facts in known.items()]


def _store_rows(replayer: Replayer, stored: Sequence[StoredProposal], found: Sorted, seeds: Sequence[int]) -> None:
    """So that `show` and `report` read the utilities. Each draw is a system, and an unpaired repair gets no row."""
    for own in stored:
        system, repair = System(draw_name(own)), own.proposal.repair
        row = proposal_row(replayer, system, replayer.run.find(own.trajectory_id), own.proposal, seeds)
        if repair and (pairs := found.scores[repair].pairs):
            row = row.model_copy(update={"status": "ok", "pairs": list(pairs), "seeds": len(pairs)})
        if row.complete and replayer.run.rows.get((row.system, row.trajectory_id)) != row:
            replayer.run.rows.put(row)


def _describe(config: LabelConfig) -> Iterator[str]:
    yield "These rows are from labelling, under other seeds than an evaluation's."
    if config.baseline == "failure":
        yield "No BASE branch was played: the failure's own verdict stands in its place."
    if config.early_stop:
        yield "Replays stopped early, and some repairs have no row. The figures are therefore no fair measure."


def _replace_labels(
    folder: Path, done: Sequence[Sorted], manifest: Manifest, before: Manifest | None, ours: Collection[Fingerprint]
) -> Manifest:
    """Refuses to leave fewer than there were."""
    examples = [example for own in done for example in own.examples]
    preferences = [preference for own in done for preference in own.preferences]
    if before and (len(examples) < before.examples or len(preferences) < before.pairs):
        raise BadInput(
            f"{folder} has {before.examples} examples and {before.pairs} pairs, and these settings would leave "
            f"{len(examples)} and {len(preferences)}, so its labels stay as they are. Restore candidates, meaningful, "
            "examples_per_failure, baseline, early_stop, seed_count and seed, or choose a new folder."
        )
    with merging(folder, _RECEIPT, ours) as draft:
        return write_labels(draft, examples, preferences, manifest)


def _check_labels(folder: Path, before: Manifest | None) -> set[Fingerprint]:
    """Refuse, before anything is spent, files of labels that the user has edited. Returns those that are ours."""
    present = {(name, found) for name in (EXAMPLES, PREFERENCES, MANIFEST) for _, found in fingerprints(folder / name)}
    ours = merged_into(folder, _RECEIPT)
    if before and not ours:  # Earlier releases left no receipt, but their manifest has the hashes.
        ours = {*before.files.items(), (MANIFEST, dict(present)[MANIFEST])}
    require_ours(folder, present, ours)
    return ours
