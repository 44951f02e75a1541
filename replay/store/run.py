"""A run folder: its settings, its identity, and its records."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

from pydantic import Field, JsonValue

from replay.endpoints.addresses import base_of
from replay.errors import BadInput
from replay.files import digest
from replay.protocols import Facts
from replay.records import Agent, Branch, Check, Record, Row, StoredProposal, Trajectory, Usage, Value
from replay.secrets import mask, mask_within
from replay.settings.loader import merge
from replay.store.jsonl import Log, R, read_record, write_record
from replay.store.migrate import comparable
from replay.store.output_folder import claim, is_free, require_same
from replay.store.storable import storable

log = logging.getLogger(__name__)

HEADER = "run.json"


class ActorEntry(Value):
    identity: str
    facts: Facts
    """What the identity is the hash of."""
    settings: dict[str, JsonValue]
    """How the actor and its engine were last started, which later commands take as their defaults."""
    addresses: dict[str, str] = Field(default={}, exclude_if=lambda addresses: not addresses)
    """If it has had several: for each, the identity of the work that was done there."""

    @property
    def identities(self) -> dict[str, str]:
        """By address. Weights are known by their content, wherever they are served, so theirs is empty."""
        return self.addresses or {base_of(_setting(self.settings, "url")): self.identity}


class Sentence(Value):
    """What a model wrote about a kind of failure."""

    name: str
    """The kind's, at that time."""
    text: str
    model: str


class Header(Record):
    actors: dict[str, ActorEntry] = {}
    """One, but for an evaluation."""
    systems: dict[str, Facts] = {}
    settings: dict[str, JsonValue] = {}
    """The defaults of later commands that are not an actor's."""
    pool: str | None = None
    """The hash of the pool that an evaluation plays."""
    notes: dict[str, str] = {}
    """By subject, what a reader of the report must know."""
    agents: dict[str, Agent] = {}
    """In an imported run, what made its trajectories. Each becomes an actor when it is first replayed."""
    usage: dict[str, Usage] = {}
    """What the actor and the curators were asked by all commands, lost work included."""
    probed: list[str] = []
    """The servers that have been tested for whether they honour seeds."""
    refusing: list[str] = Field(default=[], exclude_if=lambda identities: not identities)
    """The identities whose server takes no user message after a tool's result."""
    sentences: dict[str, Sentence] = Field(default={}, exclude_if=lambda sentences: not sentences)
    """By the id of a kind of failure."""


def proposal_key(system: str, trajectory_id: str, draw: int = 0) -> Hashable:
    return (system, trajectory_id, draw) if draw else (system, trajectory_id)


def _without_keys(header: Header) -> Header:
    stored = storable(header.model_dump(mode="json"))
    stored["notes"] = mask_within(stored["notes"])
    return header if stored == header.model_dump(mode="json") else Header.model_validate(stored)


def _setting(settings: dict[str, JsonValue], key: str) -> str:
    actor = settings.get("actor")
    return str(actor.get(key, "")) if isinstance(actor, dict) else ""


def _server(entry: ActorEntry) -> str:
    return _setting(entry.settings, "url") or _setting(entry.settings, "vllm")


def _continued(before: ActorEntry, settings: dict[str, JsonValue]) -> ActorEntry:
    """Another address may serve another model under the same name, so its work gets an identity of its own."""
    url, moved_from = (base_of(_setting(settings, key)) for key in ("url", "moved_from"))
    known = before.identities
    if moved_from and moved_from not in known:
        raise BadInput(f"actor.moved_from is {moved_from}, and this actor was served at {', '.join(known) or 'no URL'}")
    identity = known.get(moved_from or url) or digest([before.facts, url])[:16]
    addresses = known | {url: identity}
    return ActorEntry(
        identity=identity, facts=before.facts, settings=settings, addresses=addresses if len(addresses) > 1 else {}
    )


def _branch_key(identity: str, trajectory_id: str, step_id: int, seed: int, hint: str | None, aside: bool) -> Hashable:
    return identity, trajectory_id, step_id, seed, hint and mask(hint), aside


def _key_of(branch: Branch) -> Hashable:
    return _branch_key(
        branch.identity, branch.trajectory_id, branch.step_id, branch.seed, branch.hint, branch.set_aside
    )


def require_run(folder: Path) -> None:
    if not any((folder / name).is_file() for name in (HEADER, "trajectories.jsonl", "rows.jsonl")):
        if is_free(folder):
            raise BadInput(f"{folder} is not a run. Start one with: curator collect --tasks dev --out {folder}")
        if (folder.parent / HEADER).is_file() and folder.is_file():
            raise BadInput(f"{folder} is not a run, but a file of one. Give its folder, {folder.parent}.")
        raise BadInput(f"{folder} is not a run. If it holds logs, make one with: curator import {folder} --out RUN")


class Run:
    """Use `read_run` or `write_run` to get one."""

    def __init__(self, folder: Path, stack: ExitStack, *, writable: bool) -> None:
        self.folder, self._stack, self._writable = folder, stack, writable
        self._untried: dict[str, ActorEntry] = {}
        self.reused: Counter[str] = Counter()
        """By kind, how many records this command needed and found, and how many it made."""
        self.played: Counter[str] = Counter()
        self._counted: set[int] = set()
        self.on_branch: Callable[[], None] = lambda: None
        """Called for each branch that this command plays."""
        self.header = _without_keys(read_record(folder / HEADER, Header)) if (folder / HEADER).is_file() else Header()
        self.trajectories = self._open_log("trajectories", Trajectory, lambda t: t.id)
        self.branches = self._open_log("branches", Branch, _key_of)
        self.proposals = self._open_log(
            "proposals", StoredProposal, lambda p: proposal_key(p.system, p.trajectory_id, p.draw)
        )
        self.rows = self._open_log("rows", Row, lambda r: (r.system, r.trajectory_id))

    @cached_property
    def checks(self) -> Log[Check]:
        return self._open_log("checks", Check, lambda c: c.trajectory_id)

    def _open_log(self, name: str, schema: type[R], key: Callable[[R], Hashable]) -> Log[R]:
        opened = Log(self.folder / f"{name}.jsonl", schema, key, writable=self._writable)
        self._stack.callback(opened.close)
        return opened

    def branch(
        self, identity: str, trajectory_id: str, step_id: int, seed: int, hint: str | None, *, set_aside: bool = False
    ) -> Branch | None:
        return self.branches.get(_branch_key(identity, trajectory_id, step_id, seed, hint, set_aside))

    def count(self, kind: str, key: Hashable, *, reused: bool) -> None:
        """Each record counts once, so one that a command makes and then needs again is not reused."""
        if (mark := hash((kind, key))) not in self._counted:
            self._counted.add(mark)
            (self.reused if reused else self.played)[kind] += 1
            if kind == "branches" and not reused:
                self.on_branch()

    def judged_actors(self) -> list[str]:
        """Until an episode of an actor has been judged, a mistyped setting of it can still be corrected."""
        return [name for name in self.header.actors if self._has_played(name)]

    def _has_played(self, name: str) -> bool:
        if name in self.header.agents:
            identities = self.header.actors[name].identities.values()
            return any(b.identity in identities and b.verdict for b in self.branches)
        return any(t.actor == name and t.verdict for t in self.trajectories)

    def bind(self, actor: str, facts: Facts, settings: dict[str, JsonValue]) -> None:
        """Fix an actor's identity, or check it against the one that its episodes were played under."""
        judged, before = self.judged_actors(), self.header.actors.get(actor)
        kept = {name: entry for name, entry in self.header.actors.items() if name in (*judged, *self.header.agents)}
        if actor in judged:
            require_same(self.folder, "another identity", kept[actor].facts, facts)
        entry = ActorEntry(identity=digest(facts)[:16], facts=facts, settings=settings)
        self._untried.pop(actor, None)
        # The trials of lessons and the replays of GRPO are runs that hold only branches.
        if before and comparable(before.facts) == comparable(facts) and (actor in judged or len(self.branches)):
            entry = _continued(before, settings)
            if _server(entry) != _server(before) and not _setting(settings, "moved_from"):
                self._untried[actor] = entry
                worked = {key: _setting(before.settings, key) for key in ("url", "vllm", "api_key_env")}
                entry = before.model_copy(update={"settings": merge(settings, {"actor": worked})})
        self.update(actors=kept | {actor: entry})

    def bound(self, actor: str) -> ActorEntry:
        """The actor as this command plays it, which may be at an address that the header does not have yet."""
        return self._untried.get(actor) or self.header.actors[actor]

    def require_own_address(self, actor: str) -> None:
        """Before new trajectories join an actor's, or those are reported as its result."""
        entry = self.bound(actor)
        elsewhere = {identity: url for url, identity in entry.identities.items() if identity != entry.identity}
        played = (t.identity for t in self.trajectories if t.actor == actor and t.verdict) if elsewhere else ()
        if url := next((elsewhere[identity] for identity in played if identity in elsewhere), None):
            raise BadInput(
                f"the trajectories in {self.folder} were played at {url}, and {_server(entry)} may serve another "
                f"model. Choose a new folder, or if the server has only moved, add --set actor.moved_from={url}"
            )

    def confirm_address(self, url: str) -> None:
        """A new address of an actor takes the place of the one that worked only once it has answered."""
        tried = {name: entry for name, entry in self._untried.items() if url == _server(entry)}
        if tried:
            self.update(actors=self.header.actors | tried)

    def bind_system(self, system: str, facts: Facts) -> None:
        if system in self.header.systems and any(stored.system == system for stored in self.proposals):
            advice = "Restore the setting, or give this system a name of its own."
            require_same(self.folder, f"another {system!r}", self.header.systems[system], facts, advice)
        self.update(systems=self.header.systems | {system: facts})

    def note(self, subject: str, text: str | None) -> None:
        notes = {key: value for key, value in self.header.notes.items() if key != subject}
        self.update(notes=notes | ({subject: text} if text else {}))

    def find(self, name: str) -> Trajectory:
        """The trajectory of that id; or that task's only one, or only failed one."""
        if exact := self.trajectories.get(name):
            return exact
        of_task = sorted((t for t in self.trajectories if t.task_id == name), key=lambda t: t.id)
        candidates = [t for t in of_task if t.failed] or of_task
        if len(candidates) == 1:
            return candidates[0]
        if candidates:
            raise BadInput(f"{name} has several trajectories. Give one as --id: {', '.join(t.id for t in candidates)}")
        raise BadInput(f"{self.folder} has no trajectory or task {name!r}. See them with: curator show {self.folder}")

    def update(self, **fields: object) -> None:
        self.header = _without_keys(self.header.model_copy(update=fields))
        write_record(self.folder / HEADER, self.header)


@contextmanager
def read_run(folder: Path) -> Iterator[Run]:
    """The run as it is now. Another command may be writing it."""
    require_run(folder)
    with ExitStack() as stack:
        yield Run(folder, stack, writable=False)


@contextmanager
def write_run(folder: Path) -> Iterator[Run]:
    with claim(folder, HEADER), ExitStack() as stack:
        if not (folder / HEADER).exists():
            write_record(folder / HEADER, Header())
        run = Run(folder, stack, writable=True)
        yield run
        if needed := run.reused + run.played:
            log.info("Reused %s.", ", ".join(f"{run.reused[kind]:,} of {n:,} {kind}" for kind, n in needed.items()))
