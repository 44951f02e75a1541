"""`curator init`."""

import json
import os
import shlex
import tomllib
from pathlib import Path
from string import Template
from typing import Annotated

from typer import Argument, Option

from curator.cli.terminal import say
from curator.plan.choices import Choices
from curator.plan.resolver import RunSettings
from replay.errors import BadInput
from replay.files import expand

_TEMPLATES = Path(__file__).with_name("templates")
_MODEL, _URL = "Qwen/Qwen3-8B", "http://localhost:8000/v1"


def init(
    folder: Annotated[Path, Argument(metavar="[FOLDER]", help="Where to write.")] = Path(),
    actor: Annotated[str, Option(metavar="NAME", help="The actor's model.")] = _MODEL,
    actor_url: Annotated[str, Option(metavar="URL", help="Its server. Empty: the model runs here.")] = _URL,
    curator: Annotated[str | None, Option(metavar="NAME", help="The curator's model. Default: the actor's.")] = None,
    curator_url: Annotated[str | None, Option(metavar="URL", help="Its server. Default: the actor's.")] = None,
    world: Annotated[str | None, Option(metavar="WORLD", help="One that exists. Default: a new world.py.")] = None,
    agent: Annotated[
        bool, Option("--agent", help="Write an agent program and its tasks, in place of a world.")
    ] = False,
) -> None:
    """Write a commented curator.toml for your own actor and curator, and a world or a program to start from."""
    if agent and world:
        raise BadInput("a program is its own world. Give --agent or --world, not both.")
    folder = expand(folder)
    config, source = folder / "curator.toml", folder / "world.py"
    # A path in a config is read from the working directory, which may later be the folder or not.
    own_world = f"{source if folder == Path() else source.absolute()}:Lights"
    values = {"actor": actor, "actor_url": actor_url, "curator": curator or actor, "world": world or own_world}
    values["curator_url"] = actor_url if curator_url is None else curator_url
    home = folder if folder == Path() else folder.absolute()
    values |= {"folder": str(home), "tasks_file": str(home / "tasks.jsonl")}
    if unfit := [value for value in values.values() if not value.isprintable()]:
        raise BadInput(f"{unfit[0]!r} cannot be written into a config: it has a character that is not printable.")
    quoted = {key: json.dumps(value, ensure_ascii=False) for key, value in values.items()}
    settings = _template(config.name) + _template("agent.toml" if agent else "engine.toml")
    sources = [folder / "agent.py", folder / "tasks.jsonl"] if agent else [] if world else [source]
    files = {config: Template(settings).substitute(quoted)} | {path: _template(path.name) for path in sources}
    Choices.of(tomllib.loads(files[config]), "the flags").read(RunSettings)

    if taken := [path for path in files if os.path.lexists(path)]:
        raise BadInput(f"{taken[0]} exists already, so nothing was written. Move it, or give another FOLDER.")
    if os.path.lexists(folder) and not folder.is_dir():
        raise BadInput(f"{folder} is a file. Give a folder to write curator.toml into.")
    folder.mkdir(parents=True, exist_ok=True)
    for path, text in files.items():
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    given = f"--config {shlex.quote(str(config))}"
    say(f"Wrote {' and '.join(map(str, files))}. Make {'it' if world else 'them'} your own, and then:")
    for command in ("doctor", "collect --tasks dev --out runs/mine", "repair runs/mine"):
        say(f"  curator {command} {given}")


def _template(name: str) -> str:
    return (_TEMPLATES / f"{name}.txt").read_text(encoding="utf-8")
