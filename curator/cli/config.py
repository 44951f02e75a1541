"""`curator config show`."""

import json
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from rich.table import Column, Table
from typer import Argument, Option, Typer

from curator.campaign.recipe import CampaignConfig
from curator.campaign.sources import campaign_sources
from curator.cli.options import PLAY, Json, takes
from curator.cli.terminal import out, plain, print_json
from curator.plan.choices import Choices
from curator.plan.configs import SCHEMAS, plan_of, schema_of
from curator.plan.resolver import RunSettings
from curator.starter.recipe import BuildConfig
from curator.training.recipes import DistilConfig
from replay.store.run import read_run

commands = Typer(no_args_is_help=True, help="See the settings that a command would use.")


@commands.command()
@takes("curator", "curator_url", *PLAY)
def show(
    chosen: Choices,
    config: Annotated[Path | None, Argument(metavar="[CONFIG]", help="A TOML file of any command.")] = None,
    folder: Annotated[Path | None, Option("--run", metavar="RUN", help="Include what this run remembers.")] = None,
    changed: Annotated[bool, Option("--changed", help="Leave out the settings that have their default.")] = False,
    as_json: Json = False,
) -> None:
    """Print each setting, its value, and where that came from."""
    schema = schema_of(chosen, (RunSettings, DistilConfig) if folder else (*SCHEMAS, CampaignConfig, BuildConfig))
    with read_run(folder) if folder else nullcontext() as run:
        sources = campaign_sources(chosen) if schema is CampaignConfig else plan_of(chosen, schema, run).sources
    found = [line for line in sources if not (changed and line[2] == "default")]
    if as_json:
        print_json({"settings": {key: {"value": value, "source": source} for key, value, source in found}})
        return
    table = Table(*(Column(name, overflow="fold") for name in ("setting", "value", "from")), box=None, pad_edge=False)
    for key, value, source in found:
        cells = key, json.dumps(value, ensure_ascii=False), source
        table.add_row(*map(plain, cells), style="dim" if source == "default" else None)
    out.print(table)
