"""Runs each part's real command at a tiny size, and scales what that took to the whole command.

A model's own weights get a small batch, and not one request. A prompt that the batch shares is then read once, and a
token costs about what it does in the real command.
"""

import gc
import shutil
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import orjson

from actor_rl.gpu_layout import Node
from actor_rl.models.files import first_line
from actor_rl.models.loader import load_tokenizer
from actor_rl.models.memory import Footprint, Need
from actor_rl.recipe import Lora, PolicyGradient
from actor_rl.trainer.metrics_log import METRICS, Metrics, check_trackers
from curator.commands.actor import train_actor
from curator.commands.collect import play_tasks
from curator.commands.proven import distil_actor
from curator.commands.repair import propose_repairs
from curator.commands.repairer import RepairOrder
from curator.commands.replay import replay_repair
from curator.commands.train_curator import labels_for, train_by_grpo, train_offline
from curator.curators.chat_models import Model
from curator.curators.from_settings import find_curator
from curator.doctor.findings import TROUBLE, Finding, Forecast
from curator.doctor.room import TooLarge, require_room, sized, to_sample
from curator.doctor.workload import Asking, Playing, Training, Workload
from curator.plan.choices import Choices
from curator.plan.configs import plan_canopy, plan_distillation, plan_grpo
from curator.plan.resolver import plan_engine, plan_play
from curator.plan.runs import RunPlan
from curator.repair.cost_estimate import estimate_collection
from curator.repair.proven import Admission
from curator.repair.rows import stored_proposals
from curator.session.actor_setup import ActorSetup
from curator.session.session import RunSession, Session
from curator.training.label_files import Example, Labels, Manifest, Preference, write_labels
from curator.training.offline import training_row
from curator.training.recipes import DistilConfig, DpoConfig, GrpoConfig, Imitation, SftConfig
from curator.worlds import WORLDS
from replay.endpoints.token_budget import CHARS_PER_TOKEN
from replay.errors import BadInput, Fault
from replay.progress import Progress
from replay.records import FAILED, Message, Proposal, Repair, Step, Trajectory, Verdict
from replay.settings.loader import Table
from replay.settings.schema import ActorSettings
from replay.store.run import write_run

_BATCH, _TURNS, _TOKENS = 8, 10, 1024
"""The most episodes that are played at once, and the most that each takes."""
_NO_MEMO: Table = {"engine.memo": ""}
"""With the memo, a world might not be started at all."""
_HINT = "Read the last output again."
_MADE_UP = Trajectory(
    id="rehearsal",
    task_id="rehearsal",
    actor="",
    instruction="Count my notes.",
    messages=[Message(role="user", content="Count my notes.")],
    steps=[Step(reply="", code="print(len(notes))", output="3")] * 2,
    verdict=FAILED,
)


class _Stopwatch(Progress):
    """The times at which a command's last stage began and advanced. Loading a model comes before them."""

    def stage(self, name: str, total: int) -> Callable[[int], None]:
        self.times = [time.perf_counter()]
        return lambda _: self.times.append(time.perf_counter())


class Rehearsal:
    """The first actor's episodes count as failures. The curators read them, and they stand in for missing labels."""

    def __init__(self, plan: Workload) -> None:
        self._plan = plan
        self._folder, self._chosen, self._episode = plan.scratch / "made-up", Choices(), _MADE_UP
        """The run of those failures, the settings that played them, and the longest one."""
        self._episode_tokens = 0
        self._stretch = 1.0
        """How much more the actor is taken to write in a real episode than in one that the rehearsal cut short."""
        with write_run(self._folder) as run:
            run.trajectories.put(_MADE_UP)

    async def run(self) -> AsyncIterator[Finding]:
        plan = self._plan
        parts: list[tuple[str, Callable[[], Awaitable[Finding]]]] = [
            *(("episode", partial(self._play, part, number)) for number, part in enumerate(plan.actors)),
            *((part.name, partial(self._train, part)) for part in plan.trainings),
            *((part.subject, partial(self._ask, part)) for part in plan.curators),
        ]
        for subject, rehearse in parts:
            try:
                finding = await rehearse()
            except TooLarge as refusal:
                finding = refusal.finding
            except Exception as error:  # Whatever a library or a driver raises would also end the real command.
                cause = str(error) if isinstance(error, TROUBLE) else f"{type(error).__name__}: {first_line(error)}"
                finding = Finding("", "failed", cause, "The real command would stop here too.")
            yield replace(finding, subject=subject)
            gc.collect()

    async def _play(self, part: Playing, number: int) -> Finding:
        whole = plan_play(part.chosen, part.tasks).settings
        actor, chosen = whole.actor, part.chosen.but(_short(whole.actor) | {"seeds": [0]})
        setup, folder = ActorSetup(plan_play(chosen, part.tasks)), self._plan.scratch / f"episodes-{number}"
        assert isinstance(setup.actor, Model)
        size = to_sample(setup.actor)
        at_once = min(whole.concurrency, actor.batch_size) if size else whole.concurrency
        episodes, seconds = await _collect(setup, chosen, folder, part.tasks, 1 if actor.url else min(at_once, _BATCH))

        longest = max(episodes, key=_length)
        stopped = fmean(episode.ending in ("turns", "tokens") for episode in episodes)
        cut = stopped > 0.5 and actor != setup.settings.actor
        usual = estimate_collection(setup.tasks, actor, [longest.task_id], [] if cut else episodes).usage["actor"]
        written = fmean(sum(step.tokens for step in episode.steps) for episode in episodes)
        stretch = max(1, usual.tokens / max(1, written))
        tokens = 2 * usual.prompt_tokens // usual.requests if cut else _length(longest)
        if self._episode is _MADE_UP:
            self._folder, self._chosen, self._episode = folder, chosen, longest
            self._episode_tokens, self._stretch = tokens, stretch

        # All of the first prompt but its task, such as the rules and the tools, is in the sampler's memory once.
        shared = max(0, longest.steps[0].prompt_tokens - round(len(longest.instruction) / CHARS_PER_TOKEN))
        need = size.sampling(min(whole.concurrency, part.episodes), tokens, shared) if size else None
        like = f"of an assumed {usual.requests} steps" if cut else "like these"
        work, total = f"up to {part.episodes:,} episodes and branches {like}", seconds * stretch * part.episodes
        forecast = Forecast(work, usual.total * part.episodes, total / at_once, total / len(episodes))
        detail = (
            f"{actor.name} played {len(episodes)} episode(s), of up to {max(len(e.steps) for e in episodes)} step(s)"
        )
        if not any(step.code for episode in episodes for step in episode.steps):
            remedy = f"It wrote {written:.0f} tokens. See actor.prompt, actor.thinking and actor.action_format."
            return sized(Finding("", "warning", f"{detail}, but took no action", remedy), forecast, need, actor)
        return sized(Finding("", "ok", detail), forecast, need, actor)

    async def _ask(self, part: Asking) -> Finding:
        """As `repair --no-replay`."""
        model, watch = find_curator(part.curator, {}), _Stopwatch()
        settings, size = model.settings, to_sample(next(iter(model.parts.values())))
        with write_run(self._folder) as run:
            batch = 1 if settings.url else settings.batch_size
            order = RepairOrder(limit=batch, system=f"{part.subject} {len(run.header.systems)}", curator=model)
            done = await propose_repairs(RunPlan(run, self._chosen), Session(watch), order)
            if fault := done.spent or next(map(Fault, done.faults), None):
                raise fault
            proposals = [stored.proposal for name in done.ids for stored in stored_proposals(run, done.system, name)]
        lengths = [proposal.prompt_tokens + proposal.tokens for proposal in proposals]
        seconds = (watch.times[-1] - watch.times[0]) * part.proposals
        work, tokens = f"up to {part.proposals:,} proposals", round(fmean(lengths) * part.proposals)
        forecast = Forecast(work, tokens, seconds / settings.batch_size, seconds / len(proposals))
        longest = max(*lengths, self._episode_tokens)
        need = size.sampling(min(settings.batch_size, part.proposals), longest) if size else None
        # What the rehearsal has trained for two steps cannot be expected to write a repair.
        trial = settings.name.startswith(str(self._plan.scratch))
        name = f"{model.system}, as just trained," if trial else settings.name
        if trial or any(proposal.repair or proposal.abstained for proposal in proposals):
            return sized(Finding("", "ok", f"{name} read an episode and answered"), forecast, need, settings)
        remedy = f"It wrote {proposals[0].raw[:200]!r}. See its prompt and its turn_tokens."
        finding = Finding("", "warning", f"{name} gave no valid repair: {proposals[0].reason}", remedy)
        return sized(finding, forecast, need, settings)

    async def _train(self, part: Training) -> Finding:
        config, out = part.chosen.read(part.schema), {"out": str(self._plan.scratch / part.name)}
        if isinstance(config, SftConfig | DpoConfig):
            return self._offline(part, config, out)
        if isinstance(config, DistilConfig):
            return await self._distil(part, out)
        return await (self._grpo(part, config, out) if isinstance(config, GrpoConfig) else self._canopy(part, out))

    async def _canopy(self, part: Training, tiny: Table) -> Finding:
        """As `actor train`, on one group."""
        config = plan_canopy(part.chosen).settings
        model, train, group = Model(config.actor, "actor"), config.train, min(config.train.group_size, _BATCH)
        need = self._to_train(model, config.lora or (Lora() if model.is_adapter else None), train, config.node)
        tiny |= _one_step(train) | _short(config.actor) | {"train.tasks_per_step": 1, "train.group_size": group}
        (line,) = await train_actor(plan_canopy(part.chosen.but(tiny)), Session())
        finding, forecast = self._reinforced(line, group, part, train, config.node, self._stretch)
        return sized(finding, forecast, need, config.actor)

    async def _distil(self, part: Training, tiny: Table) -> Finding:
        """As `actor distil`: twice on the longest episode, as if it had passed."""
        steps = [step.model_copy(update={"error": None}) for step in self._episode.steps]
        passed = self._episode.model_copy(update={"steps": steps, "verdict": Verdict(passed=True, score=1)})
        with write_run(folder := shutil.copytree(self._folder, self._plan.scratch / "passed")) as run:
            run.trajectories.put(passed)
            config = plan_distillation(run, part.chosen).settings
        own, model = config.distil, Model(config.actor, "actor")
        check_trackers(own.trackers)
        lora = Lora() if model.is_adapter else None if own.full else config.lora
        need = self._to_train(model, lora, own, Node())
        chosen = part.chosen.but(tiny | {"distil.epochs": 2, "distil.trackers": []})
        line = (await distil_actor(chosen, Session(), [folder], Admission(held_out=True), "passes")).lines[-1]
        count, work = own.epochs * part.samples, f"{own.epochs:g} epoch(s) of an assumed {part.samples:,} conversations"
        forecast = _updates(work, round(count * self._episode_tokens), count * line["seconds"], Node())
        finding = Finding("", "ok", f"Took a training step on one conversation, with loss {line['loss']:.3g}")
        return sized(finding, forecast, need, config.actor)

    async def _grpo(self, part: Training, config: GrpoConfig, tiny: Table) -> Finding:
        """As `train grpo`, on one failure, with the fewest branches that score a repair."""
        if not (labels := _labels(config)):
            labels = self._made_up_labels(1)
            tiny |= {"labels": str(self._folder), "include_held_out": True}
        start, train = labels.curator(config.curator), config.train
        need = self._to_train(next(iter(start.parts.values())), Lora(), train, config.node)
        small = {"group_size": min(train.group_size, _BATCH), "steps_per_failure": 2}
        small["hints_per_step"] = min(train.hints_per_step, _BATCH // 2)
        cheap = {"failures_per_step": 1, "gate": False, "baseline": "failure", "early_stop": True}
        tiny |= _one_step(train) | _NO_MEMO | {"train": small | cheap}
        (line,) = await train_by_grpo(plan_grpo(part.chosen.but(tiny)), Session())
        finding, forecast = self._reinforced(line, line["candidates"], part, train, config.node)
        return sized(finding, forecast, need, start.settings)

    def _to_train(self, model: Model, lora: Lora | None, train: PolicyGradient | Imitation, node: Node) -> Need | None:
        """Refuses weights that do not fit. None without weights, which the command itself refuses."""
        if not model.weights:
            return None
        size = Footprint(model.weights, model.settings)
        longest = max(train.micro_batch_tokens, min(self._episode_tokens or size.context, size.context))
        need = size.training(lora, longest, checkpointing=train.gradient_checkpointing)
        require_room(need, model.settings, node)
        return need

    def _reinforced(
        self, line: Metrics, group: int, part: Training, train: PolicyGradient, node: Node, stretch: float = 1
    ) -> tuple[Finding, Forecast]:
        """Only the learner's time counts. The sampling is among the actor's episodes."""
        if line["quarantined"] or not line["action_tokens"]:
            raise Fault(line["fault"] or "the first prompt does not fit the model's context")
        seconds = line["seconds"] * (1 - line["learner_idle"]) * stretch * part.samples / group
        tokens = part.samples * (self._episode_tokens or line["action_tokens"] // group)
        detail = f"Took a training step on a group of {group}, with logprob_gap {line['logprob_gap']:.1g}"
        return Finding("", "ok", detail), _updates(f"{train.steps} steps", tokens, seconds, node)

    def _offline(self, part: Training, config: SftConfig | DpoConfig, tiny: Table) -> Finding:
        """As `train sft` or `dpo`: twice on the batch of the longest examples, which needs the most memory."""
        check_trackers(config.trackers)
        rows, _ = config.split_batch(len(config.node.gpus) or 1)
        labels = (real := _labels(config)) or self._made_up_labels(rows)
        start = labels.curator(config.curator, config.role)
        examples = labels.examples() if isinstance(config, SftConfig) else labels.preferences(config.role)
        if not start.weights:
            raise BadInput("a curator is trained from its weights. Leave out curator.url.")
        lora = config.lora if isinstance(config, SftConfig) else Lora()
        size = Footprint(start.weights[config.role], start.settings)
        need = partial(size.training, lora, checkpointing=config.gradient_checkpointing)
        require_room(need(0), start.settings, Node())

        form, tokenizer = start.settings.form(config.role), load_tokenizer(start.weights[config.role])

        def length(example: Example) -> int:
            parts = (training_row(example, form) or {}).values()
            return sum(len(tokenizer.encode(message["content"])) for part in parts for message in part)

        lengths = [*map(length, examples)]
        batch = sorted(range(len(examples)), key=lengths.__getitem__)[-rows:]
        self._write_labels([examples[number] for number in batch])
        tiny |= {"labels": str(self._folder), "include_held_out": True, "epochs": 2, "accumulation": 1, "trackers": []}
        tiny["curator"] = start.settings
        final = train_offline(config.model_copy(update=tiny), watch := _Stopwatch())
        first = orjson.loads(final.with_name(METRICS).read_bytes().splitlines()[0])
        if first["grad_norm"] is None or not first["loss"]:
            raise BadInput(f"the first step has a loss of {first['loss']} and a gradient of {first['grad_norm']}")

        count, tokens = len(examples) if real else max(1, part.samples), round(first["num_tokens"])
        batches = config.epochs * count * fmean(lengths) / sum(lengths[number] for number in batch)
        work = f"{config.epochs:g} epoch(s) of {'' if real else 'an assumed '}{count:,} examples"
        forecast = _updates(work, round(tokens * batches), (watch.times[-1] - watch.times[-2]) * batches, config.node)
        finding = Finding("", "ok", f"Took a training step on {tokens:,} tokens, with loss {first['loss']:.3g}")
        return sized(finding, forecast, need(tokens), start.settings)

    def _made_up_labels(self, count: int) -> Labels:
        good, bad = (Repair(step_id=0, repair_hint=hint) for hint in (_HINT, "Go on."))
        pair = Example.of(self._episode, good, 0, 0).against(bad, 0)
        return replace(self._write_labels([pair] * count), prompts=WORLDS[plan_engine(self._chosen).kind].curator)

    def _write_labels(self, examples: Sequence[Example]) -> Labels:
        """Into the run of the failures, where GRPO finds those and their actor."""
        blank: dict[str, Any] = dict.fromkeys(("failures", "candidates", "examples", "quarantined"), 0)
        blank |= {"teacher": "", "identity": "", "scenarios": [], "files": {}}
        manifest = Manifest(**blank, tasks=[self._episode.task_id])
        pairs = [example for example in examples if isinstance(example, Preference)]
        return Labels({self._folder: write_labels(self._folder, examples, pairs, manifest)})


async def _collect(
    setup: ActorSetup, chosen: Choices, folder: Path, tasks: str, count: int
) -> tuple[list[Trajectory], float]:
    """As `collect`, and `replay` from one last step. Returns the episodes, and the seconds that they took together."""
    task_ids = setup.tasks.select(tasks) if tasks else sorted(setup.tasks.task_ids())
    task_ids = ([task_id for task_id in task_ids if task_id not in setup.no_hints] or task_ids)[:count]
    with write_run(folder) as run:
        async with aclosing(RunSession(run, watch := _Stopwatch())) as session:
            setup.bind(run)
            async with session.replayer(setup, run) as replayer:  # So that the engine's start is not timed.
                await (await replayer.engine.open(task_ids[0])).close()
            played = await play_tasks(setup, session, folder, task_ids, count // len(task_ids))
            if played.faults:
                raise Fault(played.faults[0])
            first, *_ = episodes = [run.find(name) for name in played.ids]
            if first.task_id not in setup.no_hints:
                proposal = Proposal(raw="", repair=Repair(step_id=len(first.steps) - 1, repair_hint=_HINT))
                row = await replay_repair(RunPlan(run, chosen), session, first.id, proposal)
                if not row.complete:
                    raise Fault(row.reason)
        for episode in episodes:
            run.trajectories.put(episode.model_copy(update={"verdict": FAILED}))
    return episodes, watch.times[-1] - watch.times[0]


def _short(actor: ActorSettings) -> Table:
    return _NO_MEMO | {
        "actor.max_turns": min(actor.max_turns, _TURNS),
        "actor.max_tokens": min(actor.max_tokens, _TOKENS),
    }


def _one_step(train: PolicyGradient) -> Table:
    """A small group is often tied, and only a KL penalty has it scored then. Trackers are checked, and get nothing."""
    check_trackers(train.trackers)
    return {"train.steps": 1, "train.kl": train.kl or 1e-4, "train.keep_steps": [], "train.trackers": []}


def _length(episode: Trajectory) -> int:
    return sum(step.prompt_tokens + step.tokens for step in episode.steps[-1:])


def _labels(config: SftConfig | DpoConfig | GrpoConfig) -> Labels | None:
    with suppress(BadInput):
        return labels_for(config)
    return None


def _updates(work: str, tokens: int, seconds: float, node: Node) -> Forecast:
    return Forecast(f"the updates of {work}", tokens, seconds / (len(node.gpus) or 1), seconds)
