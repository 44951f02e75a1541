"""What the commands that use many GPUs share: `--dry-run`, and running under `accelerate launch`."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from typer import Exit, Option

from curator.cli.terminal import print_json, say
from curator.cli.views import estimate_json
from curator.commands.launch_commands import Launchable, launches
from curator.repair.cost_estimate import Estimate
from replay.endpoints.token_budget import describe_usage

ShowLaunch = Annotated[
    bool, Option("--dry-run", help="Print the commands that run this on the GPUs in the config's node table.")
]


def print_launches(config: Launchable, as_json: bool, estimate: Estimate | None = None) -> None:
    """The text can be pasted into a shell, so an `estimate` is printed as comments."""
    found = launches(config, [word for word in sys.argv[1:] if word not in ("--dry-run", "--json")])
    if as_json:
        lines = [vars(launch) | {"line": launch.line} for launch in found]
        print_json({"launches": lines} | (estimate_json(estimate) if estimate else {}))
        return
    if estimate:
        say(f"# Dry run: about {estimate.pieces:,} failures to label. Nothing was asked or written.")
        for role, used in estimate.usage.items():
            say(f"# {describe_usage({role: used})}")
        say(f"# {estimate.basis} --token-budget N sets a limit.")
    for launch in found:
        gpus = (
            f"GPU{'s' * (len(launch.gpus) > 1)} {', '.join(map(str, launch.gpus))}"
            if launch.gpus
            else "no GPU of its own"
        )
        say(f"# {launch.purpose[0].upper()}{launch.purpose[1:]}: {gpus}")
        say(launch.line)


@contextmanager
def as_rank_zero() -> Iterator[None]:
    """Among the processes of a launcher, only the first goes on. The others work for it, and then end."""
    if "LOCAL_RANK" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        yield
        return
    from actor_rl.trainer.ranks import join_ranks

    with join_ranks() as ranks:
        if ranks.rank == 0:
            yield
            return
        ranks.follow()
    raise Exit
