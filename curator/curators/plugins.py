"""A user's own actor or curator, where a model that is found by its name would stand."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Annotated, Any

from pydantic import AfterValidator

from curator.curators.prompt_text import parse_proposal, render_output
from curator.curators.protocol import SEES_REASON, Curator, CuratorSettings
from replay.endpoints.token_budget import CHARS_PER_TOKEN
from replay.errors import BadInput
from replay.files import locate
from replay.protocols import Actor, Facts, Reply, Request
from replay.records import Proposal, Repair, Trajectory
from replay.settings.prompts import Prompt
from replay.settings.schema import ActorSettings
from replay.worlds.tools.source import source_hash
from replay.worlds.tools.world_class import load_class, users_code

OWN = "python:"
"""What the names of such models begin with."""


def own_name(plugin: object) -> str:
    return str(getattr(plugin, "name", None) or type(plugin).__name__)


def is_nameless(plugin: object) -> bool:
    """Such an object cannot be told from others of its class, so no stored work is known to be its own."""
    return plugin is not None and not getattr(plugin, "name", None)


def _method(plugin: object, name: str) -> Callable[..., Any]:
    method: Callable[..., Any] | None = getattr(plugin, name, None)
    if not callable(method) or isinstance(plugin, type):
        raise BadInput(f"{plugin!r} is not an object with a method `{name}`. See docs/how-to/python.md.")
    return method


async def _call(method: Callable[..., Any], *arguments: object) -> Any:
    """A plain method gets a thread, so that other episodes go on while it waits."""
    result = method(*arguments) if inspect.iscoroutinefunction(method) else await asyncio.to_thread(method, *arguments)
    return await result if inspect.isawaitable(result) else result


class OwnActor:
    provenance = None
    mismatches = ()

    def __init__(self, actor: object, settings: ActorSettings) -> None:
        self._reply, self.settings, self.prompt = _method(actor, "reply"), settings, Prompt(settings.prompt)

    def facts(self) -> Facts:
        return {"actor.model": self.settings.name} | self.settings.facts("actor") | {"actor.prompt": self.prompt.hash}

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Actor]:
        yield self

    async def reply(self, request: Request) -> Reply | None:
        reply = await _call(self._reply, request)
        if not isinstance(reply, Reply | str | None):
            raise BadInput(f"{self.settings.name}.reply must return text, a Reply or None, not {type(reply).__name__}")
        return Reply(reply, round(len(reply) / CHARS_PER_TOKEN)) if isinstance(reply, str) else reply


class OwnCurator:
    provenance = None
    parent = None
    mismatches = ()

    def __init__(self, curator: object) -> None:
        self._propose, self.system = _method(curator, "propose"), own_name(curator)
        sees_reason = getattr(curator, "sees_reason", False) is True
        self.settings = CuratorSettings(name=OWN + self.system, sees_reason=sees_reason)
        self.system += SEES_REASON if sees_reason else ""
        self.nameless = is_nameless(curator)

    def facts(self) -> Facts:
        told: Facts = {"curator.sees_reason": True} if self.settings.sees_reason else {}
        return {"curator.model": self.settings.name, **told}

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Curator]:
        yield self

    async def propose(self, trajectory: Trajectory, draw: int = 0) -> Proposal:
        shown = trajectory if self.settings.sees_reason else trajectory.without_reason()
        proposal = self._checked(await _call(self._propose, shown, draw), trajectory)
        return proposal.model_copy(update={"saw_reason": bool(shown.verdict and shown.verdict.reason)})

    def _checked(self, given: object, trajectory: Trajectory) -> Proposal:
        """What it gives is held to the same rules as a model's text."""
        if isinstance(given, str):
            return parse_proposal(given, len(trajectory.steps))
        if not isinstance(given, Proposal | Repair):
            raise BadInput(
                f"{self.system}.propose must return text, a Repair or a Proposal, not {type(given).__name__}"
            )
        repair = given if isinstance(given, Repair) else given.repair
        checked = repair and parse_proposal(render_output(repair.step_id, repair.repair_hint), len(trajectory.steps))
        if isinstance(given, Repair):
            assert checked
            return checked
        return given.model_copy(update={"repair": checked.repair, "reason": checked.reason}) if checked else given


class FileCurator(OwnCurator):
    """A class with a method `propose`, named as FILE.py:CLASS. It is known by its source."""

    def __init__(self, name: str) -> None:
        place, _, member = name.rpartition(":")
        found = load_class(name := f"{locate(place).absolute()}:{member}", "")
        with users_code(f"{member}()"):
            curator = found()
        super().__init__(curator)
        self.nameless, self._source = False, source_hash(name, found)

    def facts(self) -> Facts:
        return super().facts() | {"curator.source": self._source}


def names_file(name: str, url: str) -> bool:
    return name.rpartition(":")[0].endswith(".py") and not url


class SingleHint:
    """The same hint for every failure, from its first step."""

    def __init__(self, hint: str) -> None:
        self.name, self._hint = f"the hint {hint!r}", hint

    async def propose(self, trajectory: Trajectory, draw: int = 0) -> Repair:
        return Repair(step_id=0, repair_hint=self._hint)


def _valid(hint: str) -> str:
    if reason := hint and parse_proposal(render_output(0, hint), 1).reason:
        raise ValueError(reason.replace("repair_hint", "it"))
    return hint


Hint = Annotated[str, AfterValidator(_valid)]
