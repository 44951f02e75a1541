"""From an actor's weights to a folder with provenance: by CANOPY, or by imitating its repaired episodes."""

import logging
import math
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from transformers import PreTrainedTokenizerBase

from actor_rl.canopy import CanopyTrainer
from actor_rl.distributed.learners import LearnersSpec, PolicySpec, assemble
from actor_rl.guidance import Guide
from actor_rl.models.files import Weights
from actor_rl.models.loader import load_tokenizer
from actor_rl.recipe import CHECKPOINT, PolicyGradient
from actor_rl.samplers.in_process import InProcessSampler
from actor_rl.samplers.transcriber import Transcriber
from actor_rl.trainer.feed import Feed, learning_thread
from actor_rl.trainer.loop import batch_of, run_steps
from actor_rl.trainer.metrics_log import Metrics, check_trackers
from actor_rl.trainer.micro_batches import Experience
from actor_rl.trainer.policy_gradient import Imitator
from actor_rl.trainer.token_policy import TokenPolicy
from actor_rl.trainer.token_traces import trace_of
from actor_rl.trainer.trainable import Trainable
from actor_rl.vllm.sampler import VllmSampler
from curator.curators.chat_models import Model
from curator.curators.from_settings import CuratorModel
from curator.curators.plugins import OwnCurator
from curator.curators.protocol import Curator
from curator.curators.provenance import Provenance, descent
from curator.repair.leaks import leaks_in
from curator.repair.rows import ask
from curator.training.continuation import trains_verbatim, with_targets
from curator.training.folder import stored_arguments, training_folder
from curator.training.policies import open_policies
from curator.training.recipes import ActorConfig, DistilConfig
from replay.branching.fault_policy import EpisodeRunner
from replay.endpoints.token_budget import Meter
from replay.episode import Start
from replay.errors import BadInput
from replay.files import digest
from replay.progress import Progress
from replay.protocols import Engine, Facts
from replay.records import Repair, Step, Trajectory
from replay.settings.prompts import Prompt
from replay.settings.schema import ActorSettings
from replay.store.migrate import WHAT_WAS_READ
from replay.store.output_folder import replacing
from replay.store.storable import storable
from replay.worlds.footprint import Ledger

log = logging.getLogger(__name__)

_TRAINED_FOR = {"prompt", "thinking", "keep_thinking", "output_chars", "max_turns", "max_tokens", "turn_tokens"}


@dataclass(frozen=True)
class _Lineage:
    """What a trained actor starts from and is trained on. `data` is the hash of its tasks or conversations."""

    method: Literal["canopy", "sft"]
    start: Weights
    actor: ActorSettings
    data: str
    scenarios: Collection[str]
    arguments: Facts

    def write(self, trainable: Trainable, tokenizer: PreTrainedTokenizerBase, folder: Path, steps: int) -> None:
        with replacing(folder) as draft:
            trainable.save(draft)
            tokenizer.save_pretrained(draft)
            Provenance(
                role="actor",
                method=self.method,
                **descent(draft, self.start, self.scenarios),
                prompt_sha256=Prompt(self.actor.prompt).hash,
                training_manifest_sha256=self.data,
                training_arguments=storable(self.arguments) | {"train.steps": steps},
                settings=self.actor.model_dump(include=_TRAINED_FOR),
            ).save(draft)


async def run_canopy(
    config: ActorConfig,
    model: Model,
    engine: Engine,
    tiers: Mapping[str, int],
    scenarios: set[str],
    facts: Facts,
    progress: Progress,
    curator: CuratorModel | OwnCurator | None = None,
) -> list[Metrics]:
    """`model` is `config.actor`, which samples as in training. `facts` is its identity with the tasks in `tiers`.

    `curator` is that of `config.guide`.
    """
    out, train, start = Path(config.out), config.train, model.weights
    assert start
    if start.base and config.lora:
        raise BadInput(f"{start.name} is an adapter, and is trained further as it is. Leave out the lora table.")
    check_trackers(train.trackers)
    begun = stored_arguments(out, CHECKPOINT)
    actor = config.actor.model_copy(update={"keep_thinking": trains_verbatim(config.actor, start, begun)})
    config = config.model_copy(update={"actor": actor, "lora": config.lora and with_targets(config.lora, start, begun)})
    facts = facts | {"actor.keep_thinking": actor.keep_thinking}
    chosen = config.model_dump(mode="json", include={"seed", "lora"}) | train.facts("train")
    if config.guide and curator:
        chosen |= config.guide.facts("guide") | {f"guide.{key}": value for key, value in curator.facts().items()}
    tasks = digest(sorted(tiers))
    lineage = _Lineage("canopy", start, actor, tasks, scenarios, chosen | {"engine.data": facts["engine.data"]})

    async with AsyncExitStack() as stack:
        host = await stack.enter_async_context(model.host()) if actor.vllm else None
        guided_by = curator.settings if config.guide and curator else None
        stack.enter_context(training_folder(out, chosen | facts | {"the list of tasks": tasks}, CHECKPOINT, guided_by))
        ledger = Ledger(out, config.engine)
        if not any(out.glob(CHECKPOINT)):
            ledger.clear()
        ledger.require_same()
        ledger.require_permission()
        opened = await stack.enter_async_context(curator.open()) if curator else None
        specs = {"actor": PolicySpec(start, partial(TokenPolicy, temperature=train.temperature))}
        spec, tokenizer = LearnersSpec(specs, actor, train, config.lora, config.seed), load_tokenizer(start)
        learners, publisher = await stack.enter_async_context(open_policies(spec, host, out))
        sampler = (
            VllmSampler(publisher.served["actor"], start, tokenizer, actor)
            if publisher
            else InProcessSampler(learners.model, tokenizer, actor, learners.trainables["actor"].live)
        )
        runner, guide = EpisodeRunner(ledger.around(engine), sampler, config), None
        if config.guide and opened:
            propose, transcriber = _fairly(opened, engine, runner.meter), Transcriber(learners.model, tokenizer, actor)
            guide = Guide(config.guide, propose, runner, engine.task, actor, transcriber)
        # In this process the sampler uses the very model that learns. Several updates each need the whole batch.
        apart = publisher and not train.share_gpus and train.updates == 1
        beside = stack.enter_context(learning_thread()) if apart else None
        feed = Feed(learners.by_name["actor"], publisher.make_room if publisher else None, beside)
        trainer = CanopyTrainer(config, tiers, runner, feed, guide)
        step = publisher.before(trainer.step) if publisher else trainer.step
        save = partial(lineage.write, learners.trainables["actor"], tokenizer)
        return await run_steps(out, train, learners.by_name, step, save, progress, sampler.busy, train.tokens)


def _fairly(curator: Curator, engine: Engine, meter: Meter) -> Callable[[Trajectory], Awaitable[Repair | None]]:
    """An actor would only learn to guess from a hint that gives the answer away."""

    async def propose(failure: Trajectory) -> Repair | None:
        repair = (await ask(curator, failure, 0, meter)).repair
        return None if repair and leaks_in(engine, repair.repair_hint, failure) else repair

    return propose


async def run_distillation(
    config: DistilConfig,
    start: Weights,
    shown: Sequence[tuple[Start, Sequence[Step]]],
    scenarios: set[str],
    progress: Progress,
) -> list[Metrics]:
    """Only the replies in the steps of `shown` are trained on: not what comes before them, nor the world's outputs."""
    out, own = Path(config.out), config.distil
    check_trackers(own.trackers)
    begun = stored_arguments(out, CHECKPOINT)
    actor = config.actor.model_copy(update={"keep_thinking": trains_verbatim(config.actor, start, begun)})
    lora = None if own.full or start.base else with_targets(config.lora, start, begun)
    chosen: Facts = {"seed": config.seed, "lora": lora.model_dump() if lora else None} | own.facts("distil")
    data = digest(
        [[first.trajectory_id, len(first.prefix), [s.code + s.reply for s in steps]] for first, steps in shown]
    )
    facts = chosen | start.facts("actor") | actor.facts("actor") | {"the conversations": data}
    read = ([*first.messages, *first.prefix, *steps] for first, steps in shown)
    facts[WHAT_WAS_READ] = digest([[part.model_dump(include={"content", "output"}) for part in one] for one in read])
    train = PolicyGradient(**own.model_dump(include=set(PolicyGradient.model_fields)), weight_decay=0)
    spec = LearnersSpec(
        {"actor": PolicySpec(start, partial(TokenPolicy, temperature=1))}, actor, train, lora, config.seed, Imitator
    )

    with training_folder(out, facts, CHECKPOINT), assemble(spec) as learners:
        transcriber = Transcriber(learners.model, tokenizer := load_tokenizer(start), actor)
        examples, openings, cut = [], [], 0
        for first, steps in shown:
            replies = await transcriber.transcribe(first, steps)
            examples += [Experience(trace_of(replies), 1.0)] * bool(replies)
            openings += [digest([first.task.system, list(first.task.tools)])] * bool(replies)
            cut += len(replies) < len(steps)
        if not examples:
            raise BadInput(f"no conversation fits the context of {start.name}. See actor.context_tokens.")
        if cut:
            log.warning("%d conversation(s) do not fit the model's context, and lose their last steps.", cut)

        async def step(number: int) -> Metrics:
            # Tools and rules may be most of a conversation, and a batch reads those that it shares once.
            batch = batch_of(examples, own.batch_size, config.seed, number, openings)
            line = learners.by_name["actor"].learn(batch, number)
            return {key: line[key] for key in ("loss", "grad_norm", "entropy", "action_tokens")}

        steps_in_all = math.ceil(own.epochs * len(examples) / min(own.batch_size, len(examples)))
        save = partial(
            _Lineage("sft", start, actor, data, scenarios, chosen).write, learners.trainables["actor"], tokenizer
        )
        return await run_steps(
            out, train.model_copy(update={"steps": steps_in_all}), learners.by_name, step, save, progress
        )
