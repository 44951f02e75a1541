"""The parts that a config names, and how much work the whole command gives each."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from curator.campaign.inputs import stage_choices
from curator.campaign.recipe import ARMS, DPO, OWN, RECOMMENDED, SFT, TRAINED, CampaignConfig, Parts
from curator.commands.evaluation import curator_of_system
from curator.commands.label import as_teacher
from curator.commands.scripts import is_script
from curator.commands.train_curator import labels_for
from curator.curators.protocol import CuratorSettings
from curator.doctor.findings import TROUBLE, Finding
from curator.evaluation.evaluation import EvalConfig
from curator.evaluation.pool import read_pool
from curator.plan.choices import Choices
from curator.plan.configs import plan_evaluation, plan_grpo
from curator.plan.resolver import Plan, RunSettings, plan_engine
from curator.session.actor_setup import recorded_setup
from curator.training.labelling import LabelConfig
from curator.training.recipes import ActorConfig, DistilConfig, DpoConfig, GrpoConfig, SftConfig
from curator.worlds import find_tasks
from replay.settings.loader import Config, Table, validate
from replay.settings.schema import PlaySettings
from replay.store.run import ActorEntry, read_run

_BRANCHES = 6
"""Of one repair: HINT and BASE, under three seeds."""
_SOME = 100
"""Episodes, for a config that does not say how many."""
_STARTER_BASE = "adapters/base"


@dataclass(frozen=True)
class Playing:
    """A branch counts as one of the `episodes`."""

    chosen: Choices
    episodes: int
    tasks: str = ""


@dataclass(frozen=True)
class Asking:
    curator: CuratorSettings
    proposals: int
    subject: str = "curator"


@dataclass(frozen=True)
class Training:
    """`samples` are the episodes or repairs that it learns from. SFT and DPO count their labels, if those exist."""

    name: str
    schema: type[Config]
    chosen: Choices
    samples: int


@dataclass
class Workload:
    """What a campaign's trainings make in the rehearsal goes to `scratch`, where its later parts find it."""

    scratch: Path
    actors: list[Playing] = field(default_factory=list)
    trainings: list[Training] = field(default_factory=list)
    curators: list[Asking] = field(default_factory=list)
    problems: list[Finding] = field(default_factory=list)

    def add(self, chosen: Choices, schema: type[Config]) -> None:
        config = chosen.read(schema)
        if isinstance(config, CampaignConfig):
            self._campaign(chosen, config)
        elif isinstance(config, ActorConfig):
            self._canopy(chosen, config)
        elif isinstance(config, LabelConfig):
            self._label(chosen, config)
        elif isinstance(config, EvalConfig):
            self._evaluation(chosen, config)
        elif isinstance(config, GrpoConfig):
            self._grpo(chosen, config)
        elif isinstance(config, SftConfig | DpoConfig):
            with self._input("labels"):
                labels_for(config)
            self.trainings.append(Training("sft" if isinstance(config, SftConfig) else "dpo", schema, chosen, _SOME))
        elif isinstance(config, DistilConfig):
            self._play(chosen, _SOME)
            self.trainings.append(Training("distil", schema, chosen, _SOME))
        elif isinstance(config, PlaySettings):
            self._play(chosen, _SOME)
            if isinstance(config, RunSettings) and (config.curator.name or config.curator.url):
                self._ask(config.curator, _SOME)

    def _ask(self, curator: CuratorSettings, failures: int, subject: str = "curator") -> None:
        """A script has no model to try."""
        if not is_script(curator):
            self.curators.append(Asking(curator, failures, subject))

    def _play(self, chosen: Choices, episodes: int, tasks: str = "") -> None:
        """An actor that several stages use is rehearsed once."""
        own = chosen.only("actor", "engine", "concurrency")
        for place, known in enumerate(self.actors):
            if known.chosen.table == own.table:
                self.actors[place] = replace(known, episodes=known.episodes + episodes)
                return
        self.actors.append(Playing(own, episodes, tasks))

    def _canopy(self, chosen: Choices, config: ActorConfig) -> None:
        train, tasks = config.train, _count(chosen, config.train.tasks)
        episodes = train.steps * train.group_size * (min(train.tasks_per_step, tasks) or tasks)
        self._play(chosen, episodes, train.tasks)
        if config.guide and (config.guide.curator.name or config.guide.curator.url):
            self._ask(config.guide.curator, episodes // train.group_size)
        self.trainings.append(Training("canopy", ActorConfig, chosen, episodes))

    def _label(self, chosen: Choices, config: LabelConfig) -> int:
        """Returns the most failures that there can be."""
        episodes = _count(chosen, config.tasks) * config.episodes
        self._play(chosen, episodes * (1 + 2 * config.seed_count * (config.candidates + 1)), config.tasks)
        self._ask(as_teacher(config.teacher), episodes * config.candidates, "teacher")
        return episodes

    def _evaluation(self, chosen: Choices, config: EvalConfig) -> None:
        failures, systems = _SOME, len(config.systems) + len(config.controls.kinds if config.controls else ())
        with self._input("pool"):
            header = read_pool(Path(config.pool)).header
            failures = sum(header.sizes.values())
            for name, entry in header.actors.items():
                episodes = header.sizes[name] * systems * 2 * len(config.seeds)
                plan = plan_evaluation(chosen).actor(Path(config.pool), name, entry)
                self._recorded(plan, Path(config.pool), entry, episodes, header.tasks)
        for settings in config.systems.values():
            if not (is_script(settings) or settings.hint):
                self.curators.append(Asking(curator_of_system(settings), failures))

    def _grpo(self, chosen: Choices, config: GrpoConfig) -> None:
        with self._input("labels"):
            manifests = labels_for(config).manifests
            for folder, manifest in manifests.items():
                with read_run(folder) as run:
                    name, entry = next(iter(run.header.actors.items()))
                episodes = _repairs(config) * _BRANCHES // len(manifests)
                self._recorded(plan_grpo(chosen).actor(folder, name, entry), folder, entry, episodes, manifest.tasks)
            self.trainings.append(Training("grpo", GrpoConfig, chosen, _repairs(config)))

    def _recorded(
        self, plan: Plan[PlaySettings], folder: Path, entry: ActorEntry, episodes: int, tasks: list[str]
    ) -> None:
        self._play(Choices.of(recorded_setup(plan, folder, entry).settings), episodes, ",".join(tasks))

    def _campaign(self, chosen: Choices, config: CampaignConfig) -> None:
        """The actor before training stands in for each trained one, and the shipped base for one that is built."""
        stages, common = stage_choices(chosen), dict(config.sft.get("curator", {}))

        def stage(name: str, changes: Table) -> Choices:
            return stages[name][1] + Choices.of(changes)

        def curator(parts: Parts) -> Table:
            first, decoder = (str(self.scratch / str(part) / "final") for part in (parts.first, parts.decoder))
            return common | {"name": first, "revision": ""} | ({"decoder": decoder} if parts.decoder else {})

        steps = max(evaluated.step for evaluated in config.actors.values())
        canopy = stage("canopy", {"train": {"steps": max(1, steps)}})
        if steps:
            self.add(canopy, ActorConfig)
        branches = 2 * len(stage("eval", {}).read(EvalConfig).seeds)
        on_dev = len(config.systems) if config.all_on_dev else 1 + len(set(config.systems) - set(TRAINED))
        failures = repairs = 0
        for name, evaluated in config.actors.items():
            actor = stage(f"actors.{name}", {})
            if evaluated.label_episodes:
                label = stage("label", actor.table | {"episodes": evaluated.label_episodes})
                failures += self._label(label, label.read(LabelConfig))
            validation = _count(canopy, config.tasks.validation) or _count(canopy, config.tasks.train) // 4
            validation *= evaluated.validation_episodes
            dev = _count(canopy, config.tasks.dev) * evaluated.dev_episodes
            proposed = validation * len(config.systems) + dev * on_dev
            repairs += proposed
            self._play(actor, validation + dev + proposed * branches, config.tasks.dev)

        if config.actor_arms:
            self._actor_arms(canopy, stage("actor_arms.distil", {}), config, failures)

        base = {"name": _STARTER_BASE} if config.build is not None else {}
        for name in config.adapters:
            if name in ARMS:
                staged = stage(f"grpo.{name}", {"curator": curator(ARMS[name])})
                self.trainings.append(Training(name, GrpoConfig, staged, sampled := _repairs(staged.read(GrpoConfig))))
                self._play_more(sampled * _BRANCHES)
            elif name in DPO:
                staged = stage("dpo", {"role": DPO[name][0], "curator": curator(Parts(DPO[name][1]))})
                self.trainings.append(Training(name, DpoConfig, staged, failures))
            else:
                own: Table = {"role": SFT.get(name, "joint"), "curator": common | base}
                staged = stage(f"{OWN}.sft" if name == OWN else "sft", own)
                self.trainings.append(Training(name, SftConfig, staged, failures))
        for training in self.trainings:
            training.chosen.read(training.schema)
        asked = [
            name for name in ("Joint SFT", "Factorized SFT", RECOMMENDED) if TRAINED[name].first in config.adapters
        ]
        for name in asked:
            self.curators.append(Asking(validate(CuratorSettings, curator(TRAINED[name])), repairs // len(asked)))

    def _actor_arms(self, canopy: Choices, distil: Choices, config: CampaignConfig, failures: int) -> None:
        """For each labelled failure, an arm is taken to play seven episodes, and to distil one conversation."""
        assert config.actor_arms
        arms, splits = config.actor_arms.arms, [config.tasks.validation, config.tasks.dev, *config.actor_arms.also]
        budget = failures * (1 + _BRANCHES)
        reinforced = budget * ("CANOPY" in arms) + budget // 2 * ("Repairs, then CANOPY" in arms)
        examined = len(arms) * sum(_count(canopy, tasks) for tasks in splits)
        self._play_more(reinforced + budget * ("Own passes" in arms) + examined)
        if reinforced:
            self.trainings.append(Training("canopy", ActorConfig, canopy, reinforced))
        if distilled := failures * sum(arm != "CANOPY" for arm in arms):
            self.trainings.append(Training("distil", DistilConfig, distil, distilled))

    def _play_more(self, episodes: int) -> None:
        self.actors[0] = replace(self.actors[0], episodes=self.actors[0].episodes + episodes)

    @contextmanager
    def _input(self, subject: str) -> Iterator[None]:
        try:
            yield
        except TROUBLE as error:
            self.problems.append(Finding(subject, "failed", str(error), "The other parts are tried on made-up data."))


def _repairs(config: GrpoConfig) -> int:
    train = config.train
    group = train.steps_per_failure * train.hints_per_step if config.curator.decoder else train.group_size
    return train.steps * train.failures_per_step * group


def _count(chosen: Choices, tasks: str) -> int:
    """0 if the tasks cannot be found, which the rehearsal reports."""
    with suppress(*TROUBLE):
        return len(find_tasks(plan_engine(chosen, tasks)).select(tasks)) if tasks else 0
    return 0
