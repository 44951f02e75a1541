"""The commands, and what becomes of their errors."""

import logging
import sys
from importlib import metadata
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from curator.cli import (
    check,
    collect,
    compare,
    config,
    demo,
    doctor,
    evaluate,
    export,
    gpu,
    import_logs,
    init,
    repair,
    report,
    reuse,
    show,
    swe,
    sweep,
    training,
    world,
)
from curator.cli.guide import add_guide
from curator.cli.terminal import LogHandler, note, say
from replay.errors import BadInput, Fatal, Fault
from replay.files import NO_ROOM

_KEPT = "Finished work is kept: run the same command again to continue."


class _Commands(TyperGroup):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        add_guide(self)

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BadInput as error:
            message, status = f"error: {error}", 2
        except (Fatal, Fault) as error:
            message, status = f"error: {error}", 1
        except KeyboardInterrupt:
            message, status = f"Interrupted. {_KEPT}", 130
        except BrokenPipeError:
            raise
        except OSError as error:
            where = f"{error.filename}: " if error.filename else ""
            advice = f". {_KEPT}" if error.errno in NO_ROOM else ""
            message, status = f"error: {where}{error.strerror or error}{advice}", 1
        note(message, "red")
        raise typer.Exit(status)


app = typer.Typer(cls=_Commands, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (demo.demo, collect.collect, show.show, repair.replay, repair.repair, sweep.sweep, report.report):
    app.command()(command)
app.command("import")(import_logs.import_logs)
for command in (
    reuse.dataset,
    reuse.lessons,
    compare.compare,
    init.init,
    check.check,
    export.export,
    doctor.doctor,
    gpu.gpu,
    doctor.download,
):
    app.command()(command)
app.command()(evaluate.pool)
app.command("eval")(evaluate.evaluate)
app.add_typer(training.commands)
app.add_typer(swe.commands, name="swe")
app.add_typer(world.commands, name="world")
app.add_typer(config.commands, name="config")


def _print_version(asked: bool) -> None:
    if asked:
        say(f"canopy-curator {metadata.version('canopy-curator')}")
        raise typer.Exit


@app.callback()
def curator(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Repair tool-using LLM agents, and prove each repair by replay.

    New here? Run `curator demo`. Each command's --help ends with an example.
    """


def main() -> None:
    for package in ("replay", "actor_rl", "curator"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [LogHandler()], False
        logger.setLevel(logging.INFO)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    app()
