"""A whole campaign: the actors' stages, and then those that train curators and evaluate them."""

import asyncio
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path

from curator.campaign.actor_arms import ActorArms
from curator.campaign.actor_stages import ActorStages, begin_as_copy
from curator.campaign.inputs import seed_table
from curator.campaign.recipe import (
    ARMS,
    DECLINING,
    DPO,
    FORMS,
    OWN,
    RECOMMENDED,
    SFT,
    SYSTEMS,
    TEACHER,
    TRAINED,
    Parts,
    adapters_for,
    goes_on_from,
)
from curator.commands.evaluation import evaluate_systems
from curator.commands.train_curator import train_by_grpo, train_offline
from curator.curators.from_settings import find_curator
from curator.evaluation.abstention import calibrate, coverage_curve
from curator.evaluation.summary import summarise
from curator.plan.choices import Choices
from curator.plan.configs import plan_evaluation, plan_grpo
from curator.training.labelling import LabelConfig
from curator.training.recipes import DpoConfig, SftConfig
from replay.errors import Fatal
from replay.progress import Progress
from replay.records import Record, Row
from replay.settings.loader import Table, merge, validate
from replay.store.jsonl import read_records, write_record
from replay.store.output_folder import claim

ARMS_ON_DEV = "actor_arms_dev"
_MARKER = "campaign.json"


class Campaign(ActorStages):
    """Use `open_campaign` to get one."""

    @property
    def goals(self) -> dict[str, Callable[[], object]]:
        """The stages that can be asked for by name, in order."""

        def under_each_seed(name: str) -> list[str]:
            wanted = name in SFT or name in self.adapters
            return [self.adapter(name, seed) for seed in self._training_seeds] if wanted else []

        adapters = {name: partial(under_each_seed, name) for name in self.config.adapters}
        first: dict[str, Callable[[], object]] = {"build": lambda: self.built, "canopy": lambda: self.canopy}
        first |= {} if self.config.adapters == [OWN] else {"labels": lambda: self.labels}
        last: dict[str, Callable[[], object]] = {"validation": lambda: self.validation, "dev": lambda: self.dev}
        if arms := self.arms:
            first |= {"half_of_labels": lambda: self.half_of_labels, "rest_of_labels": lambda: self.rest_of_labels}
            first |= arms.goals
            first["actor_arms"], last[ARMS_ON_DEV] = lambda: arms.chosen, lambda: arms.examined
        return {**first, **adapters, **last}

    @cached_property
    def arms(self) -> ActorArms | None:
        return ActorArms(self, self.config.actor_arms) if self.config.actor_arms else None

    @cached_property
    def systems(self) -> list[str]:
        """With `better_form`, less those that go on from the worse one."""
        if not self.config.better_form:
            return self.config.systems
        best = _best(self._forms, FORMS)
        (worse,) = (form for form in FORMS if form != best)
        return [name for name in self.config.systems if not goes_on_from(name, worse)]

    @cached_property
    def _forms(self) -> Path:
        return self._evaluate("validation", self._tables(FORMS), {}, "validation of sft")

    @property
    def adapters(self) -> list[str]:
        return adapters_for(self.systems)

    def adapter(self, name: str, seed: int | None = None) -> str:
        """The folder of what the stage `name` trains, under the first training seed unless another is given.

        For "base", it is the base model.
        """
        if name == "base":
            return str(self.built / "base") if self.built else str(self.config.sft["curator"]["name"])
        seed = self._training_seeds[0] if seed is None else seed
        if name == OWN:
            return self._recommended(seed)
        if name in ARMS:
            own = {"labels": self.labels, "system": f"GRPO {name}", "curator": self._curator(ARMS[name], seed)}
            table = merge(self._placement, self.tables[f"grpo.{name}"], seed_table(seed), own)
            work = partial(self.reinforce, train_by_grpo, plan_grpo)
            return str(self.stages.run("grpo", self._stage(name, seed), table, work, retries=False) / "final")
        role, start = DPO.get(name) or (SFT[name], "base")
        own = {"labels": self.labels, "role": role, "curator": self._curator(Parts(start), seed)}
        return self._supervise("dpo" if name in DPO else "sft", name, seed, own)

    @cached_property
    def validation(self) -> Path:
        start = self._forms if self.config.better_form else None
        return self._evaluate("validation", self._tables(self.systems) | self._single_hints, {}, start=start)

    @cached_property
    def chosen(self) -> str:
        """The trained curator with the highest mean-pass@3 on validation, over all its training seeds."""
        return _best(self.validation, [name for name in self.systems if name in TRAINED])

    @cached_property
    def threshold(self) -> float | None:
        """The recommended curator's `abstain_below`, calibrated on validation."""
        name = self._system(RECOMMENDED, self._training_seeds[0])
        curve = coverage_curve(row for row in read_records(self.validation / "rows.jsonl", Row) if row.system == name)
        return calibrate(curve).threshold if curve else None

    @cached_property
    def dev(self) -> Path:
        names = [name for name in self.systems if self.config.all_on_dev or name not in TRAINED or name == self.chosen]
        systems, first = self._tables(names), self._training_seeds[0]
        if hints := self._single_hints:
            systems["Best single hint"] = hints[_best(self.validation, hints)]
        if self.threshold and RECOMMENDED in names:
            own = {"abstain_below": self.threshold, "parent": self._system(RECOMMENDED, first)}
            systems[DECLINING] = self._curator(Parts(OWN)) | own
        controls = self.config.eval.get("controls", {}) | {"system": self._system(self.chosen, first)}
        return self._evaluate("dev", systems, {"controls": controls})

    def _recommended(self, seed: int | None) -> str:
        """SFT, and then rounds in which the curator's own failed repairs are the rejected side of DPO."""
        recipe, named = self.tables[f"{OWN}.label"], {"role": "joint", "system": RECOMMENDED}
        labels = self._labels(f"{OWN} labels", recipe)
        own = {"labels": labels, "curator": self._curator(Parts("base")), **named}
        adapter = self._supervise(f"{OWN}.sft", f"{OWN} sft", seed, own)
        for number in range(1, self.config.recommended.rounds + 1):
            name, curator = f"{OWN} round {number}", self._running | {"name": adapter}
            labels = self._labels(f"{self._stage(name, seed)} labels", merge(recipe, {"student": curator}), labels)
            adapter = self._supervise(f"{OWN}.dpo", name, seed, named | {"labels": labels, "curator": curator})
        return adapter

    @property
    def _single_hints(self) -> dict[str, Table]:
        hints = enumerate(self.config.single_hints, start=1)
        return {f"Single hint {number}": {"hint": hint, "trained_on": []} for number, hint in hints}

    def _tables(self, names: Sequence[str]) -> dict[str, Table]:
        """Those systems, as an evaluation takes them."""
        systems: dict[str, Table] = {}
        for name in names:
            if name not in TRAINED:
                teacher = LabelConfig.model_validate({"out": "", "tasks": ""} | self.config.label).teacher
                own = teacher.model_dump(exclude_unset=True) if name == TEACHER else self._curator(SYSTEMS[name])
                systems[name] = own | {"trained_on": []}
                continue
            for seed in self._training_seeds:
                own = self._curator(TRAINED[name], seed) | ({"abstain_below": 0} if name == RECOMMENDED else {})
                if len(self._training_seeds) > 1:
                    parent = find_curator(own, {}).parent
                    own |= {"recipe": name}
                    own |= {"parent": self._system(parent, seed)} if parent and parent in names else {}
                systems[self._system(name, seed)] = own
        return systems

    def _system(self, name: str, seed: int | None) -> str:
        return f"{name}, seed {seed}" if name in TRAINED and len(self._training_seeds) > 1 else name

    def _stage(self, name: str, seed: int | None) -> str:
        return name if seed == self._training_seeds[0] else f"{name}, seed {seed}"

    def _evaluate(
        self, split: str, systems: dict[str, Table], controls: Table, title: str = "", start: Path | None = None
    ) -> Path:
        """`start` is an evaluation of some of these systems. Their rows are kept."""

        def work(table: Table) -> int:
            begin_as_copy(start, Path(table["out"]))
            if failure := self.play(evaluate_systems, plan_evaluation(self.choices(table))):
                raise Fatal(f"{failure} Run the command again to retry, or set eval.accept_coverage to a reason.")
            return sum(not row.complete for row in read_records(Path(table["out"], "rows.jsonl"), Row))

        table = {key: value for key, value in self.tables["eval"].items() if key != "controls"} | controls
        table = merge(self._placement, table, {"pool": str(self.pool(split)), "systems": systems})
        return self.stages.run("eval", title or split, table, work)

    @property
    def _running(self) -> Table:
        """Where and how curators run, as SFT's table says."""
        return {key: value for key, value in self.config.sft.get("curator", {}).items() if key != "revision"}

    def _curator(self, parts: Parts, seed: int | None = None) -> Table:
        pinned = self.config.sft.get("curator", {}) if parts.first == "base" else self._running
        decoder = {"decoder": self.adapter(parts.decoder, seed)} if parts.decoder else {}
        return pinned | {"name": self.adapter(parts.first, seed)} | decoder

    def _supervise(self, key: str, name: str, seed: int | None, own: Table) -> str:
        method = key.removeprefix(f"{OWN}.")

        def work(table: Table) -> int:
            config = validate(DpoConfig, table) if method == "dpo" else validate(SftConfig, table)
            train_offline(config, self._progress)
            return 0

        table = merge(self.tables[key], seed_table(seed), own)
        return str(self.stages.run(method, self._stage(name, seed), table, work) / "final")

    @property
    def _training_seeds(self) -> Sequence[int | None]:
        return self.config.training_seeds or [None]


def _best(evaluation: Path, names: Collection[str]) -> str:
    """Of those systems, the one with the highest mean-pass@3, and the first on a tie."""
    found = summarise(read_records(evaluation / "rows.jsonl", Row)).systems
    if not (valid := [name for name in names if name in found and found[name].macro["paired"]]):
        raise Fatal(f"no trained curator gave a valid repair on validation. See: curator report {evaluation}")
    return max(valid, key=lambda name: found[name].macro["mean_pass_at_3"] or 0)


@contextmanager
def open_campaign(chosen: Choices, progress: Progress) -> Iterator[Campaign]:
    """The event loop runs only inside stages that play, so that Ctrl-C stops the others at once."""
    with asyncio.Runner() as loop:
        stack = AsyncExitStack()
        try:
            campaign = Campaign(chosen, progress, loop, stack)
            if not (campaign.out / _MARKER).exists():
                with claim(campaign.out, _MARKER):
                    write_record(campaign.out / _MARKER, Record())
            yield campaign
        finally:
            loop.run(stack.aclose())
