"""Batched decoding over a prefix cache, of sequences that each bring their own random numbers."""

import random
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch
from transformers import PreTrainedModel

from actor_rl.models.architecture import shortcuts
from actor_rl.models.tree_attention import Attention, inputs_with
from actor_rl.samplers.cached_attention import Decoding, Reading
from actor_rl.samplers.few_rows import weights_on_the_left
from actor_rl.samplers.prefix_cache import PrefixCache, Segment
from replay.settings.schema import ModelSettings

_PREFILL_TOKENS = 2048


@dataclass
class Generation:
    ids: list[int]
    max_tokens: int
    rng: random.Random
    held: Segment | None = None
    """Keeps all of `ids` but the last in the cache. The last is read when the next is sampled."""
    logprobs: list[float] = field(default_factory=list)
    finished: bool = False

    def add(self, token: int, logprob: float, stops: Collection[int]) -> None:
        self.ids.append(token)
        self.logprobs.append(logprob)
        self.finished = token in stops or len(self.logprobs) >= self.max_tokens


def sample(logits: torch.Tensor, draws: torch.Tensor, settings: ModelSettings) -> tuple[torch.Tensor, torch.Tensor]:
    """Tokens and their log-probabilities. Each row inverts its distribution at its own draw, whatever the batch."""
    logits = logits.float() / (settings.temperature or 1.0)
    if settings.temperature and settings.top_k:
        least = logits.topk(min(settings.top_k, logits.shape[1])).values[:, -1:]
        logits = logits.masked_fill(logits < least, -torch.inf)
    if settings.temperature and settings.top_p < 1:
        ranked, order = logits.softmax(1).sort(1, descending=True)
        beyond = ranked.cumsum(1) - ranked >= settings.top_p
        logits = logits.masked_fill(beyond.scatter(1, order, beyond), -torch.inf)
    logprobs = logits.log_softmax(1)
    if settings.temperature:
        mass = logprobs.exp().cumsum(1)
        points = (draws[:, None] * mass[:, -1:]).clamp(min=torch.finfo(mass.dtype).tiny)
        tokens = torch.searchsorted(mass, points)
    else:
        tokens = logits.argmax(1, keepdim=True)
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]


@torch.inference_mode()
def advance(
    model: PreTrainedModel,
    cache: PrefixCache,
    batch: Sequence[Generation],
    settings: ModelSettings,
    stops: Collection[int],
    tokens: int,
) -> None:
    """Add up to `tokens` tokens to each generation."""
    while tokens and (batch := sorted((g for g in batch if not g.finished), key=lambda g: g.ids)):
        ends = [cache.reach(generation.ids[:-1]) for generation in batch]
        _read(model, ends)
        tokens -= _decode(
            model, cache, batch, Decoding(ends, tokens, shortcuts(model).windows, model.device), settings, stops
        )
        cache.keep([generation.held for generation in batch if generation.held])


def _read(model: PreTrainedModel, ends: Sequence[Segment]) -> None:
    """Each unread segment once, with no padding."""
    passes: list[list[Segment]] = []
    room = 0
    for segment in {segment: None for end in ends for segment in end.path() if not segment.is_read}:
        if len(segment.ids) > room:
            passes.append([])
            room = _PREFILL_TOKENS
        passes[-1].append(segment)
        room -= len(segment.ids)
    for segments in passes:
        ids = [token for segment in segments for token in segment.ids]
        positions = [position for segment in segments for position in range(segment.start, segment.end)]
        _forward(model, [ids], [positions], Reading(segments, shortcuts(model).windows))


def _decode(
    model: PreTrainedModel,
    cache: PrefixCache,
    batch: Sequence[Generation],
    attention: Decoding,
    settings: ModelSettings,
    stops: Collection[int],
) -> int:
    """Returns how many steps it took. Generations with equal ids share a row until they differ.

    A finished generation still costs attention, so it stops once three in four have finished.
    """
    equal = defaultdict(list)
    for slot, generation in enumerate(batch):
        equal[tuple(generation.ids)].append(slot)
    rows, step = list(equal.values()), 0
    while rows:
        step += 1
        attention.next_step(rows)
        leaders = [batch[slots[0]].ids for slots in rows]
        logits = _forward(model, [ids[-1:] for ids in leaders], [[len(ids) - 1] for ids in leaders], attention)
        live = [(row, slot) for row, slots in enumerate(rows) for slot in slots]
        draws = torch.tensor([batch[slot].rng.random() for _, slot in live], device=logits.device)
        chosen, logprobs = sample(logits[[row for row, _ in live]], draws, settings)
        for (_, slot), token, logprob in zip(live, chosen.tolist(), logprobs.tolist(), strict=True):
            batch[slot].add(token, logprob, stops)

        is_last = step == attention.steps or 4 * sum(not batch[slot].finished for _, slot in live) <= len(batch)
        going_on: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
        for row, slot in live:
            if is_last or batch[slot].finished:
                batch[slot].held = cache.store(batch[slot].ids[:-1], attention.written(slot))
            else:
                going_on[row, batch[slot].ids[-1]].append(slot)
        rows = list(going_on.values())
    return step


def _forward(
    model: PreTrainedModel, ids: list[list[int]], positions: list[list[int]], attention: Attention
) -> torch.Tensor:
    with weights_on_the_left(model):
        logits: torch.Tensor = model(
            **inputs_with(model, ids, positions, attention), use_cache=False, logits_to_keep=1
        ).logits
    return logits[:, -1]
