"""What a run cost, and what went wrong in it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from curator.repair.rows import draw_name
from replay.branching.replayer import branch_keys
from replay.records import Episode, Proposal, Step
from replay.store.run import Run

_ACTOR_ENDINGS = {
    "turns": "ran out of turns",
    "tokens": "ran out of tokens",
    "context": "ran out of context",
    "deadline": "hung",
    "memory": "passed the memory cap",
    "crash": "killed its process",
}


@dataclass
class Cost:
    pieces: int = 0
    requests: int = 0
    prompt_tokens: int = 0
    tokens: int = 0
    cached_tokens: int = 0


@dataclass
class RunCosts:
    costs: dict[str, Cost] = field(default_factory=dict)
    faults: Counter[str] = field(default_factory=Counter)
    """Quarantined work, by cause."""
    incidents: Counter[str] = field(default_factory=Counter)
    """Episodes that were judged, by what the actor did."""

    def charge(self, kind: str, requests: Sequence[Step | Proposal]) -> None:
        cost = self.costs.setdefault(kind, Cost())
        cost.pieces += 1
        cost.requests += len(requests)
        cost.prompt_tokens += sum(request.prompt_tokens for request in requests)
        cost.tokens += sum(request.tokens for request in requests)
        cost.cached_tokens += sum(request.cached_tokens for request in requests)

    def add(self, kind: str, episode: Episode) -> None:
        self.charge(kind, episode.steps)
        self.faults.update([episode.fault] if episode.fault else [])
        self.incidents.update(incidents(episode))


def incidents(episode: Episode) -> list[str]:
    ending = [_ACTOR_ENDINGS[episode.ending]] if episode.ending in _ACTOR_ENDINGS else []
    return [*ending, *(f"reached for the {flag.replace('_', ' ')}" for flag in episode.flags)]


def count_costs(run: Run) -> RunCosts:
    costs = RunCosts()
    for trajectory in run.trajectories:
        costs.add("trajectories, imported" if trajectory.origin else "trajectories", trajectory)
    for stored in run.proposals:
        if not stored.control:
            costs.charge("proposals", [stored.proposal])
    for branch in run.branches:
        costs.add("BASE branches" if branch.hint is None else "HINT branches", branch)
    costs.faults.update(row.reason for row in run.rows if row.status == "quarantined" and row.reason and not row.pairs)
    return costs


@dataclass
class SystemCost:
    """Tokens, read and written. BASE branches are shared by all systems, so none is charged for them."""

    curator_tokens: int = 0
    replay_tokens: int = 0


def system_costs(runs: Iterable[Run]) -> dict[str, SystemCost]:
    """A search is charged for every candidate, and for the replays that chose among them."""
    costs: dict[str, SystemCost] = defaultdict(SystemCost)
    for run in runs:
        candidates = defaultdict(list)
        for stored in run.proposals:
            if not stored.control:
                name = draw_name(stored) if "labels" in run.header.notes else stored.system
                costs[name].curator_tokens += stored.proposal.prompt_tokens + stored.proposal.tokens
                candidates[stored.system, stored.trajectory_id].append(stored.proposal.repair)
        for row in run.rows:
            played = branch_keys(row.repair, [pair.seed for pair in row.pairs], row.control) if row.repair else []
            for repair in filter(None, candidates[row.system, row.trajectory_id]):
                played += branch_keys(repair, row.search.seeds if row.search else [], None)
            branches = filter(None, (run.branch(row.identity, row.trajectory_id, *key) for key in dict(played)))
            costs[row.system].replay_tokens += sum(s.prompt_tokens + s.tokens for b in branches for s in b.steps)
    return costs
