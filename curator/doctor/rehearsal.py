"""Takes one tiny batch through each part of a plan, and scales what that took to the whole command."""

import gc
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from actor_rl.gpu_layout import Node
from actor_rl.models.files import first_line
from actor_rl.models.loader import device_for
from actor_rl.models.memory import Footprint, Need, device_memory
from actor_rl.recipe import Lora
from actor_rl.trainer.metrics_log import check_trackers
from curator.commands.train_curator import labels_for
from curator.curators.chat_models import Model
from curator.curators.from_settings import CuratorModel, find_curator
from curator.curators.prompt_text import Role, task_text
from curator.doctor.findings import TROUBLE, Finding, Forecast, gib
from curator.doctor.trial_updates import Trial, try_canopy, try_grpo, try_offline
from curator.doctor.workload import Asking, Playing, Training, Workload
from curator.plan.configs import plan_canopy
from curator.plan.resolver import Plan, curator_in, named_curator, plan_play
from curator.repair.cost_estimate import estimate_collection
from curator.session.actor_setup import ActorSetup
from curator.session.session import Session
from curator.training.label_files import Example, Labels, Preference
from curator.training.recipes import ActorConfig, DpoConfig, GrpoConfig, SftConfig
from curator.worlds import STARTER, WORLDS
from replay.actions.conversation import seen_at
from replay.actions.formats import as_sent
from replay.errors import BadInput, Fault
from replay.progress import Progress
from replay.protocols import Request
from replay.records import FAILED, Message, Repair, Step, Trajectory
from replay.settings.engines import AppWorldSettings, EngineSettings
from replay.settings.schema import ModelSettings
from replay.store.run import write_run

_TURNS, _TOKENS = 10, 1024
"""The most that the rehearsal's episode takes."""
_REPLY_TOKENS = 32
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


class _TooLarge(Exception):
    def __init__(self, finding: Finding) -> None:
        self.finding = finding


class Rehearsal:
    """The episode that an actor plays is what the curators read, and what stands in for missing labels."""

    def __init__(self, plan: Workload) -> None:
        self._plan, self._episode, self._episode_tokens = plan, _MADE_UP, 0
        self._engine: EngineSettings = AppWorldSettings()

    async def run(self) -> AsyncIterator[Finding]:
        plan = self._plan
        parts: list[tuple[str, Callable[[], Awaitable[Finding]]]] = [
            *(("episode", partial(self._play, own, number)) for number, own in enumerate(plan.actors)),
            *((own.name, partial(self._train, own)) for own in plan.trainings),
            *((own.subject, partial(self._ask, own)) for own in plan.curators),
        ]
        for subject, part in parts:
            try:
                finding = await part()
            except _TooLarge as refusal:
                finding = refusal.finding
            except Exception as error:  # Whatever a library or a driver raises would also end the real command.
                cause = str(error) if isinstance(error, TROUBLE) else f"{type(error).__name__}: {first_line(error)}"
                finding = Finding("", "failed", cause, "The real command would stop here too.")
            yield replace(finding, subject=subject)
            gc.collect()

    async def _play(self, part: Playing, number: int) -> Finding:
        whole = plan_play(part.chosen, part.tasks).settings
        actor, self._engine = whole.actor, whole.engine
        short = {"max_turns": min(actor.max_turns, _TURNS), "max_tokens": min(actor.max_tokens, _TOKENS)}
        # With the memo, a world might not be started at all.
        engine = whole.engine.model_copy(update={"memo": ""})
        setup = ActorSetup(Plan(whole.model_copy(update={"actor": actor.model_copy(update=short), "engine": engine})))
        assert isinstance(setup.actor, Model)
        size = _to_sample(setup.actor)
        task_ids = setup.tasks.select(part.tasks) if part.tasks else sorted(setup.tasks.task_ids())
        task_id = min(task_ids, key=lambda own: own in setup.no_hints)
        with write_run(self._plan.scratch / f"episode-{number}") as run:
            setup.bind(run)
            async with Session().replayer(setup, run) as replayer:
                await (await replayer.engine.open(task_id)).close()  # So that the engine's start is not timed.
                began = time.perf_counter()
                episode = run.find(*await replayer.collect([task_id], 1, Progress()))
                seconds, fault = time.perf_counter() - began, episode.fault
                if not fault:
                    hint = None if task_id in setup.no_hints else _HINT
                    fault = (await replayer.branch(episode, len(episode.steps) - 1, 0, hint)).fault
        if fault:
            raise Fault(fault)

        cut = episode.ending in ("turns", "tokens") and actor != setup.settings.actor
        usual = estimate_collection(setup.tasks, actor, [task_id], [] if cut else [episode]).usage["actor"]
        written, last = sum(step.tokens for step in episode.steps), episode.steps[-1]
        seconds *= max(1, usual.tokens / max(1, written))
        self._episode = episode
        self._episode_tokens = 2 * usual.prompt_tokens // usual.requests if cut else last.prompt_tokens + last.tokens
        need = size.sampling(min(whole.concurrency, part.episodes), self._episode_tokens) if size else None
        like = f"of an assumed {usual.requests} steps" if cut else "like it"
        work, total = f"up to {part.episodes:,} episodes and branches {like}", seconds * part.episodes
        forecast = Forecast(work, usual.total * part.episodes, total / whole.concurrency, total)
        detail = f"{actor.name} played {len(episode.steps)} step(s) of {task_id}, and a branch from the last"
        if not any(step.code for step in episode.steps):
            remedy = f"It wrote {written} tokens. See actor.prompt, actor.thinking and actor.action_format."
            return _sized(Finding("", "warning", f"{detail}, but took no action", remedy), forecast, need, actor)
        return _sized(Finding("", "ok", detail), forecast, need, actor)

    async def _ask(self, part: Asking) -> Finding:
        model = curator_in(self._engine, part.curator)
        settings = model.settings
        size = _to_sample(next(iter(model.parts.values())))
        async with model.open() as curator:
            began = time.perf_counter()
            proposal = await curator.propose(self._episode)
            seconds = (time.perf_counter() - began) * part.proposals
        tokens = (proposal.prompt_tokens + proposal.tokens) * part.proposals
        longest = max(proposal.prompt_tokens + proposal.tokens, self._episode_tokens)
        need = size.sampling(min(settings.batch_size, part.proposals), longest) if size else None
        forecast = Forecast(f"up to {part.proposals:,} proposals", tokens, seconds / settings.batch_size, seconds)
        # What the rehearsal has trained for two steps cannot be expected to write a repair.
        trial = settings.name.startswith(str(self._plan.scratch))
        name = f"{model.system}, as just trained," if trial else settings.name
        if proposal.repair or proposal.abstained or trial:
            return _sized(Finding("", "ok", f"{name} read an episode and answered"), forecast, need, settings)
        remedy = f"It wrote {proposal.raw[:200]!r}. See its prompt and its turn_tokens."
        finding = Finding("", "warning", f"{name} gave no valid repair: {proposal.reason}", remedy)
        return _sized(finding, forecast, need, settings)

    async def _train(self, part: Training) -> Finding:
        config = part.chosen.read(part.schema)
        if isinstance(config, SftConfig | DpoConfig):
            return self._offline(part, config)
        if isinstance(config, GrpoConfig):
            return await self._grpo(part, config)
        return await self._canopy(part, plan_canopy(part.chosen).settings)

    async def _canopy(self, part: Training, config: ActorConfig) -> Finding:
        model, train, episode = Model(config.actor, "actor"), config.train, self._episode
        if not model.weights:
            raise BadInput("an actor is trained from its weights. Give a vLLM server as actor.vllm, not as actor.url.")
        check_trackers(train.trackers)
        size, lora = Footprint(model.weights, config.actor), config.lora or (Lora() if model.is_adapter else None)
        longest = max(train.micro_batch_tokens, min(self._episode_tokens or size.context, size.context))
        need = size.training(lora, longest, checkpointing=train.gradient_checkpointing)
        _require_room(need, config.actor, config.node)
        asked = Request(seen_at(episode, len(episode.steps) - 1, config.actor), 0, _REPLY_TOKENS, tools=episode.tools)
        trial = await try_canopy(config, model, as_sent(asked, config.actor), self._plan.scratch)
        tokens = part.samples * (self._episode_tokens or trial.tokens)
        return _trained(trial, f"{train.steps} steps", tokens, need, config.actor, config.node)

    async def _grpo(self, part: Training, config: GrpoConfig) -> Finding:
        start, train = self._start(config), config.train
        if not all(own.is_adapter for own in start.parts.values()):
            raise BadInput("GRPO starts from the weights of an adapter, such as the one that SFT made")
        check_trackers(train.trackers)
        size = Footprint(next(iter(start.weights.values())), start.settings)
        longest = max(train.micro_batch_tokens, min(self._episode_tokens or size.context, size.context))
        need = size.training(Lora(), longest, checkpointing=train.gradient_checkpointing)
        _require_room(need, start.settings, config.node)
        (out := self._plan.scratch / part.name).mkdir()
        trial = await try_grpo(config, start, self._episode, out)
        return _trained(trial, f"{train.steps} steps", part.samples * trial.tokens, need, start.settings, config.node)

    def _offline(self, part: Training, config: SftConfig | DpoConfig) -> Finding:
        """The batch is that of the longest examples, which needs the most memory."""
        start, labels = self._start(config, config.role), _labels(config)
        if not start.weights:
            raise BadInput("a curator is trained from its weights. Leave out curator.url.")
        check_trackers(config.trackers)
        rows, _ = config.split_batch(len(config.node.gpus) or 1)
        examples: list[Example] = [self._made_up_pair()] * max(1, part.samples)
        if labels:
            pairs = (
                p for p in labels.preferences() if config.role == "joint" or p.repair.step_id == p.rejected.step_id
            )
            examples = labels.examples() if isinstance(config, SftConfig) else list(pairs)

        def length(example: Example) -> int:
            shown = (len(step.code) + min(len(step.output), start.settings.output_chars) for step in example.steps)
            return 1 + len(example.task) + sum(shown)

        batch, size = sorted(examples, key=length)[-rows:], Footprint(start.weights[config.role], start.settings)
        lora = config.lora if isinstance(config, SftConfig) else Lora()
        on_gpu = device_for(start.settings).type == "cuda"
        checkpointing = on_gpu if config.gradient_checkpointing is None else config.gradient_checkpointing
        sized = partial(size.training, lora, checkpointing=checkpointing)
        _require_room(sized(0), start.settings, Node())
        calls_tools = any(own.calls_tools for own in labels.manifests.values()) if labels else self._episode.calls_tools
        trial = try_offline(config, batch, self._plan.scratch / part.name, calls_tools=calls_tools)
        tokens = round(trial.tokens * config.epochs * sum(map(length, examples)) / sum(map(length, batch)))
        work = f"{config.epochs:g} epoch(s) of {'' if labels else 'an assumed '}{len(examples):,} examples"
        return _trained(trial, work, tokens, sized(trial.tokens), start.settings, config.node)

    def _start(self, config: SftConfig | DpoConfig | GrpoConfig, role: Role | None = None) -> CuratorModel:
        if labels := _labels(config):
            return labels.curator(config.curator, role)
        named = named_curator(config.curator, starter=self._engine.root == STARTER)
        return find_curator(named, WORLDS[self._engine.kind].curator, role)

    def _made_up_pair(self) -> Preference:
        episode, scores = self._episode, dict.fromkeys(("utility", "confirmed_utility", "rejected_utility"), 0.0)
        good, bad = (Repair(step_id=0, repair_hint=hint) for hint in (_HINT, "Go on."))
        about: dict[str, Any] = {"trajectory_id": episode.id, "task_id": episode.task_id, "task": task_text(episode)}
        return Preference(**about | scores, steps=episode.steps, repair=good, rejected=bad)


def _labels(config: SftConfig | DpoConfig | GrpoConfig) -> Labels | None:
    with suppress(BadInput):
        return labels_for(config)
    return None


def _to_sample(model: Model) -> Footprint | None:
    """None for a model on a server. Refuses weights that do not fit this process."""
    if not model.weights or model.settings.vllm:
        return None
    size = Footprint(model.weights, model.settings)
    _require_room(size.sampling(0, 0), model.settings, Node())
    return size


def _require_room(need: Need, settings: ModelSettings, node: Node) -> None:
    """Loading what cannot fit would get this process killed, with no message."""
    if need.fixed <= (room := device_memory(settings)):
        return
    detail = f"{settings.name} needs {gib(need.fixed)} before any batch, and its device has {gib(room)}"
    if node.parallelism == "ddp":
        raise _TooLarge(Finding("", "failed", detail, "Use a smaller model, a server, a LoRA or FSDP."))
    remedy = f"FSDP splits that over {len(node.gpus)} GPUs. Try it by launching with --set train.steps=1."
    raise _TooLarge(Finding("", "warning", f"Not rehearsed: {detail}", remedy))


def _trained(trial: Trial, work: str, tokens: int, need: Need, settings: ModelSettings, node: Node) -> Finding:
    seconds = tokens * trial.seconds / trial.tokens
    forecast = Forecast(f"the updates of {work}", tokens, seconds / (len(node.gpus) or 1), seconds)
    finding = Finding("", "ok", f"Took a training step on {trial.tokens:,} tokens, with {trial.outcome}")
    return _sized(finding, forecast, need, settings)


def _sized(finding: Finding, forecast: Forecast, need: Need | None, settings: ModelSettings) -> Finding:
    finding = replace(finding, estimate=replace(forecast, memory_bytes=need.most if need else None))
    if need and finding.status == "ok" and need.most > (room := device_memory(settings)):
        remedy = (
            f"Sequences of that length would not fit the device's {gib(room)}. If it runs out, lower context_tokens, "
            "the batch or --concurrency, or in training set gradient_checkpointing."
        )
        return replace(finding, status="warning", remedy=remedy)
    return finding
