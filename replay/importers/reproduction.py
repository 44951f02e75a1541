"""Runs recorded code again, with no model, to see whether it does what its record says."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix

from replay.actions.code import extract_code
from replay.actions.formats import with_outcome
from replay.actions.tool_calls import tool_step
from replay.branching.replayer import wrong_world
from replay.branching.scheduling import for_each
from replay.errors import Fault
from replay.importers.harness.inference import RULES, learn_conventions
from replay.importers.harness.output_wrapper import before_cut
from replay.importers.worlds import fit_to
from replay.progress import Progress
from replay.protocols import Engine, Judgement, Outcome, Result, Task, Unrepeatable, closed_after
from replay.records import Check, Step, Trajectory
from replay.settings.loader import validate
from replay.settings.schema import ActorSettings
from replay.store.run import Run
from replay.worlds.fresh_values import FreshValues
from replay.worlds.prefix import divergence, run_again, same_output
from replay.worlds.shell import ShellEngine, for_actor

_RANKS = ("reproduces", "drifts", "diverges")
_EXCERPT = 80


@dataclass(frozen=True)
class _Rerun:
    steps: Sequence[Step]
    outcomes: Sequence[Outcome]
    judgement: Judgement
    renewed: list[int]
    """The steps whose results had fresh ids or times. `outcomes` has the recorded ones in their place."""


async def check_all(
    run: Run,
    engine: Engine,
    identity: str,
    ids: Sequence[str],
    concurrency: int,
    progress: Progress,
    *,
    shell: bool = False,
) -> None:
    """Store a check for each trajectory, and fill in what its log lacked. A `shell` world runs commands."""
    advance = progress.stage("Checking trajectories", len(ids))

    async def check(trajectory_id: str) -> None:
        trajectory = run.find(trajectory_id)
        own = for_actor(engine, _actor_of(run, trajectory)) if shell else engine
        # Other rules are tried only where the code was taken from the replies by a guess.
        guessed = trajectory.origin is not None and not trajectory.origin.has_code
        other_rules = guessed and "code_rule" not in run.header.agents[trajectory.actor].chosen
        result, completed = await check_one(own, identity, trajectory, other_rules)
        if completed != trajectory:
            run.trajectories.put(completed)
        run.checks.put(result)
        advance(1)

    await for_each(ids, check, concurrency)
    if run.header.agents:
        learn_conventions(run)


def _actor_of(run: Run, trajectory: Trajectory) -> ActorSettings:
    played, agent = run.header.actors.get(trajectory.actor), run.header.agents.get(trajectory.actor)
    stored = played.settings.get("actor") if played else agent.settings if agent else None
    return validate(ActorSettings, stored if isinstance(stored, dict) else {})


async def check_one(
    engine: Engine, identity: str, trajectory: Trajectory, other_rules: bool
) -> tuple[Check, Trajectory]:
    """The check, and the trajectory with its gaps filled."""
    blank = Check(trajectory_id=trajectory.id, engine=identity, status="quarantined")
    if not trajectory.replayable:
        return not_replayable(trajectory, identity), trajectory
    tried: list[tuple[Check, _Rerun]] = []
    try:
        task = engine.task(trajectory.task_id)
        trajectory = fit_to(task, trajectory)
        if reason := wrong_world(trajectory, task):
            raise Fault(reason)
        for steps in _readings(trajectory, task, other_rules and not trajectory.calls_tools):
            rerun = await _rerun(engine, task, steps)
            check = _compare(blank, trajectory, rerun, exact=task.exact, shell=isinstance(engine, ShellEngine))
            tried.append((check, rerun))
            if check.status == "reproduces":
                break
    except (Fault, Unrepeatable) as fault:
        return blank.model_copy(update={"reason": str(fault)}), trajectory
    check, rerun = min(tried, key=lambda one: (_RANKS.index(one[0].status), len(one[0].drift)))
    return _fill(check, trajectory, rerun, engine.task(task.id)) if trajectory.origin else (check, trajectory)


def not_replayable(trajectory: Trajectory, identity: str) -> Check:
    assert trajectory.origin
    return Check(trajectory_id=trajectory.id, engine=identity, status="not replayable", reason=trajectory.origin.reason)


def _readings(trajectory: Trajectory, task: Task, other_rules: bool) -> Iterator[list[Step]]:
    last = [call for step in trajectory.steps[-1:] if trajectory.origin for call in step.calls or ()]
    # smolagents gives its answer to a tool of its own, which a world need not have.
    if [call.name for call in last] == ["final_answer"] and "'final_answer'" not in str(task.tools):
        yield [*trajectory.steps[:-1], tool_step(last[0].result or "", [])]
    recorded = tuple(step.code for step in trajectory.steps)
    others = (tuple(extract_code(step.reply, rule) for step in trajectory.steps) for rule in RULES if other_rules)
    for codes in dict.fromkeys([recorded, *(codes for codes in others if not any("```" in code for code in codes))]):
        yield [step.model_copy(update={"code": code}) for step, code in zip(trajectory.steps, codes, strict=True)]


async def _rerun(engine: Engine, task: Task, steps: Sequence[Step]) -> _Rerun:
    fresh = FreshValues() if task.exact else None
    outcomes, renewed = [], []
    async with closed_after(await engine.open(task.id)) as world:
        for step_id, step in enumerate(steps):
            outcome, is_renewed = await run_again(world.execute, step, fresh)
            outcomes.append(outcome)
            if is_renewed:
                renewed.append(step_id)
            if outcome.ending not in (None, "completed"):
                break
        return _Rerun(steps, outcomes, await world.judge(), renewed)


def _compare(check: Check, trajectory: Trajectory, rerun: _Rerun, *, exact: bool, shell: bool) -> Check:
    origin, verdict = trajectory.origin, rerun.judgement.verdict
    missing = origin.missing_outputs if origin else []
    drift, step_id, reason = [], None, None
    # A user's last word, such as a goodbye, got no reply, so a world need not have it.
    steps = [*trajectory.steps[:-1], *(step.model_copy(update={"followup": []}) for step in trajectory.steps[-1:])]
    for index, (step, outcome) in enumerate(zip(steps, rerun.outcomes, strict=False)):
        if index == len(rerun.outcomes) - 1 < len(trajectory.steps) - 1:
            step_id, reason = index, f"step {index} now ends the episode ({outcome.ending})"
        elif step.calls is None and (index in missing or _same(step.output, outcome.output)):
            continue
        elif how := divergence(step, outcome, exact=exact, shell=shell):
            step_id, reason = index, f"step {index} {how}"
        elif same_output(step, outcome) and index not in rerun.renewed:
            continue
        else:
            drift.append(index)
            continue
        break
    recorded = origin.verdict if origin else trajectory.verdict
    # Many logs hold a reward of 0 or 1 and no score.
    if not reason and recorded and (recorded.passed != verdict.passed if origin else not recorded.agrees_with(verdict)):
        flags = "".join(f", for it reaches for the {flag.replace('_', ' ')}" for flag in rerun.judgement.flags)
        reason = f"it {recorded.describe()} on record and {verdict.describe()} now{flags}"
    step_id = next(iter(drift), None) if step_id is None else step_id
    shown = {} if step_id is None else _excerpts(trajectory.steps[step_id], rerun.outcomes[step_id])
    shown = {} if shown.get("recorded") == shown.get("now") else shown
    status = "diverges" if reason else "drifts" if drift else "reproduces"
    fields = {"status": status, "step_id": step_id, "reason": reason, "drift": drift, "verdict": verdict}
    return check.model_copy(update=fields | shown)


def _same(recorded: str, now: str) -> bool:
    """A harness may have cut the one, and the engine the other."""
    kept, made = before_cut(recorded), before_cut(now)
    cut_alike = (kept and now.startswith(kept.rstrip())) or (made and recorded.startswith(made))
    return recorded.strip() == now.strip() or bool(cut_alike)


def _excerpts(step: Step, outcome: Outcome) -> dict[str, str]:
    recorded, now = step.output, with_outcome(step, outcome).output
    start = max(len(commonprefix([recorded, now])) - _EXCERPT // 2, 0)
    excerpt = slice(start, start + 3 * _EXCERPT)
    return {"recorded": recorded[excerpt].rstrip(), "now": now[excerpt].rstrip()}


def _fill(check: Check, trajectory: Trajectory, rerun: _Rerun, task: Task) -> tuple[Check, Trajectory]:
    """Only from a rerun that went as the record did: any other says nothing of the agent's episode."""
    origin = trajectory.origin
    assert origin
    if check.status == "diverges":
        steps = [
            s.model_copy(update={"output": "", "failed": False}) if i in origin.missing_outputs and not s.calls else s
            for i, s in enumerate(trajectory.steps)
        ]
        unfilled = {"instruction": task.instruction, "steps": steps, "verdict": origin.verdict}
        return check, trajectory.model_copy(update=unfilled)
    steps = [
        _completed(step, now, drifts=index in check.drift, has_prompt=origin.has_prompt)
        for index, (step, now) in enumerate(zip(rerun.steps, rerun.outcomes, strict=True))
    ]
    ended = any(outcome.ending for outcome in rerun.outcomes[-1:])
    if origin.interruption and not origin.verdict and not rerun.judgement.verdict.passed and not ended:
        # The agent had not finished, so the failure would be that of the infrastructure.
        check = check.model_copy(update={"verdict": None, "reason": f"it gets no verdict: {origin.interruption}"})
    filled = [f"output {index}" for index in origin.missing_outputs]
    filled += ["verdict"] if check.verdict and not origin.verdict else []
    fields: dict[str, object] = {"instruction": task.instruction, "steps": steps, "verdict": check.verdict}
    fields |= {"flags": [*rerun.judgement.flags], "tools": trajectory.tools or list(task.tools)}
    return check.model_copy(update={"filled": filled}), trajectory.model_copy(update=fields)


def _completed(step: Step, outcome: Outcome, *, drifts: bool, has_prompt: bool) -> Step:
    """The results and the user's words that a log has are what its agent saw, so they stay."""
    now = with_outcome(step, outcome)
    if step.calls is None:
        return step.model_copy(update={"wrote": now.wrote}) if drifts else now
    results = [
        Result(new.result or "" if old.result is None else old.result, new.failed)
        for old, new in zip(step.calls, now.calls or (), strict=True)
    ]
    followup = step.followup or (() if has_prompt else outcome.followup)
    return with_outcome(step, replace(outcome, results=results, followup=followup))
