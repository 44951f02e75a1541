"""The selector: a softmax over the log-probabilities of `{"step_id": i}` and the end token, for every legal step."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from actor_rl.models.adapters import Mount
from actor_rl.models.architecture import shortcuts
from actor_rl.models.tree_attention import allow_short_masks
from actor_rl.trainer.ranks import current_ranks
from actor_rl.trainer.token_policy import final_states, scoring, token_logprobs
from curator.curators.prompt_text import PromptFormat
from curator.curators.prompt_tokens import PromptTokenizer
from replay.branching.scheduling import together
from replay.errors import BadInput, Fatal
from replay.records import Trajectory

if TYPE_CHECKING:
    from actor_rl.vllm.host import Served

_SQUARE_MASK_TOKENS = 2048
"""Up to here, a whole mask takes about 16 MB."""


@dataclass(frozen=True)
class StepOptions:
    """A prompt, and the answer that stands for each step."""

    prompt: tuple[int, ...]
    options: tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Choice:
    """A step that was drawn from the options, as a sample for the policy gradient."""

    options: StepOptions
    actions: tuple[int]
    logprobs: tuple[float] = field(compare=False)

    @classmethod
    def of(cls, options: StepOptions, chances: Sequence[float], step_id: int) -> "Choice":
        return cls(options, (step_id,), (math.log(chances[step_id]),))

    @property
    def length(self) -> int:
        return len(self.options.prompt)

    @property
    def kind(self) -> StepOptions:
        return self.options


def score_options(model: PreTrainedModel, options: StepOptions) -> torch.Tensor:
    """Each option's log-probability. From one pass, where a mask can keep the options blind to each other."""
    fits, longest = shortcuts(model), len(options.prompt) + max(map(len, options.options))
    square = len(options.prompt) <= _SQUARE_MASK_TOKENS
    if fits.plain_cache and longest <= fits.window and (square or allow_short_masks(model)):
        return _score_tree(model, options, square=square)
    score = partial(checkpoint, _score_alone, use_reentrant=False) if torch.is_grad_enabled() else _score_alone
    return torch.stack([score(model, options.prompt, option, model.training) for option in options.options])


def _score_alone(
    model: PreTrainedModel, prompt: tuple[int, ...], option: tuple[int, ...], training: bool
) -> torch.Tensor:
    """The backward pass calls this again, when the model has left `training` mode."""
    ids, before = torch.tensor([*prompt, *option], device=model.device), model.training
    try:
        states = final_states(model.train(training), input_ids=ids[None, :-1])[0, len(prompt) - 1 :]
        return token_logprobs(model, states, ids[len(prompt) :])[0].sum()
    finally:
        model.train(before)


def _score_tree(model: PreTrainedModel, options: StepOptions, *, square: bool) -> torch.Tensor:
    """The options follow the prompt as a tree. Unless the mask is `square`, it has rows only for the tree."""
    stems = list(dict.fromkeys(option[:end] for option in options.options for end in range(len(option))))
    last = len(options.prompt) - 1
    places = {stem: last + index for index, stem in enumerate(stems)}
    ids = torch.tensor([*options.prompt, *(stem[-1] for stem in stems[1:])], device=model.device)
    positions = ids.new_tensor([*range(last), *(last + len(stem) for stem in stems)])

    unseen, first = torch.finfo(model.dtype).min, 0 if square else last - 1
    mask = torch.full((len(ids) - first, len(ids)), unseen, dtype=model.dtype, device=model.device).triu_(first + 1)
    for stem in stems[1:]:
        mask[places[stem] - first] = mask[places[stem[:-1]] - first]
        mask[places[stem] - first, places[stem]] = 0
    hidden = final_states(model, input_ids=ids[None], position_ids=positions[None], attention_mask=mask[None, None])[0]

    pairs = [(places[option[:end]], token) for option in options.options for end, token in enumerate(option)]
    before, tokens = ids.new_tensor(pairs).T
    logprobs, _ = token_logprobs(model, hidden[before], tokens)
    return torch.stack([own.sum() for own in logprobs.split([len(option) for option in options.options])])


@dataclass(frozen=True)
class ScoringSelector:
    reader: PromptTokenizer
    form: PromptFormat
    score: Callable[[StepOptions], Awaitable[torch.Tensor]]
    """Gives each option's log-probability."""

    def options(self, trajectory: Trajectory) -> StepOptions | None:
        steps = trajectory.steps
        messages = next(self.form.inputs(self.form.task(trajectory), steps), None) if steps else None
        options = tuple(self.reader.answer(self.form.output(step_id)) for step_id in range(len(steps)))
        return StepOptions(self.reader.prompt(messages), options) if messages else None

    async def probabilities(self, trajectory: Trajectory) -> list[float] | None:
        options = self.options(trajectory)
        return (await self.score(options)).double().softmax(0).tolist() if options else None


async def score_on_server(served: "Served", options: StepOptions) -> torch.Tensor:
    """A request for each stem of the options. `prompt_logprobs` would bypass the prefix cache for each option."""
    following: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)
    for option in options.options:
        for end, token in enumerate(option):
            following[option[:end]].add(token)
    asked = (served.logprobs(options.prompt + stem, sorted(tokens)) for stem, tokens in following.items())
    # The first leaves the prompt in the cache for the others.
    found = dict(zip(following, [await next(asked), *await together(asked)], strict=True))
    return torch.tensor([sum(found[own[:end]][token] for end, token in enumerate(own)) for own in options.options])


async def score_in_process(mount: Mount, options: StepOptions) -> torch.Tensor:
    def in_one_pass() -> torch.Tensor:
        with torch.no_grad(), mount() as model:
            return score_options(model, options)

    try:
        return await asyncio.to_thread(in_one_pass)
    except torch.OutOfMemoryError as error:
        raise Fatal(f"the selector ran out of memory: {error} Lower curator.context_tokens.") from error


@dataclass(frozen=True)
class SelectorPolicy:
    """The categorical policy that the selector is at inference."""

    live: Mount
    reference: Mount
    tree_limit: float = 0
    """Each failure's options already share their prompt."""

    def score(self, samples: Sequence[Choice], *, reference: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
        with (self.reference if reference else self.live)() as model, scoring(model):
            fits = shortcuts(model)
            if current_ranks().sharded and not (fits.plain_cache and fits.window == math.inf):
                raise BadInput(
                    f"a selector on {model.config.model_type} takes a pass for each step, so the ranks of FSDP would "
                    "wait for each other for ever. Launch it without --use_fsdp, or train a joint curator."
                )
            all_options = dict.fromkeys(sample.options for sample in samples)
            scored = {options: score_options(model, options).log_softmax(0) for options in all_options}
        chosen = [scored[sample.options][sample.actions[0]] for sample in samples]
        entropy = [torch.special.entr(scored[sample.options].detach().exp()).sum() for sample in samples]
        return torch.stack(chosen), torch.stack(entropy)
