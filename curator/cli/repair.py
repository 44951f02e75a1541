"""`curator replay` and `curator repair`."""

import asyncio
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from curator.cli.import_logs import SweTasksFile, swe_tasks
from curator.cli.options import (
    Budget,
    CuratorName,
    CuratorUrl,
    CuratorVllm,
    DecoderName,
    DryRun,
    Json,
    OptionalConfig,
    OtherActor,
    PlayFlags,
    RunFolder,
    Which,
    exit_if_quarantined,
    with_play_flags,
)
from curator.cli.report import report_on
from curator.cli.terminal import note, print_json, progress_bars, say
from curator.cli.views import print_estimate, print_repair, usage_json
from curator.curators.from_settings import find_curator
from curator.curators.protocol import CuratorSettings
from curator.jobs.repairer import OWN_HINT, Repairer, ReplayOptions, Selection, check_own_system
from curator.jobs.resolver import RunSettings, run_engine, shared_settings, to_continue
from curator.jobs.stored_runs import (
    actors_to_replay,
    check_hint,
    check_step,
    continue_run,
    curator_layers,
    find_playable,
    known_engine,
    refuse_tests,
    require_replayable,
)
from curator.jobs.worlds import STARTER
from curator.repair.cost_estimate import Estimate, RepairEstimator
from curator.repair.earlier import reused_in
from curator.repair.rows import System, Unanswered, make_row, stored_proposals
from replay.endpoints.token_budget import Meter
from replay.errors import BadInput, Spent
from replay.records import Proposal, Repair, Row
from replay.settings.layers import Layers
from replay.store.run import Run, read_run, require_run, write_run
from replay.store.usage_log import accounted
from replay.worlds.appworld.root import Root

SystemName = Annotated[str | None, Option(metavar="NAME", help="The name that its rows go under.")]
UNPROVEN = "These repairs are unproven: none was replayed, and an untested hint harms about as often as it helps."


@with_play_flags
def replay(
    flags: PlayFlags,
    folder: RunFolder,
    which: Which,
    step: Annotated[int, Option(metavar="I", help="The step to go back to, from 0.")],
    hint: Annotated[str, Option(metavar="TEXT", help="What to tell the actor there.")],
    system: SystemName = None,
    tasks: SweTasksFile = None,
    other_actor: OtherActor = False,
    token_budget: Budget = None,
    config: OptionalConfig = None,
    as_json: Json = False,
) -> None:
    """Try a hint of your own: HINT against BASE, from the same checkpoint and seeds."""
    check_hint(hint)
    require_run(folder)
    system = system or OWN_HINT
    with write_run(folder) as run:
        check_own_system(run, system)
        trajectory = find_playable(run, which)
        check_step(run, trajectory, which, step)
        chosen = flags.layers(config, token_budget=token_budget) + swe_tasks(tasks)
        setup, settings = continue_run(run, chosen, trajectory.actor, other_actor)
        require_replayable(setup, [trajectory])
        proposal = Proposal(raw=hint, repair=Repair(step_id=step, repair_hint=hint))

        async def play() -> Row:
            async with setup.replayer(run) as replayer:
                return await make_row(replayer, System(system), trajectory, proposal, settings.seeds)

        note(f"Replaying {trajectory.id} from step {step}…", "dim")
        row = asyncio.run(play())
        if trajectory.failed:
            run.rows.put(row)
        else:
            why = "did not fail" if trajectory.verdict else "has no verdict before `curator check`"
            if not trajectory.verdict and trajectory.origin and trajectory.origin.interruption:
                why = f"has no verdict ({trajectory.origin.interruption})"
            note(f"{trajectory.id} {why}, so its branches are kept but it gets no row.", "yellow")
        if as_json:
            print_json(row.model_dump())
        else:
            print_repair(run, row)
    exit_if_quarantined([] if row.complete else [row.reason], "row")


@dataclass(frozen=True)
class _Job:
    chosen: Layers
    system: str | None
    candidates: int
    selection: Selection
    other_actor: bool
    as_json: bool

    def repairer(self, run: Run) -> Repairer:
        model = find_curator(curator_layers(run, self.chosen))
        if (url := model.settings.url) and not self.chosen.read(RunSettings).curator.url:
            note(f"The curator is {model.settings.name} at {url}, which the run remembers.", "dim")
        return Repairer.choose(run, model, shared_settings(run, self.chosen).seeds, self.system, self.candidates)


@with_play_flags
def repair(
    flags: PlayFlags,
    folder: RunFolder,
    curator: CuratorName = None,
    decoder: DecoderName = None,
    curator_url: CuratorUrl = None,
    curator_vllm: CuratorVllm = None,
    system: SystemName = None,
    candidates: Annotated[
        int, Option(metavar="K", min=1, max=64, help="Propose K repairs, and let replay choose.")
    ] = 1,
    which: Annotated[
        list[str] | None, Option("--id", metavar="TRAJECTORY|TASK", help="Only this failure. May be repeated.")
    ] = None,
    limit: Annotated[int | None, Option(metavar="N", min=1, help="Only the first N failures.")] = None,
    no_replay: Annotated[bool, Option("--no-replay", help="Only propose. Needs no actor and no task data.")] = False,
    tasks: SweTasksFile = None,
    other_actor: OtherActor = False,
    dry_run: DryRun = False,
    token_budget: Budget = None,
    config: OptionalConfig = None,
    as_json: Json = False,
) -> None:
    """Have a curator propose a repair for each failure, and replay it."""
    require_run(folder)
    names = {"curator.name": curator, "curator.decoder": decoder, "curator.url": curator_url}
    names["curator.vllm"] = curator_vllm
    chosen = flags.layers(config, **names, token_budget=token_budget) + swe_tasks(tasks)
    job = _Job(chosen, system, candidates, Selection(which or (), limit), other_actor, as_json)
    if dry_run:
        with read_run(folder) as run:
            print_estimate(_estimate(run, job, replays=not no_replay), "failures to repair", as_json)
        return
    with write_run(folder) as run:
        (_propose if no_replay else _repair)(run, job)


def _repair(run: Run, job: _Job) -> None:
    options = ReplayOptions(job.chosen, Meter(shared_settings(run, job.chosen).token_budget), job.other_actor)
    setups, repairer = options.setups(run), job.repairer(run)
    setups[0].warn_if_out_of_depth(repairer.model)

    async def play() -> None:
        with progress_bars() as progress:
            plan = await options.plan(run, setups, job.selection, progress)
            repairer.bind(run)
            for setup, ids in (part for part in plan if part[1]):
                async with setup.replayer(run) as replayer:
                    await repairer.repair(replayer, ids, progress)

    try:
        asyncio.run(play())
    except Spent:
        note(f"The report: {report_on(run, as_json=job.as_json, usage=options.meter.usage)}")
        raise
    note(f"The report: {report_on(run, as_json=job.as_json, usage=options.meter.usage)}")
    exit_if_quarantined(repairer.faults(run), "row")


def _propose(run: Run, job: _Job) -> None:
    if run.header.pool:
        raise BadInput(f"{run.folder} is an evaluation. Continue it with `curator eval`.")
    settings, repairer, engine = shared_settings(run, job.chosen), job.repairer(run), known_engine(run, job.chosen)
    ids, meter = job.selection.ids(run, None, unjudged=True), Meter(settings.token_budget)
    if not engine.allow_test_hints:
        has_root = engine.root != STARTER and Path(engine.root, "data", "tasks").is_dir()
        refuse_tests(map(run.find, ids), Root(Path(engine.root)).test_tasks if has_root else set())
    if blind := sum(not run.find(name).instruction for name in ids):
        note(f"warning: {blind} log(s) do not state their task, so the curator sees only their steps.", "yellow")
    repairer.bind(run)

    async def propose() -> Unanswered:
        with progress_bars() as progress:
            async with accounted(run, meter), repairer.model.open() as curator:
                return await repairer.propose(run, curator, ids, settings.concurrency, meter, progress)

    try:
        lost = asyncio.run(propose())
    except Spent:
        _print_proposals(run, repairer.system, ids, meter, job.as_json)
        raise
    _print_proposals(run, repairer.system, ids, meter, job.as_json)
    exit_if_quarantined(list(lost.values()), "proposal")


def _print_proposals(run: Run, system: System, ids: list[str], meter: Meter, as_json: bool) -> None:
    found = [(name, stored.proposal) for name in ids for stored in stored_proposals(run, system, name)]
    if as_json:
        entries = [
            {"trajectory_id": name, "status": "unproven" if p.repair else "abstained" if p.abstained else "invalid"}
            | p.model_dump(include={"repair", "raw", "reason"})
            for name, p in found
        ]
        result = {"system": system.name, "proven": False, "proposals": entries}
        print_json(result | {"usage": usage_json(meter.usage), "reused": reused_in(run)})
        return
    for name, proposal in found:
        said = f"unproven, step {proposal.repair.step_id}: {proposal.repair.repair_hint}" if proposal.repair else None
        say(f"{name}  {said or ('abstained' if proposal.abstained else f'invalid, {proposal.reason}')}")
    can = any(run.find(name).replayable for name in ids)
    say(f"\n{UNPROVEN}" + " With their world and actor, and without --no-replay, it replays them." * can, "yellow")


def _estimate(run: Run, job: _Job, *, replays: bool) -> Estimate:
    """It needs no engine and no task data, nor an actor or a curator to be named."""
    settings, system = shared_settings(run, job.chosen), ""
    curator: CuratorSettings = settings.curator
    if (
        curator.name
        or "curator" in run.header.settings
        or (not run.header.agents and run_engine(run, job.chosen).root == STARTER)
    ):
        repairer = job.repairer(run)
        curator, system = repairer.model.settings, repairer.system.name
    names: list[str | None] = [*run.header.agents] if run.header.agents else [None]
    names = actors_to_replay(run, job.chosen, job.other_actor) if replays and settings.actor.name else names
    continued = (to_continue(run, job.chosen, name) for name in names)
    actors = {name: layers.read(RunSettings).actor for name, layers in continued if name}
    estimator = RepairEstimator(run, curator, system, job.candidates, settings.seeds)
    for trajectory in map(run.find, job.selection.ids(run, actors if replays else None, unjudged=True)):
        estimator.add(trajectory, actors[trajectory.actor] if replays else None)
    return estimator.estimate
