"""Puts imported trajectories into a run, each once."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from replay.errors import BadInput
from replay.importers.harness.inference import learn_conventions
from replay.importers.transcript import Skipped, Transcript
from replay.records import Agent, Trajectory
from replay.store.migrate import OlderImports
from replay.store.run import Run, write_run

UNKNOWN = "unknown"


@dataclass
class Imported:
    added: int = 0
    known: int = 0
    """How many were repeats, or in the run already. The counts below have each trajectory once."""
    reused: int = 0
    """How many of those the run had before this import."""
    fidelity: Counter[str] = field(default_factory=Counter)
    reasons: Counter[str] = field(default_factory=Counter)
    verdicts: Counter[str] = field(default_factory=Counter)
    agents: Counter[str] = field(default_factory=Counter)
    skipped: list[Skipped] = field(default_factory=list)
    dropped_fields: set[str] = field(default_factory=set)
    """Those of a recorded `extra_body` that are not known to be about sampling."""
    worlds: set[str] = field(default_factory=set)
    """Those that the logs' formats imply."""

    def count(self, trajectory: Trajectory) -> None:
        origin, verdict = trajectory.origin, trajectory.verdict
        assert origin
        self.fidelity[origin.fidelity] += 1
        self.reasons.update([f"{origin.fidelity}: {origin.reason}"] if origin.reason else [])
        self.verdicts["unjudged" if verdict is None else "passed" if verdict.passed else "failed"] += 1
        self.reasons.update([f"unjudged: {origin.interruption}"] if origin.interruption and not verdict else [])
        self.agents[trajectory.actor] += 1


class Batch:
    """The trajectories of one import. Two are the same only if their entries in the log are."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._by_entry: defaultdict[str, dict[str, str]] = defaultdict(dict)
        """The id under each task."""
        self._older = OlderImports(run.trajectories)
        for stored in run.trajectories:
            if stored.origin and stored.origin.entry:
                self._by_entry[stored.origin.entry][stored.task_id] = stored.id
        checks = run.checks if (run.folder / "checks.jsonl").is_file() else ()
        self._played = {record.trajectory_id for log in (run.branches, run.rows) for record in log}
        self._played |= {check.trajectory_id for check in checks if check.status in ("reproduces", "drifts")}
        self.ids: list[str] = []
        self.added: set[str] = set()
        self._successors: dict[str, str] = {}
        """For records that were made before their task was known."""

    def store(self, trajectory: Trajectory, agent: Agent, transcript: Transcript) -> None:
        assert trajectory.origin and trajectory.origin.entry
        run, task, held = self._run, trajectory.task_id, self._by_entry[trajectory.origin.entry]
        vague = {UNKNOWN, transcript.guessed_task_id} - {task}
        if task not in held and (older := self._older.claim(trajectory, transcript.logged, vague)):
            held[older.task_id] = older.id
        name = held.get(task) or (next(reversed(held.values()), None) if task == UNKNOWN else None)
        if name is None:
            # Trials that went alike are told apart by their entries.
            taken = run.trajectories.get(trajectory.id)
            name = held[task] = f"{task}-{trajectory.origin.entry[:8]}" if taken else trajectory.id
        trajectory = trajectory.model_copy(update={"id": name})
        stored = run.trajectories.get(name)
        judged_since = stored and not stored.verdict and trajectory.verdict
        if stored is None:
            run.trajectories.put(trajectory.model_copy(update={"actor": _enrol(run, agent)}))
            self.added.add(name)
        elif agent.chosen and agent.chosen != run.header.agents[stored.actor].chosen:
            raise BadInput(
                f"{run.folder} has {stored.id} already, with other settings. Give these to `curator repair`, "
                "or import into a new run."
            )
        elif stored.task_id == task and (trajectory.calls_tools > stored.calls_tools or judged_since):
            # It was stored as text, before its world was known, or without its verdict.
            run.trajectories.put(trajectory.model_copy(update={"actor": stored.actor}))
        self.ids.append(name)
        run.count("trajectories", name, reused=stored is not None)
        if task != UNKNOWN:
            self._successors.pop(name, None)
            self._successors |= {old: name for own, old in held.items() if own in vague and old not in self._played}

    def conclude(self, result: Imported) -> None:
        run = self._run
        if self._successors:
            self._supersede()
        learn_conventions(run)
        result.added = len(self.added - self._successors.keys())
        result.known = len(self.ids) - result.added
        result.reused = len(set(self.ids) - self.added)
        for name in dict.fromkeys(map(self._latest, self.ids)):
            result.count(run.find(name))

    def _latest(self, name: str) -> str:
        while name in self._successors:
            name = self._successors[name]
        return name

    def _supersede(self) -> None:
        """Proposals were paid for, and pass to the successor. The trajectories go last, so that a retry finds them."""
        run = self._run
        answered = {(stored.system, stored.trajectory_id) for stored in run.proposals}
        for stored in run.proposals:
            if (stored.system, name := self._latest(stored.trajectory_id)) not in answered:
                run.proposals.put(stored.model_copy(update={"trajectory_id": name}))
        run.proposals.discard(lambda stored: stored.trajectory_id in self._successors)
        if (run.folder / "checks.jsonl").is_file():
            run.checks.discard(lambda check: check.trajectory_id in self._successors)
        run.trajectories.discard(lambda trajectory: trajectory.id in self._successors)


@contextmanager
def open_batch(folder: Path, result: Imported) -> Iterator[Batch]:
    """What was stored is concluded even if the import stops."""
    with write_run(folder) as run:
        if run.header.pool or (len(run.trajectories) and not run.header.agents):
            raise BadInput(f"{folder} holds episodes that were played here. Import into a run of its own.")
        batch = Batch(run)
        try:
            yield batch
        finally:
            batch.conclude(result)


def _enrol(run: Run, agent: Agent) -> str:
    """The same model under other settings is another agent."""
    base, agents = agent.model or UNKNOWN, run.header.agents
    names = itertools.chain([base], (f"{base} ({number})" for number in itertools.count(2)))
    given = agent.model_dump(exclude={"settings"})
    name = next(own for own in names if agents.get(own, agent).model_dump(exclude={"settings"}) == given)
    if name not in agents:
        run.update(agents=agents | {name: agent})
    return name
