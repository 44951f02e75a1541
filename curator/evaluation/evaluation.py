"""An evaluation: every system on every failure of a pool, in one run, so that they share BASE."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from pydantic import Field, field_validator

from actor_rl.gpu_layout import Node
from curator.curators.from_settings import CuratorModel
from curator.curators.plugins import Hint, OwnCurator
from curator.curators.protocol import CuratorSettings
from curator.evaluation.controls import GENERIC_HINT, KINDS, RULE, SWAPPED, Controls, control_name
from curator.evaluation.gates import check_held_out, thin_coverage
from curator.evaluation.pool import Pool
from curator.repair.earlier import bind_curator
from curator.repair.rows import System, Unanswered, failed_ids, note_mismatches, propose_all, replay_all
from replay.branching.replayer import Replayer
from replay.branching.utility import SEEDS
from replay.endpoints.token_budget import Meter
from replay.errors import BadInput
from replay.limits import MAX_HINT_CHARS
from replay.progress import Progress
from replay.protocols import Facts
from replay.settings.loader import Config
from replay.settings.schema import ActorSettings, PlaySettings, Seeds
from replay.store.output_folder import require_same
from replay.store.run import Run
from replay.store.usage_log import accounted

log = logging.getLogger(__name__)


class SystemSettings(CuratorSettings):
    parent: str = Field(default="", description="The system to compare it with. By default, its provenance says.")
    trained_on: list[str] | None = Field(
        default=None,
        description="The splits, tasks or scenarios of its training, if its provenance does not list them.",
    )
    recipe: str = Field(
        default="", description="A name that systems share if only their training seed differs. Their mean gets it."
    )
    hint: Hint = Field(default="", description="In place of a model, one hint for every failure, at its first step.")


SYSTEM_KEYS = ("parent", "trained_on", "recipe", "hint")
"""Those of a system's settings that are not its curator's."""


class ControlSettings(Config):
    system: str = Field(description="The system that the controls are made for.")
    generic_hint: str = Field(
        default=GENERIC_HINT, min_length=1, max_length=MAX_HINT_CHARS, description="The generic control's hint."
    )
    rule_hint: str = Field(
        default="",
        max_length=MAX_HINT_CHARS,
        description="The no-model rule's hint. By default, the commonest one that the system was trained on.",
    )
    kinds: tuple[str, ...] = Field(default=KINDS, min_length=1, description="The controls to play, by their names.")

    @field_validator("kinds")
    @classmethod
    def _known(cls, kinds: tuple[str, ...]) -> tuple[str, ...]:
        if unknown := [kind for kind in kinds if kind not in KINDS]:
            raise ValueError(f"{unknown[0]!r} is none of the controls: {', '.join(KINDS)}")
        return tuple(kind for kind in KINDS if kind in kinds)


class EvalConfig(PlaySettings):
    out: str = Field(description="The run folder that the evaluation writes.")
    pool: str = Field(description="The folder of failures that `curator pool` made.")
    systems: dict[str, SystemSettings] = Field(min_length=1, description="A curator to evaluate, under that name.")
    actors: dict[str, ActorSettings] = Field(
        default_factory=dict, description="How to reach one of the pool's actors, such as at a new URL."
    )
    controls: ControlSettings | None = Field(default=None, description="With this table, the controls are played too.")
    seeds: Seeds = Field(default=SEEDS, description="The seeds under which HINT and BASE are played.")
    min_coverage: float = Field(
        default=0.95, ge=0.5, le=1, description="The share of valid repairs that must have all their verdicts."
    )
    accept_coverage: str = Field(default="", description="Your reason to accept a lower share, for the report.")
    node: Node = Field(default=Node(), description="Which GPUs each server gets, for `--dry-run`.")


@dataclass(frozen=True)
class EvaluatedSystem:
    name: str
    settings: SystemSettings
    model: CuratorModel | OwnCurator
    declared: Collection[str] | None
    """The scenarios that its `trained_on` names, if it has one."""

    @property
    def system(self) -> System:
        return System(self.name, self.settings.parent or self.model.parent, recipe=self.settings.recipe or None)

    @property
    def trained_on(self) -> set[str] | None:
        """The scenarios of its training as a curator, or None if they are not known."""
        provenance, declared = self.model.provenance, self.declared
        if provenance is None and declared is None:
            return None
        return {*(provenance.training_scenarios if provenance else ()), *(declared or ())}


class Evaluation:
    """Creating one checks all that can be checked before anything is written."""

    def __init__(self, config: EvalConfig, pool: Pool, systems: Sequence[EvaluatedSystem]) -> None:
        self._config, self._pool, self._by_name = (config, pool, {evaluated.name: evaluated for evaluated in systems})
        self._doubts = {e.name: check_held_out(e.name, e.trained_on, pool.header.scenarios) for e in systems}
        for name in (*(e.settings.parent for e in systems), config.controls.system if config.controls else ""):
            if name and name not in self._by_name:
                raise BadInput(f"{name!r} is not one of the config's systems: {', '.join(self._by_name)}")
        if clashing := [e.settings.recipe for e in systems if e.settings.recipe in self._by_name]:
            raise BadInput(f"{clashing[0]!r} names both a system and a recipe. Rename one.")
        self._controls = config.controls and config.controls.model_copy(update={"rule_hint": self._rule_hint()})
        self._systems = [evaluated.system for evaluated in systems]
        if self._controls:
            self._systems += [System(control_name(self._controls.system, kind)) for kind in self._controls.kinds]
        if len({system.name for system in self._systems}) < len(self._systems):
            raise BadInput("a system has the name of one of the controls. Rename it.")

    def start(self, run: Run) -> None:
        if run.header.pool is None and len(run.trajectories):
            raise BadInput(f"{run.folder} is a run of its own, not an evaluation. Choose a new folder.")
        if run.header.pool:
            require_same(
                run.folder, "another pool", {"its hash": run.header.pool}, {"its hash": self._pool.header.hash}
            )
        run.update(pool=self._pool.header.hash, actors=self._pool.header.actors | run.header.actors)
        for trajectory in self._pool.trajectories():
            if run.trajectories.get(trajectory.id) is None:
                run.trajectories.put(trajectory)

        seeds: Facts = {"seeds": list(self._config.seeds)}
        for name, evaluated in self._by_name.items():
            bind_curator(run, name, evaluated.model.facts() | seeds, evaluated.model.settings)
            note_mismatches(run, name, evaluated.model.mismatches)
            run.note(f"training of {name}", self._doubts[name])
            if self._doubts[name]:
                log.warning("%s", self._doubts[name])
        if self._controls:
            facts = self._controls.model_dump(exclude={"kinds"}) | seeds
            for kind in self._controls.kinds:
                run.bind_system(control_name(self._controls.system, kind), facts)
        run.update(settings=run.header.settings | seeds)
        run.note("progress", "This evaluation was interrupted, and lacks rows.")

    async def propose(self, run: Run, actors: Sequence[str], meter: Meter, progress: Progress) -> Unanswered:
        """One curator is loaded at a time, and none while an actor is."""
        unanswered: dict[tuple[str, str], str] = {}
        ids = [trajectory_id for actor in actors for trajectory_id in failed_ids(run, actor)]
        at_once = self._config.concurrency
        for evaluated in self._by_name.values():
            missing = [name for name in ids if run.proposals.get((evaluated.name, name)) is None]
            for name in set(ids).difference(missing):
                run.count("proposals", ((evaluated.name, name), 0), reused=True)
            if missing:
                async with accounted(run, meter), evaluated.model.open() as curator:
                    unanswered |= await propose_all(run, curator, evaluated.system, missing, at_once, progress, meter)
        for actor in actors:
            self._derive_controls(run, failed_ids(run, actor))
        return unanswered

    async def replay(self, replayer: Replayer, unanswered: Unanswered, progress: Progress) -> None:
        ids = failed_ids(replayer.run, replayer.name)
        await replay_all(replayer, self._systems, ids, unanswered, self._config.seeds, progress)

    def finish(self, run: Run) -> str | None:
        """Record how complete the evaluation is. Returns why it fails, if it does."""
        sizes, names = self._pool.header.sizes, {system.name for system in self._systems}
        played = Counter(row.actor for row in run.rows if row.system in names)
        waiting = ", ".join(actor for actor, size in sizes.items() if played[actor] < size * len(names))
        run.note("progress", waiting and f"Still to be played: the failures of {waiting}.")

        least, reason = self._config.min_coverage, self._config.accept_coverage.strip()
        thin = "; ".join(thin_coverage((row for row in run.rows if row.system in names), least))
        found = thin and f"The coverage gate of {least:.0%} is not met: {thin}."
        run.note("coverage", found and (f"{found} Accepted, because: {reason}" if reason else found))
        return found if found and not reason else None

    def _rule_hint(self) -> str:
        assert self._config.controls
        system = self._config.controls.system
        provenance = self._by_name[system].model.provenance
        hint = self._config.controls.rule_hint or (provenance.commonest_hint if provenance else None)
        if not hint and RULE in self._config.controls.kinds:
            raise BadInput(f"{system} has no record of its commonest training hint. Give one as controls.rule_hint.")
        return hint or ""

    def _derive_controls(self, run: Run, ids: Sequence[str]) -> None:
        if self._controls is None:
            return
        system = self._controls.system
        repairs = {name: stored.proposal.repair for name in ids if (stored := run.proposals.get((system, name)))}
        hints = [(run.find(name).task_id, repair.repair_hint) for name, repair in repairs.items() if repair]
        controls = Controls(system, hints, self._config.seeds, self._controls.generic_hint, self._controls.rule_hint)
        for name, repair in repairs.items():
            for derived in controls.derive(run.find(name), repair, self._controls.kinds):
                # Drawn from only some of the hints, it would differ from an undisturbed evaluation's.
                waits = derived.system == control_name(system, SWAPPED) and len(repairs) < len(ids)
                if not waits and run.proposals.get((derived.system, name)) is None:
                    run.proposals.put(derived)
