"""`curator world check`."""

import asyncio
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from curator.cli.options import Json, takes
from curator.cli.terminal import note, print_json, say
from curator.plan.choices import Choices
from curator.plan.resolver import plan_engine
from curator.worlds import find_tasks
from replay.errors import BadInput, Fatal
from replay.settings.engines import PROGRAM
from replay.worlds.fitness import find_problems

commands = Typer(no_args_is_help=True, help="Work on a world of your own.")
_SHOWN = 20


@commands.command()
@takes("outside", "overrides")
def check(
    chosen: Choices,
    world: Annotated[str, Argument(metavar="WORLD", help="FILE.py:CLASS, MODULE:CLASS, bfcl, appworld or swe.")],
    tasks: Annotated[str, Option(metavar="SPLIT|ID,ID…", help="Only these. Default: all.")] = "",
    as_json: Json = False,
) -> None:
    """Is this world fit for replay? Each tool of your own is called, with made-up arguments."""
    chosen += Choices.of_command(None, {"engine.world": world}, None)
    problems: list[str] = []
    task_ids: list[str] = []

    async def examine() -> None:
        chosen.require_only("world check", "engine")
        if world == PROGRAM:
            raise BadInput("a program is tried with `curator doctor --agent COMMAND --tasks-file FILE`")
        found = find_tasks(plan_engine(chosen, tasks))
        task_ids.extend(found.select(tasks) if tasks else sorted(found.task_ids()))
        async for problem in find_problems(found, task_ids):
            problems.extend([problem] * (problem not in problems))

    try:
        asyncio.run(examine())
    except (BadInput, Fatal) as error:
        problems.append(str(error))
    if as_json:
        print_json({"world": world, "ok": not problems, "tasks": len(task_ids), "problems": problems})
    elif not problems:
        say(f"{world} is fit for replay: {len(task_ids)} task(s) open, and fail while they are untouched.", "green")
    for problem in problems[:_SHOWN]:
        note(f"problem: {problem}", "red")
    if problems:
        note(f"{len(problems)} problem(s) in {world}." + " --json lists them all." * (len(problems) > _SHOWN))
        raise Exit(2)
