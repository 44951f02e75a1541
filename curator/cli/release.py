"""`curator campaign` and `curator adapters`."""

from pathlib import Path
from typing import Annotated

from rich.markdown import Markdown
from typer import Argument, Exit, Option, Typer

from curator.campaign import manifest
from curator.campaign.arm_results import ArmResults
from curator.campaign.campaign import ARMS_ON_DEV, open_campaign
from curator.campaign.release import check_release, release, release_actor
from curator.cli.launch import as_rank_zero
from curator.cli.options import PLAY, ConfigFile, Json, takes
from curator.cli.report import print_summary
from curator.cli.terminal import new_table, note, plain, print_json, progress_bars, say
from curator.cli.terminal import out as console
from curator.curators import provenance
from curator.evaluation.summary import summarise
from curator.plan.choices import Choices
from curator.repair.repeats import rows_of
from replay.errors import BadInput, Fatal
from replay.files import bundled
from replay.store.run import read_run

commands, _adapters = Typer(), Typer(no_args_is_help=True)
commands.add_typer(_adapters, name="adapters", help="The released models, and their manifest.")
Root = Annotated[
    Path | None, Argument(metavar="[DIR]", help="A release. Default: this folder if it is one, else the built-in one.")
]


@commands.command()
@takes("out", "seed", *PLAY)
def campaign(
    chosen: Choices,
    path: ConfigFile,
    stage: Annotated[str | None, Option(metavar="NAME", help="Only this stage, and those that it needs.")] = None,
    into: Annotated[Path | None, Option(metavar="DIR", help="Where the release goes. Default: OUT/release.")] = None,
    as_json: Json = False,
) -> None:
    """Run every stage from the actors to the twelve adapters and their Dev tables, skipping what is up to date."""
    chosen = Choices.of_command(path, {}, None) + chosen.under("canopy", "actor")
    with as_rank_zero(), progress_bars() as progress, open_campaign(chosen, progress) as it:
        if stage and stage not in it.goals:
            raise BadInput(f"there is no stage {stage!r}. The stages are: {', '.join(it.goals)}")
        root = into or it.out / "release"
        with_curators, with_arms = stage in (None, "dev"), stage in (None, ARMS_ON_DEV)
        if with_curators or with_arms:
            check_release(it, root)
        for name in [stage] if stage else it.goals:
            it.goals[name]()
        result: dict[str, object] = {"ran": it.stages.ran}
        if with_curators:
            result |= {"release": str(root), "dev": str(it.dev), **release(it, root, with_arms=with_arms).model_dump()}
        elif with_arms:
            release_actor(it, root)
        if arms := with_arms and it.arms and ArmResults.of(it.arms):
            result |= {"release": str(root), "actor_arms": arms.model_dump()}
    result["reused"] = it.stages.reused
    note(f"Reused {len(it.stages.reused)} of {len(it.stages.receipts)} stages.")
    if as_json:
        print_json(result)
    elif not with_curators:
        say(f"{stage} is done. Stages run: {', '.join(it.stages.ran) or 'none, as all were up to date'}.")
        if arms:
            console.print(Markdown(arms.to_markdown()))
            say(f"The release: {root}")
    else:
        with read_run(it.dev) as run:
            print_summary(summarise(rows_of(run)), list(run.header.notes.values()), "table")
        if arms:
            console.print(Markdown(arms.to_markdown()))
        say(f"Chosen on validation: {it.chosen}. The release: {root}\nFor report.html: curator report {it.dev}")
    if lost := {name: receipt.quarantined for name, receipt in it.stages.receipts.items() if receipt.quarantined}:
        counts = ", ".join(f"{count} in {name}" for name, count in lost.items())
        note(f"Work was quarantined, and not scored: {counts}. Running again retries all but training's.", "yellow")
        raise Exit(3)


def _root(given: Path | None) -> Path:
    return given or (Path() if Path(manifest.FILE).is_file() else bundled(""))


@_adapters.command("list")
def list_adapters(root: Root = None, as_json: Json = False) -> None:
    """List the models, with what each was trained from."""
    root = _root(root)
    folders = sorted(file.parent for file in (root / "adapters").rglob(provenance.FILE))
    found = {
        folder.relative_to(root).as_posix(): own for folder in folders if (own := provenance.read_provenance(folder))
    }
    if not found:
        raise BadInput(f"there is no model with a {provenance.FILE} under {root / 'adapters'}")
    if as_json:
        print_json(
            {"root": str(root.absolute()), "adapters": [{"path": p, **own.model_dump()} for p, own in found.items()]}
        )
        return
    table = new_table("folder", "role", "system", "starts from")
    for column in table.columns:
        column.overflow = "fold"
    for name, own in found.items():
        table.add_row(*map(plain, (name, own.role, own.system or "", own.parent or own.base or "")))
    console.print(table)
    if any(own.starter for own in found.values()):
        say("Those that start from the starter base fit no other, and are not CuratorRL's.", "dim")


@_adapters.command()
def verify(root: Root = None, as_json: Json = False) -> None:
    """Check every file in adapters/, prompts/ and results/ against MANIFEST.json."""
    files, problems = manifest.verify(root := _root(root))
    if as_json:
        print_json({"files": files, "problems": problems})
    else:
        say("\n".join(problems) or f"All {files} files are as {root / manifest.FILE} lists them.")
    if problems:
        raise Fatal(f"{len(problems)} file(s) do not match {root / manifest.FILE}")


@_adapters.command()
def record(
    origin: Annotated[str, Option(metavar="TEXT", help="What made the files that are new or changed.")],
    root: Annotated[Path, Argument(metavar="[DIR]", help="A release.")] = Path(),
) -> None:
    """Bring MANIFEST.json up to date with the files as they are."""
    if not any((root / folder).is_dir() for folder in manifest.FOLDERS):
        raise BadInput(f"{root} is not a release: it has none of {', '.join(manifest.FOLDERS)}")
    say(f"Recorded {len(manifest.record(root, origin))} new or changed file(s) in {root / manifest.FILE}.")
