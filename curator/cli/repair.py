"""`curator replay` and `curator repair`."""

from collections.abc import Mapping
from typing import Annotated

from typer import Option

from curator.cli.options import (
    CURATOR,
    PLAY,
    DryRun,
    Json,
    OtherActor,
    RunFolder,
    Which,
    exit_if_quarantined,
    flag,
    takes,
)
from curator.cli.report import report_on, updating
from curator.cli.running import run_command
from curator.cli.terminal import note, print_json, say
from curator.cli.views import print_estimate, print_repair, usage_json
from curator.commands.repair import estimate_repair, propose_repairs, repair_failures
from curator.commands.repairer import RepairOrder
from curator.commands.replay import OWN_HINT, replay_repair
from curator.commands.stored_runs import check_hint
from curator.plan.choices import Choices
from curator.plan.runs import RunPlan
from curator.repair.earlier import reused_in
from curator.repair.rows import System, stored_proposals
from replay.records import Proposal, Repair, Usage
from replay.store.run import Run, read_run, require_run

SystemName = Annotated[str | None, Option(metavar="NAME", help="The name that its rows go under.")]
_WITH_REASON = flag(
    "curator.sees_reason", "", "Show the curator the check's reason. Its rows say so.", bool, "--with-reason"
)
UNPROVEN = "These repairs are unproven: none was replayed, and an untested hint harms about as often as it helps."


@takes("swe_tasks", "token_budget", "config", *PLAY)
def replay(
    chosen: Choices,
    folder: RunFolder,
    which: Which,
    step: Annotated[int, Option(metavar="I", help="The step to go back to, from 0.")],
    hint: Annotated[str, Option(metavar="TEXT", help="What to tell the actor there.")],
    system: SystemName = None,
    other_actor: OtherActor = False,
    as_json: Json = False,
) -> None:
    """Try a hint of your own: HINT against BASE, from the same checkpoint and seeds."""
    check_hint(hint)
    require_run(folder)
    with updating(folder) as run:
        plan = RunPlan(run, chosen, None, other_actor)
        proposal = Proposal(raw=hint, repair=Repair(step_id=step, repair_hint=hint))
        row, _ = run_command(replay_repair, plan, which, proposal, system or OWN_HINT)
        if not (trajectory := run.find(which)).failed:
            why = "did not fail" if trajectory.verdict else "has no verdict before `curator check`"
            if not trajectory.verdict and trajectory.origin and trajectory.origin.interruption:
                why = f"has no verdict ({trajectory.origin.interruption})"
            note(f"{trajectory.id} {why}, so its branches are kept but it gets no row.", "yellow")
        if as_json:
            print_json(row.model_dump())
        else:
            print_repair(run, row)
    exit_if_quarantined([] if row.complete else [row.reason], "row")


@takes(*CURATOR, "swe_tasks", "token_budget", "config", *PLAY, with_reason=_WITH_REASON)
def repair(
    chosen: Choices,
    folder: RunFolder,
    system: SystemName = None,
    candidates: Annotated[
        int, Option(metavar="K", min=1, max=64, help="Propose K repairs, and let replay choose.")
    ] = 1,
    which: Annotated[
        list[str] | None, Option("--id", metavar="TRAJECTORY|TASK", help="Only this failure. May be repeated.")
    ] = None,
    limit: Annotated[int | None, Option(metavar="N", min=1, help="Only the first N failures.")] = None,
    no_replay: Annotated[bool, Option("--no-replay", help="Only propose. Needs no actor and no task data.")] = False,
    other_actor: OtherActor = False,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Have a curator propose a repair for each failure, and replay it."""
    require_run(folder)
    order = RepairOrder(which or (), limit, system, candidates)
    with read_run(folder) if dry_run else updating(folder) as run:
        plan = RunPlan(run, chosen, None, other_actor)
        if dry_run:
            return print_estimate(estimate_repair(plan, order, replays=not no_replay), "failures to repair", as_json)
        done, session = run_command(propose_repairs if no_replay else repair_failures, plan, order)
        if no_replay:
            _print_proposals(run, done.system, done.ids, session.usage, as_json)
        else:
            note(f"The report: {report_on(run, as_json=as_json, usage=session.usage)}")
        if done.spent:
            raise done.spent
    exit_if_quarantined(done.faults, "proposal" if no_replay else "row")


def _print_proposals(run: Run, system: System, ids: list[str], usage: Mapping[str, Usage], as_json: bool) -> None:
    found = [(name, stored.proposal) for name in ids for stored in stored_proposals(run, system, name)]
    if as_json:
        entries = [
            {"trajectory_id": name, "status": "unproven" if p.repair else "abstained" if p.abstained else "invalid"}
            | p.model_dump(include={"repair", "raw", "reason"})
            for name, p in found
        ]
        result = {"system": system.name, "proven": False, "proposals": entries}
        print_json(result | {"usage": usage_json(usage), "reused": reused_in(run)})
        return
    for name, proposal in found:
        said = f"unproven, step {proposal.repair.step_id}: {proposal.repair.repair_hint}" if proposal.repair else None
        say(f"{name}  {said or ('abstained' if proposal.abstained else f'invalid, {proposal.reason}')}")
    can = any(run.find(name).replayable for name in ids)
    say(f"\n{UNPROVEN}" + " With their world and actor, and without --no-replay, it replays them." * can, "yellow")
