"""Sampling and step selection beside plain transformers, in one run and on one core: python -m benchmarks.models"""

import argparse
import asyncio
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerBase

from actor_rl.models.files import find_weights
from actor_rl.models.loader import load_model
from actor_rl.samplers.in_process import InProcessSampler
from benchmarks.figures import Figure, conclude
from benchmarks.rig import fenced
from curator.curators.from_settings import find_curator
from curator.curators.prompt_tokens import PromptTokenizer
from curator.curators.protocol import APPWORLD_PROMPTS
from curator.curators.selector import ScoringSelector, StepOptions, score_options
from curator.starter.program import solution
from curator.starter.tasks import StarterTask, starter_tasks
from replay.actions.conversation import exchange, opening, with_hint
from replay.protocols import Request, Task
from replay.records import Message, Step, Trajectory
from replay.settings.prompts import Prompt
from replay.settings.schema import ActorSettings

EPISODES, TURNS, STEPS = 32, 2, 20
SETTINGS = ActorSettings(prompt="prompts/starter/actor_v1.txt", turn_tokens=16, device="cpu", threads=1)
AIMS = {"sampler": ("ms a token", 3), "sampler_random_weights": ("ms a token", 3), "selector": ("ms", 8)}


def failure_of(task: StarterTask) -> Trajectory:
    """The task's own steps but the last, over and over, with made-up outputs."""
    codes = solution(task)[:-1]
    steps = [Step(reply=fenced(code), code=code, output=str(n)) for n, code in enumerate((codes * STEPS)[:STEPS])]
    messages = opening(Prompt(SETTINGS.prompt), Task(task.id, task.instruction))
    return Trajectory(
        id=task.id,
        task_id=task.id,
        actor="",
        instruction=task.instruction,
        messages=messages,
        steps=steps,
        verdict=None,
    )


def branches_of(failure: Trajectory) -> list[list[Message]]:
    """From the checkpoint after the last step: half without a hint, and half with one each."""
    seen = [*failure.messages, *(message for step in failure.steps for message in exchange(step, SETTINGS))]
    return [with_hint(seen, f"Look at page {n} again.") if n % 2 else seen for n in range(EPISODES)]


def going_on(messages: Sequence[Message], reply: str, episode: int) -> list[Message]:
    """Each episode gets an output of its own, so that after one turn no two are alike."""
    return [*messages, *exchange(Step(reply=reply, code="", output=str(episode)), SETTINGS)]


def by_generate(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, branches: list[list[Message]]) -> int:
    written = 0
    for episode, messages in enumerate(branches):
        for _ in range(TURNS):
            chat = [message.model_dump(include={"role", "content"}) for message in messages]
            inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
            sampling = {"do_sample": True, "temperature": SETTINGS.temperature, "top_k": 0}
            ids = model.generate(**inputs, max_new_tokens=SETTINGS.turn_tokens, **sampling)[
                0, inputs.input_ids.shape[1] :
            ]
            messages, written = (
                going_on(messages, tokenizer.decode(ids, skip_special_tokens=True), episode),
                written + len(ids),
            )
    return written


async def by_sampler(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, branches: list[list[Message]]) -> int:
    sampler = InProcessSampler(model, tokenizer, SETTINGS)

    async def play(episode: int, messages: list[Message]) -> int:
        reply, written = None, 0
        for turn in range(TURNS):
            reply = await sampler.reply(Request(messages, TURNS * episode + turn, SETTINGS.turn_tokens, reply))
            messages, written = going_on(messages, reply.text, episode), written + reply.tokens
        return written

    return sum(await asyncio.gather(*(play(*branch) for branch in enumerate(branches))))


def one_by_one(model: PreTrainedModel, options: StepOptions) -> torch.Tensor:
    scores = []
    for option in options.options:
        ids = torch.tensor([options.prompt + option[:-1]])
        logits = model(input_ids=ids, use_cache=False, logits_to_keep=len(option)).logits[0]
        scores.append(logits.log_softmax(1)[range(len(option)), option].sum())
    return torch.stack(scores)


def timed(work: Callable[..., object], *arguments: object) -> tuple[float, object]:
    began = time.perf_counter()
    result = work(*arguments)
    result = asyncio.run(result) if asyncio.iscoroutine(result) else result
    return 1000 * (time.perf_counter() - began), result


@torch.no_grad()
def measure(rounds: int) -> dict[str, list[tuple[float, float]]]:
    actor, tokenizer = load_model(find_weights("adapters/actor"), SETTINGS)
    torch.manual_seed(0)
    actors = {"sampler": actor, "sampler_random_weights": AutoModelForCausalLM.from_config(actor.config).eval()}
    curator = find_curator(
        {"name": "adapters/step2_supervision/selector_sft", "device": "cpu"}, APPWORLD_PROMPTS, "selector"
    )
    (selector, _), reader = (
        load(curator.weights["selector"], curator.settings) for load in (load_model, PromptTokenizer)
    )
    all_options = ScoringSelector(reader, curator.settings.form("selector", reader.fits), None)

    found: dict[str, list[tuple[float, float]]] = {name: [] for name in AIMS}
    tasks = starter_tasks(0)
    for failure in map(failure_of, tasks[:: len(tasks) // (rounds + 1)][: rounds + 1]):
        branches = branches_of(failure)
        for name, model in actors.items():
            (plain, theirs), (own, ours) = (timed(way, model, tokenizer, branches) for way in (by_generate, by_sampler))
            # The two draw other random numbers, so they write a little more or less.
            found[name].append((plain / theirs, own / ours))
        options = all_options.options(failure)
        (plain, theirs), (own, ours) = (timed(way, selector, options) for way in (one_by_one, score_options))
        if len(ours) != STEPS or not torch.allclose(ours, theirs, atol=1e-3):
            raise SystemExit(f"the selector's scores differ from the plain ones on {failure.id}")
        found["selector"].append((plain, own))
    # The first round warms both sides up.
    return {name: own[1:] for name, own in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, choices=range(1, 39), metavar="N")
    parser.add_argument("--out", type=Path, help="where to write the figures, as JSON")
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    figures = {name: Figure.of(pairs, *AIMS[name]) for name, pairs in measure(arguments.rounds).items()}
    for name, figure in figures.items():
        print(f"{name}: {figure}")
    conclude(figures, arguments.rounds, arguments.out)


if __name__ == "__main__":
    main()
