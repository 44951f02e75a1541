"""Attention over a tree of tokens, in memory that is linear in them."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from actor_rl.models.architecture import bare, shortcuts
from actor_rl.models.token_tree import TokenTree

_NAME = "sdpa_with_trees"
_ROWS = 1024
"""The most rows of a mask. For a sequence up to this long, the backward pass may keep its keys and its mask."""
_limits: WeakKeyDictionary[PreTrainedModel, float] = WeakKeyDictionary()


Attention = Callable[[int, torch.Tensor, torch.Tensor, torch.Tensor, float | None], torch.Tensor]
"""From a layer's number, its queries, keys and values, and their scale, to its output, in transformers' layouts."""


class _Walk:
    """Takes an attention to each layer, and counts the layers that it reaches."""

    def __init__(self, attention: Attention) -> None:
        self.attention, self.layers = attention, 0


def inputs_with(
    model: PreTrainedModel, ids: list[list[int]], positions: list[list[int]], attention: Attention
) -> dict[str, Any]:
    """For a model with a `tree_limit` above 0, whose layers then use `attention` in place of their own."""
    tokens, places = torch.tensor([ids, positions], device=model.device)
    # Given a mask of four dimensions, transformers builds none.
    unused = torch.zeros(1, 1, 1, 1, dtype=model.dtype, device=model.device)
    return {"input_ids": tokens, "position_ids": places, "attention_mask": unused, "tree_walk": _Walk(attention)}


def tree_inputs(model: PreTrainedModel, tree: TokenTree) -> dict[str, Any]:
    """For a model whose `tree_limit` no sequence passes. Each token then gets the state that it has in its sequence."""
    return inputs_with(model, [tree.ids], [tree.positions], partial(_attend_by_branch, tree))


def tree_limit(model: PreTrainedModel) -> float:
    """The longest sequence that this model can read as part of a tree, which may be 0.

    The first call runs the model on a few tokens. Under FSDP, every rank must make it.
    """
    if (model := bare(model)) not in _limits:
        fits, inputs = shortcuts(model), tree_inputs(model, TokenTree([(0, 1), (0, 2)]))
        if fits.plain_cache and allow_short_masks(model):
            with torch.no_grad(), suppress(TypeError):
                model(**inputs, use_cache=False)
        reached = inputs["tree_walk"].layers == getattr(model.config.get_text_config(), "num_hidden_layers", None)
        _limits[model] = fits.window if reached else 0
    return _limits[model]


def allow_short_masks(model: PreTrainedModel) -> bool:
    """Lets a mask have rows for the last tokens only. Those before them are causal. Returns whether that worked.

    A cache would do the same for inference, but checkpointed layers take none.
    """
    model = bare(model)
    if model.config._attn_implementation == "sdpa":
        AttentionInterface.register(_NAME, _attend)
        AttentionMaskInterface.register(_NAME, sdpa_mask)
        model.set_attn_implementation(_NAME)
    return bool(model.config.get_text_config()._attn_implementation == _NAME)


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    tree_walk: _Walk | None = None,
    **options: Any,
) -> Any:
    if tree_walk:
        tree_walk.layers += 1
        return tree_walk.attention(tree_walk.layers - 1, query, key, value, options.get("scaling")), None
    if attention_mask is None or attention_mask.shape[2] in (1, query.shape[2]):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    trunk = query.shape[2] - attention_mask.shape[2]
    prompt, _ = sdpa_attention_forward(module, *(part[:, :, :trunk] for part in (query, key, value)), None, **options)
    tree, _ = sdpa_attention_forward(module, query[:, :, trunk:], key, value, attention_mask, **options)
    return torch.cat([prompt, tree], 1), None


def _attend_by_branch(
    tree: TokenTree, _: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None
) -> torch.Tensor:
    """Each tensor is split once. Slices would each get a gradient of the whole row's size."""
    keys, values = key.split(tree.sizes, 2), value.split(tree.sizes, 2)
    queries = query.split([sum(tree.sizes[piece] for piece in branch.added) for branch in tree.branches], 2)
    outputs = []
    for branch, added in zip(tree.branches, queries, strict=True):
        path = [*branch.before, *branch.added]
        seen = [keys[piece] for piece in path], [values[piece] for piece in path]
        start = sum(tree.sizes[piece] for piece in branch.before)
        is_long = start and start + added.shape[2] > _ROWS and torch.is_grad_enabled()
        # Keeping a copy of the prefix's keys for each branch would take memory for all tokens, shared or not.
        step = partial(checkpoint, _attend_after, use_reentrant=False) if is_long else _attend_after
        for rows in added.split(_ROWS, 2) if start else [added]:
            outputs.append(step(start, rows, *seen, scale))
            start += rows.shape[2]
    return torch.cat(outputs, 1)


def _attend_after(
    start: int, query: torch.Tensor, keys: list[torch.Tensor], values: list[torch.Tensor], scale: float | None
) -> torch.Tensor:
    """For the tokens of one sequence from `start` on."""
    end = start + query.shape[2]
    key, value = (torch.cat(pieces, 2)[0, :, :end] for pieces in (keys, values))
    mask = query.new_full((end - start, end), -torch.inf).triu_(start + 1) if start else None
    return attend(query[0], key, value, mask, scale)


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, scale: float | None
) -> torch.Tensor:
    """For one sequence, from [head, position, channel] to a layer's output. With no mask it is causal.

    The heads that share keys form a batch. transformers would copy the keys for each of them.
    """
    grouped = query.unflatten(0, (len(key), -1))
    key, value = (part[:, None].expand(-1, grouped.shape[1], -1, -1) for part in (key, value))
    output = scaled_dot_product_attention(grouped, key, value, mask, is_causal=mask is None, scale=scale)
    return output.flatten(0, 1).transpose(0, 1)[None]
