"""`curator doctor` and `curator download`."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

from rich.text import Text
from typer import Argument, Context, Exit, Option

from curator.campaign.recipe import CampaignConfig
from curator.cli.diagnosis import examine_engine, examine_machine, examine_model
from curator.cli.options import CURATOR, PLAY, Json, takes
from curator.cli.terminal import note, out, plain, print_json, say
from curator.doctor.findings import Finding, Forecast
from curator.doctor.program_trial import try_program
from curator.plan.choices import Choices
from curator.plan.configs import SCHEMAS, schema_of
from curator.plan.resolver import RunSettings, plan_play
from curator.starter.recipe import BuildConfig
from curator.training.recipes import Offline
from curator.worlds import place_engine
from replay.files import expand
from replay.settings.engines import PROGRAM
from replay.settings.schema import ModelSettings
from replay.worlds.appworld.download import download_data
from replay.worlds.appworld.interpreter import find_interpreter

_STYLES = {"ok": "green", "warning": "yellow", "failed": "red"}


@takes("config", *CURATOR, *PLAY)
def doctor(
    chosen: Choices,
    context: Context,
    tasks: Annotated[str, Option(metavar="FILE", help="With --world swe, the tasks.")] = "",
    as_json: Json = False,
) -> None:
    """Check the engine, the data, the sandbox, the models and the devices, and say how to mend each.

    With --config, of any command, also take one tiny batch through each part that it names, and estimate the whole.
    """
    findings: list[Finding] = []

    async def show(examination: AsyncIterator[Finding]) -> None:
        async for finding in examination:
            findings.append(finding)
            if not as_json:
                _print(finding)

    asyncio.run(show(_rehearse(chosen, tasks) if context.params["config"] else _examine([chosen], tasks)))
    estimates = [finding.estimate for finding in findings if finding.estimate]
    whole = Forecast.of_all(estimates) if estimates else None
    if whole and not as_json:
        say(f"{whole}. It is scaled up from one small batch, so it is rough.")
    healthy = all(finding.status != "failed" for finding in findings)
    if as_json:
        print_json({"ok": healthy, "findings": [asdict(finding) for finding in findings], "estimate": whole})
    if not healthy:
        raise Exit(1)


def _print(finding: Finding) -> None:
    status = Text(f"{finding.status:8}", _STYLES[finding.status])
    out.print(Text.assemble(status, f"{finding.subject:8} ", plain(finding.detail)), soft_wrap=True)
    for line in filter(None, (finding.remedy, finding.estimate)):
        say(f"{'':17}{line}", "dim")


async def _examine(runs: Sequence[Choices], tasks: str) -> AsyncIterator[Finding]:
    """Each of `runs` holds `RunSettings`. They share the engine of the first."""
    devices = set()
    for chosen in runs:
        given = chosen.read(RunSettings)
        engine = place_engine(given.engine, tasks)
        sound = True
        if chosen is runs[0]:
            async for finding in examine_engine(engine):
                sound &= finding.status != "failed"
                yield finding
        actor: ModelSettings = (
            given.actor if given.actor.name or given.actor.url else plan_play(chosen, tasks).settings.actor
        )
        both = {"actor": actor, "curator": given.curator}
        if engine.kind == PROGRAM:
            actor = both.pop("actor")
            devices |= {actor.device} if actor.name and not (actor.url or actor.vllm) else set()
            if sound:
                async for finding in try_program(plan_play(chosen, tasks)):
                    yield finding
        for role, model in both.items():
            if model.name or model.url:
                devices |= set() if model.url or model.vllm else {model.device}
                async for finding in examine_model(chosen, model, role, tasks):
                    yield finding
    for finding in examine_machine(devices):
        yield finding


async def _rehearse(chosen: Choices, tasks: str) -> AsyncIterator[Finding]:
    from curator.doctor.rehearsal import Rehearsal
    from curator.doctor.workload import Workload

    schema = schema_of(chosen, (*SCHEMAS, CampaignConfig, BuildConfig))
    # Beside the output folder, where a server that is to read trained weights must be able to.
    target = expand(getattr(chosen.read(schema), "out", "") or tempfile.gettempdir()).absolute()
    place = next(folder for folder in (target, *target.parents) if folder.is_dir())
    with tempfile.TemporaryDirectory(prefix=".rehearsal-", dir=place) as scratch:
        plan = Workload(Path(scratch))
        plan.add(chosen, schema)
        plan.actors = [replace(own, tasks=tasks or own.tasks) for own in plan.actors]
        runs = [chosen] if schema is RunSettings else [own.chosen for own in plan.actors]
        failed: set[str] = set()
        found: set[str] = set()
        async for finding in _examine(runs, plan.actors[0].tasks if plan.actors else tasks):
            (failed if finding.status == "failed" else found).add(finding.subject)
            yield finding
        # What has failed is not tried again. A file of shared settings need not name an actor.
        if failed - {"curator"} or (schema is RunSettings and "actor" not in found):
            plan.actors = []
            plan.trainings = [part for part in plan.trainings if issubclass(part.schema, Offline)]
        if "curator" in failed:
            plan.curators = []
        for finding in plan.problems:
            yield finding
        async for finding in Rehearsal(plan).run():
            yield finding


def download(
    folder: Annotated[Path, Argument(metavar="DIR", help="It gets a data/ folder, and is then an --appworld-root.")],
    appworld_python: Annotated[str, Option(metavar="EXE", help="Fetch the data for the AppWorld in this Python.")] = "",
    as_json: Json = False,
) -> None:
    """Fetch AppWorld's official tasks, through its own downloader."""
    interpreter = find_interpreter(appworld_python)
    note(f"Fetching the data of AppWorld {interpreter.version}…", "dim")
    root = download_data(expand(folder), interpreter)
    if as_json:
        print_json(
            {"root": str(root.path), "version": root.version, "tasks": len(root.task_ids()), "splits": root.splits()}
        )
    else:
        say(f"{len(root.task_ids())} tasks of version {root.version}. Use them with: --appworld-root {root.path}")
        say("Their licence allows them to be passed on only encrypted.", "dim")
