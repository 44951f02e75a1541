"""Estimates the requests and tokens that a command would use, for `--dry-run`. No model is asked."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from curator.curators.protocol import CuratorSettings
from curator.repair.search import finalists, screening_seeds
from replay.actions.conversation import exchange, opening
from replay.branching.replayer import branch_keys
from replay.endpoints.token_budget import CHARS_PER_TOKEN, guess_tokens
from replay.errors import Fault
from replay.protocols import Task, TaskSet
from replay.records import Repair, Trajectory, Usage
from replay.settings.prompts import Prompt
from replay.settings.schema import ActorSettings
from replay.store.run import Run, proposal_key

_USUAL_STEPS, _USUAL_REPLY, _USUAL_OUTPUT = 12, 200, 800
_PROPOSAL_TOKENS = 60


@dataclass
class Estimate:
    basis: str
    pieces: int = 0
    """How many episodes or failures there are to work on."""
    usage: dict[str, Usage] = field(default_factory=dict)
    most_requests: int = 0
    """The number of requests if every episode used all its turns."""

    @property
    def total(self) -> Usage:
        return sum(self.usage.values(), Usage())

    def add(self, role: str, usage: Usage, most_requests: int) -> None:
        self.usage[role] = self.usage.get(role, Usage()) + usage
        self.most_requests += most_requests


def _scaled(usage: Usage, factor: float) -> Usage:
    return Usage(**{key: round(value * factor) for key, value in usage.model_dump().items()})


def _mean(usages: Sequence[Usage], times: float = 1) -> Usage:
    return _scaled(sum(usages, Usage()), times / len(usages))


def _from_each_step(trajectory: Trajectory, actor: ActorSettings, *, caches: bool = False) -> list[Usage]:
    """For each checkpoint, the usage from there to the end. Missing token counts are guessed from the text's length.

    A server that `caches`, and did not play this trajectory, is taken to keep each request for the next.
    """
    has_prompt = trajectory.origin is None or trajectory.origin.has_prompt
    context = (
        guess_tokens(trajectory.messages)
        if has_prompt
        else round(Prompt(actor.prompt).path.stat().st_size / CHARS_PER_TOKEN)
    )
    turns: list[Usage] = []
    guesses_cache = caches and not any(step.cached_tokens for step in trajectory.steps)
    for step in trajectory.steps:
        context = step.prompt_tokens or (guess_tokens(step.saw) if step.saw else context)
        written = step.tokens or round(len(step.reply) / CHARS_PER_TOKEN)
        cached = min(turns[-1].prompt_tokens, context) if guesses_cache and turns else step.cached_tokens
        turns.append(Usage(requests=1, prompt_tokens=context, tokens=written, cached_tokens=cached))
        context += guess_tokens(exchange(step, actor))
    return list(itertools.accumulate(reversed(turns)))[::-1] or [Usage()]


def _of_branches(costs: Sequence[Usage], step_id: int, branches: int, cached: int) -> Usage:
    """So many branches from one step, of which `cached` find their first prompt in the server's cache."""
    later = costs[step_id + 1] if step_id + 1 < len(costs) else Usage()
    first_prompt = costs[step_id].prompt_tokens - later.prompt_tokens
    found = branches * later.cached_tokens + cached * first_prompt
    return _scaled(costs[step_id], branches).model_copy(update={"cached_tokens": found})


def estimate_collection(
    tasks: TaskSet, actor: ActorSettings, task_ids: Sequence[str], played: Sequence[Trajectory]
) -> Estimate:
    """`task_ids` has an entry for each episode to play. `played` are some that the actor has played before."""
    if played:
        basis = f"Episodes are taken to be like the {len(played)} that this run holds."
        each = [_mean([_from_each_step(trajectory, actor)[0] for trajectory in played])] * len(task_ids)
    else:
        steps, reply = min(_USUAL_STEPS, actor.max_turns), min(_USUAL_REPLY, actor.turn_tokens)
        output = min(_USUAL_OUTPUT, round(actor.output_chars / CHARS_PER_TOKEN))
        basis = (
            f"An episode is assumed to take {steps} steps, with replies of {reply} tokens and outputs of {output}. "
            "Play a few tasks first for an estimate from their real size."
        )
        prompt, growth = Prompt(actor.prompt), (reply + output) * steps * (steps - 1) // 2
        firsts = {task.id: guess_tokens(opening(prompt, task)) for task in _sound_tasks(tasks, set(task_ids))}
        each = [
            Usage(requests=steps, prompt_tokens=steps * firsts.get(task_id, 0) + growth, tokens=steps * reply)
            for task_id in task_ids
        ]
    return Estimate(basis, len(task_ids), {"actor": sum(each, Usage())}, len(task_ids) * actor.max_turns)


@dataclass(frozen=True)
class Labelling:
    """How much work one failure is."""

    asked: dict[str, int]
    """Proposals, by the role of the model that makes them."""
    branches: float


def estimate_labelling(
    collection: Estimate, actor: ActorSettings, work: Labelling, failures: int, like: Sequence[Trajectory]
) -> Estimate:
    """Adds to `collection` the labelling of so many failures. `like` are some that the actor has made before."""
    whole, branches = collection.usage["actor"], round(failures * work.branches)
    if like:
        costs = [_from_each_step(trajectory, actor) for trajectory in like]
        replays, read = _mean([*itertools.chain(*costs)], branches), _mean([own[-1] for own in costs]).total
    else:
        # A branch is half an episode, and a curator reads twice as much as the actor does in an average turn.
        replays = _scaled(whole, branches / 2 / max(collection.pieces, 1))
        read = round(2 * whole.prompt_tokens / max(whole.requests, 1))
    basis = f"{collection.basis} A failure is taken to need {work.branches:.0f} branches, each from a step at random."
    estimate = Estimate(basis, failures, dict(collection.usage), collection.most_requests)
    estimate.add("actor", replays, branches * actor.max_turns)
    for role, count in work.asked.items():
        one = Usage(requests=1, prompt_tokens=read, tokens=_PROPOSAL_TOKENS)
        estimate.add(role, _scaled(one, failures * count), failures * count)
    return estimate


def _sound_tasks(tasks: TaskSet, task_ids: set[str]) -> list[Task]:
    sound = []
    for task_id in task_ids:
        try:
            sound.append(tasks.task(task_id))
        except Fault:
            continue
    return sound


@dataclass
class RepairEstimator:
    """Adds up the cost of repairing some failures. Work that the run already holds is not counted."""

    run: Run
    curator: CuratorSettings
    system: str
    candidates: int
    seeds: Sequence[int]
    estimate: Estimate = field(
        default_factory=lambda: Estimate(
            "A branch is taken to go on as its trajectory did, from the step that is proposed or else from any alike. "
            "A curator's thinking is not counted."
        )
    )

    def __post_init__(self) -> None:
        self._form = self.curator.form("joint")

    def add(self, trajectory: Trajectory, actor: ActorSettings | None) -> None:
        """Count one failure. Without an `actor`, as for `--no-replay`, count only the curator's requests."""
        row = self.run.rows.get((self.system, trajectory.id))
        if row and row.complete:
            return
        stored = [self.run.proposals.get(proposal_key(self.system, trajectory.id, n)) for n in range(self.candidates)]
        missing = stored.count(None)
        read = guess_tokens(next(self._form.inputs(self._form.task(trajectory), trajectory.steps)))
        self.estimate.add(
            "curator", _mean([Usage(requests=1, prompt_tokens=read, tokens=_PROPOSAL_TOKENS)], missing), missing
        )
        self.estimate.pieces += bool(missing or actor)
        if actor is None:
            return
        # Only a server that has reported cached tokens is counted on for them.
        caches = bool(self.run.header.usage.get("actor", Usage()).cached_tokens and (actor.url or actor.vllm))
        costs = _from_each_step(trajectory, actor, caches=caches)
        if self.candidates == 1 and stored[0]:
            for step_id, branches in Counter(self._unplayed(trajectory, stored[0].proposal.repair)).items():
                usage = _of_branches(costs, step_id, branches, branches - 1 if caches else 0)
                self.estimate.add("actor", usage, branches * (actor.max_turns - step_id))
            return
        # Candidates at one step share their BASE, and a search ends early if few help, so this errs on the high side.
        second = finalists(self.candidates) * (finalists(self.candidates) > 1) * (len(screening_seeds(self.seeds)) - 1)
        branches = 2 * (len(self.seeds) + (self.candidates + second) * (self.candidates > 1))
        cached = branches - self.candidates if caches else 0
        usages = [_of_branches(costs, step_id, branches, cached) for step_id in range(len(costs))]
        self.estimate.add("actor", _mean(usages), branches * actor.max_turns)

    def _unplayed(self, trajectory: Trajectory, repair: Repair | None) -> list[int]:
        entry = self.run.header.actors.get(trajectory.actor)
        keys = [key for pair in branch_keys(repair, self.seeds, None) for key in pair] if repair else []
        stored = (self.run.branch(entry.identity if entry else "", trajectory.id, *key) for key in keys)
        return [key[0] for key, branch in zip(keys, stored, strict=True) if not (branch and branch.verdict)]
