"""One training step by the real trainers, on a tiny batch. Nothing is kept."""

import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import orjson

from actor_rl.distributed.learners import Learners, LearnersSpec, PolicySpec
from actor_rl.models.loader import load_tokenizer
from actor_rl.samplers.in_process import InProcessSampler
from actor_rl.trainer.micro_batches import Experience
from actor_rl.trainer.token_policy import TokenPolicy
from actor_rl.trainer.token_traces import Tokens
from actor_rl.vllm.publisher import Publisher
from actor_rl.vllm.sampler import VllmSampler
from curator.curators.chat_models import Model
from curator.curators.from_settings import CuratorModel
from curator.curators.from_weights import LocalParts, ServedParts, writer_of
from curator.curators.prompt_tokens import PromptTokenizer
from curator.curators.selector import Choice, SelectorPolicy
from curator.training.label_files import EXAMPLES, MANIFEST, PREFERENCES, Example, Manifest, Preference
from curator.training.offline import train_dpo, train_sft
from curator.training.policies import open_policies
from curator.training.recipes import ActorConfig, DpoConfig, GrpoConfig, SftConfig
from replay.errors import BadInput
from replay.files import file_digest
from replay.progress import Progress
from replay.protocols import Request
from replay.records import Trajectory
from replay.store.jsonl import write_record, write_records

_WHOLE_DISTRIBUTION = {"top_p": 1.0, "top_k": 0}


@dataclass(frozen=True)
class Trial:
    tokens: int
    seconds: float
    outcome: str


class _Stopwatch(Progress):
    def __init__(self) -> None:
        self.times: list[float] = []

    def stage(self, name: str, total: int) -> Callable[[int], None]:
        return lambda _: self.times.append(time.perf_counter())


def try_offline(config: SftConfig | DpoConfig, batch: Sequence[Example], out: Path, *, calls_tools: bool) -> Trial:
    """Two steps, of which the second is timed. The adapter is then in `out`."""
    (labels := out.with_name(f"{out.name}-labels")).mkdir()
    write_records(labels / EXAMPLES, batch)
    write_records(labels / PREFERENCES, [pair for pair in batch if isinstance(pair, Preference)])
    files = {name: file_digest(labels / name) for name in (EXAMPLES, PREFERENCES)}
    blank: dict[str, Any] = {
        "teacher": "",
        "identity": "",
        "tasks": [],
        "scenarios": [],
        "failures": 0,
        "candidates": 0,
    }
    manifest = Manifest(**blank, examples=len(batch), quarantined=0, files=files, calls_tools=calls_tools)
    write_record(labels / MANIFEST, manifest)
    tiny = {"out": str(out), "labels": str(labels), "epochs": 2, "accumulation": 1, "trackers": []}
    config, watch = config.model_copy(update=tiny), _Stopwatch()
    if isinstance(config, SftConfig):
        train_sft(config, watch)
    else:
        train_dpo(config, watch)
    first = orjson.loads((out / "metrics.jsonl").read_bytes().splitlines()[0])
    if first["grad_norm"] is None or not first["loss"]:
        raise BadInput(f"the first step has a loss of {first['loss']} and a gradient of {first['grad_norm']}")
    return Trial(round(first["num_tokens"]), watch.times[-1] - watch.times[-2], f"loss {first['loss']:.3g}")


async def try_canopy(config: ActorConfig, model: Model, request: Request, out: Path) -> Trial:
    """`config.actor` samples as in training."""
    assert model.weights
    settings = config.actor
    policy = PolicySpec(model.weights, partial(TokenPolicy, temperature=settings.temperature))
    spec, tokenizer = LearnersSpec({"actor": policy}, settings, config.train, config.lora), load_tokenizer(policy.start)
    async with _policies(model, spec, out) as (learners, publisher):
        sampler = (
            VllmSampler(publisher.served["actor"], model.weights, tokenizer, settings)
            if publisher
            else InProcessSampler(learners.model, tokenizer, settings, learners.trainables["actor"].live)
        )
        if not (reply := await sampler.reply(request)):
            raise BadInput("the opening prompt does not fit the actor's context")
        return await _learn(learners, publisher, {"actor": Tokens.of(reply)})


async def try_grpo(config: GrpoConfig, start: CuratorModel, failure: Trajectory, out: Path) -> Trial:
    weights, temperature = start.weights, config.train.temperature
    settings = start.settings.model_copy(update={"temperature": temperature} | _WHOLE_DISTRIBUTION)
    writing = partial(TokenPolicy, temperature=temperature)
    specs = {f"as_{r}": PolicySpec(own, SelectorPolicy if r == "selector" else writing) for r, own in weights.items()}
    spec, writer = LearnersSpec(specs, settings, config.train), list(weights)[-1]
    async with _policies(start.parts[writer], spec, out) as (learners, publisher):
        parts = (
            ServedParts(weights, {role: publisher.served[f"as_{role}"] for role in weights})
            if publisher
            else LocalParts(learners.model, {role: learners.trainables[f"as_{role}"].live for role in weights})
        )
        reader, step_id = PromptTokenizer(weights[writer], settings), 0 if writer == "decoder" else None
        _, reply = await writer_of(parts, writer, reader, settings).write(failure, 0, step_id)
        if not reply:
            raise BadInput("the episode does not fit the curator's context, even with its outputs cut")
        samples: dict[str, Any] = {f"as_{writer}": Tokens.of(reply)}
        if "selector" in weights:
            selector = parts.selector(reader, settings)
            if (options := selector.options(failure)) and (chances := await selector.probabilities(failure)):
                samples["as_selector"] = Choice.of(options, chances, chances.index(max(chances)))
        return await _learn(learners, publisher, samples)


@asynccontextmanager
async def _policies(model: Model, spec: LearnersSpec, out: Path) -> AsyncIterator[tuple[Learners, Publisher | None]]:
    async with AsyncExitStack() as stack:
        host = await stack.enter_async_context(model.host()) if spec.model.vllm else None
        learners, publisher = await stack.enter_async_context(open_policies(spec, host, out))
        if publisher:
            await publisher.publish(1)
        yield learners, publisher


async def _learn(learners: Learners, publisher: Publisher | None, samples: Mapping[str, Any]) -> Trial:
    if publisher:
        await publisher.make_room()
    began = time.perf_counter()
    lines = [learners.by_name[name].learn([Experience([sample], 1.0)], 1) for name, sample in samples.items()]
    outcome = f"logprob_gap {max(line['logprob_gap'] for line in lines):.1g}"
    return Trial(sum(sample.length for sample in samples.values()), time.perf_counter() - began, outcome)
