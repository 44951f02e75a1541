"""One training step by the real trainers, on a tiny batch. Nothing is kept."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from actor_rl.trainer.micro_batches import Experience
from actor_rl.trainer.policy_gradient import Learning
from actor_rl.trainer.token_traces import Tokens
from actor_rl.vllm.publisher import Publisher
from curator.curators.chat_models import Model
from curator.curators.from_settings import CuratorModel
from curator.curators.selector import Choice
from curator.training.label_files import EXAMPLES, MANIFEST, PREFERENCES, Example, Manifest, Preference
from curator.training.offline import train_dpo, train_sft
from curator.training.policies import open_actor_policy, open_curator_policies
from curator.training.recipes import ActorConfig, DpoConfig, GrpoConfig, SftConfig
from replay.errors import BadInput
from replay.files import file_digest
from replay.progress import Progress
from replay.protocols import Request
from replay.records import Trajectory
from replay.store.jsonl import write_record, write_records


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
    async with (
        model.host() if config.actor.vllm else nullcontext() as host,
        open_actor_policy(config, model.weights, host, out) as policy,
    ):
        if policy.publisher:
            await policy.publisher.publish(1)
        if not (reply := await policy.sampler.reply(request)):
            raise BadInput("the opening prompt does not fit the actor's context")
        return await _learn(policy.learners.by_name, policy.publisher, {"actor": Tokens.of(reply)})


async def try_grpo(config: GrpoConfig, start: CuratorModel, failure: Trajectory, out: Path) -> Trial:
    async with open_curator_policies(config, start, out) as policies:
        if policies.publisher:
            await policies.publisher.publish(1)
        selector = policies.selector
        _, reply = await policies.writer.write(failure, 0, 0 if selector else None)
        if not reply:
            raise BadInput("the episode does not fit the curator's context, even with its outputs cut")
        samples: dict[str, Any] = {policies.writing: Tokens.of(reply)}
        if selector and (options := selector.options(failure)) and (chances := await selector.probabilities(failure)):
            samples["selector"] = Choice.of(options, chances, chances.index(max(chances)))
        return await _learn(policies.learners, policies.publisher, samples)


async def _learn(learners: Mapping[str, Learning], publisher: Publisher | None, samples: Mapping[str, Any]) -> Trial:
    """A real batch of this size would seldom have an advantage, so each sample is given one."""
    if publisher:
        await publisher.make_room()
    began = time.perf_counter()
    lines = [learners[name].learn([Experience([sample], 1.0)], 1) for name, sample in samples.items()]
    outcome = f"logprob_gap {max(line['logprob_gap'] for line in lines):.1g}"
    return Trial(sum(sample.length for sample in samples.values()), time.perf_counter() - began, outcome)
