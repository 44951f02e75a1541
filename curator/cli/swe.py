"""`curator swe plant`."""

import asyncio
import json
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from curator.cli.options import Json
from curator.cli.terminal import note, print_json, progress_bars, say
from replay.errors import BadInput, Fatal
from replay.files import write_atomically
from replay.records import Record
from replay.store.jsonl import write_record
from replay.store.output_folder import claim, merging

commands = Typer(no_args_is_help=True, help="Software-engineering tasks.")
_PACKAGES, _TASKS, _MARKER = ["inflection==0.5.1"], "tasks.jsonl", "planting.json"


@commands.command()
def plant(
    out: Annotated[Path, Option(metavar="DIR", help="A new folder, for tasks.jsonl and the repositories.")],
    packages: Annotated[
        list[str] | None,
        Argument(
            metavar="[PACKAGE]…", help=f"Requirements for pip, source archives or folders. Default: {_PACKAGES[0]}."
        ),
    ] = None,
    count: Annotated[int, Option(metavar="N", min=1, max=1000, help="Tasks per package.")] = 4,
    seed: Annotated[int, Option(metavar="N", help="It decides which bugs are tried.")] = 0,
    as_json: Json = False,
) -> None:
    """Make tasks from Python packages, by planting bugs that their own tests catch."""
    from replay.worlds.swe import planting, sandbox, trees

    sandbox.require_sandbox()
    trees.require_git()
    if (out / _TASKS).exists():
        raise BadInput(f"{out} already has its {_TASKS}, which runs may rest on. Choose a new folder.")
    tasks: list[dict[str, object]] = []
    with claim(out, _MARKER), progress_bars() as progress, merging(out, "planting") as draft:
        if not (out / _MARKER).exists():
            write_record(out / _MARKER, Record())
        for package in packages or _PACKAGES:
            repository = planting.fetch(package, draft / "repos")
            if (out / "repos" / repository.name).exists():
                raise BadInput(f"{out / 'repos' / repository.name} exists, and stays as it is. Choose a new folder.")
            if any(task["repo"] == f"repos/{repository.name}" for task in tasks):
                raise BadInput(f"{repository.name} is given twice")
            planted = asyncio.run(planting.plant(repository, count, seed, progress))
            tasks += [task | {"repo": f"repos/{repository.name}"} for task in planted]
            if len(planted) < count:
                note(f"warning: the tests of {repository.name} caught only {len(planted)} usable bug(s).", "yellow")
        if not tasks:
            raise Fatal("no task was made. Try another --seed, or a package with more tests.")
        write_atomically(draft / _TASKS, (json.dumps({"format": 1, **task}).encode() + b"\n" for task in tasks))
    if as_json:
        print_json({"file": str(out / _TASKS), "tasks": len(tasks)})
    else:
        file = shlex.quote(str(out / _TASKS))
        say(f"{len(tasks)} tasks. Play them with: curator collect --world swe --tasks {file} …")
