"""Keeps in a run what its models were asked, and what a reader must know of their server."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress

from replay.endpoints.parser_watch import ParserWatch
from replay.endpoints.seed_probe import SeedWatch
from replay.endpoints.token_budget import Meter, describe_usage
from replay.protocols import Actor
from replay.settings.schema import ModelSettings
from replay.store.run import Run

log = logging.getLogger(__name__)

_UNPAIRED = "HINT and BASE are then independent samples: U is still fair, but noisier, and a new run gives other rows."
_GREEDY = (
    "played at temperature 0, so a repair's seeds repeat one branch. The fresh seeds of a search are then not "
    "fresh: they repeat the branch that chose the repair."
)


def account(run: Run, meter: Meter) -> None:
    usage = meter.add_to(run.header.usage)
    if usage != run.header.usage:
        log.info("Used: %s.", describe_usage(meter.usage))
        # On a full disk, the error that stopped the work says more.
        with suppress(OSError):
            run.update(usage=usage)


@asynccontextmanager
async def accounted(run: Run, meter: Meter) -> AsyncIterator[None]:
    try:
        yield
    finally:
        account(run, meter)


@asynccontextmanager
async def observed(run: Run, actor: Actor, settings: ModelSettings, meter: Meter) -> AsyncIterator[Actor]:
    """Notes in the run what keeps its seeds from being what they seem."""
    served, asked = settings.url or settings.vllm, _answered(meter)
    try:
        async with _watched(run, actor, settings, meter) if served else nullcontext(actor) as watched:
            yield watched
    finally:
        if _answered(meter) > asked:
            with suppress(OSError):
                run.confirm_address(served)
        greedy = settings.temperature == 0 and "temperature" not in getattr(actor, "refused", ())
        greedy = getattr(actor, "greedy", greedy)  # A program chooses its own temperature.
        if greedy and any(branch.verdict for branch in run.branches):
            with suppress(OSError):
                run.note(f"temperature of {settings.name}", f"{settings.name} {_GREEDY}")


def _answered(meter: Meter) -> int:
    return meter.usage["actor"].requests if "actor" in meter.usage else 0


@asynccontextmanager
async def _watched(run: Run, actor: Actor, settings: ModelSettings, meter: Meter) -> AsyncIterator[Actor]:
    """The first time that branches are played on a server, two of their requests are sent again at the end."""
    parser = ParserWatch(actor)
    watch, branches = SeedWatch(parser if settings.url else actor), len(run.branches)
    server, place = f"The server of {settings.name}", f"{settings.name} at {settings.url or settings.vllm}"
    refused: set[str] = getattr(actor, "refused", set())
    try:
        yield watch
        if len(run.branches) > branches and settings.temperature > 0 and "seed" not in refused:
            repeats = None if place in run.header.probed else await watch.repeats(meter)
            if repeats is not None:
                run.update(probed=[*run.header.probed, place])
            if repeats is False:
                text = f"{server} ignores seeds, or does not repeat itself under load or from its cache. {_UNPAIRED}"
                run.note(f"seeds of {settings.name}", text)
            if repeats and watch.never_varied:
                text = f"{server} gave the same replies under every seed, so a repair's seeds repeat one branch."
                run.note(f"sampling of {settings.name}", f"{text} See whether it samples with `curator doctor`.")
            elif watch.varied:
                run.note(f"sampling of {settings.name}", None)
    finally:
        with suppress(OSError):
            if parser.finding:
                log.warning("%s %s", server, parser.finding)
                run.note(f"parser of {settings.name}", f"{server} {parser.finding}")
            if "seed" in refused:
                run.note(f"seeds of {settings.name}", f"{server} ignores seeds: it refuses the field. {_UNPAIRED}")
            if dropped := sorted(refused - {"seed", "stop", "max_tokens"}):
                run.note(f"fields of {settings.name}", f"{server} refuses {' and '.join(dropped)}, and used its own.")
            if longest := getattr(actor, "longest_turn", None):
                run.note(f"turns of {settings.name}", f"{server} refuses long turns, so they had {longest} tokens.")
