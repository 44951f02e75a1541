"""Off a GPU, TRL runs the output layer over the prompts too, and then masks what it found there.

A curator's prompt is most of an example, and a small model's output layer is much of its weights.
"""

from functools import wraps
from typing import Any

import torch
from transformers import PreTrainedModel

_IGNORED = -100


def score_answers_only(model: PreTrainedModel) -> None:
    """For a model that a TRL trainer has prepared. Its losses, metrics and gradients stay the same."""
    forward = model.forward

    @wraps(forward)
    def from_first_answer(*args: Any, labels: torch.Tensor, **kwargs: Any) -> Any:
        skipped = int((labels[:, 1:] != _IGNORED).any(0).int().argmax())

        def cut(module: object, inputs: object, output: Any) -> None:
            output.last_hidden_state = output.last_hidden_state[:, skipped:]

        with model.base_model.register_forward_hook(cut):
            scored = forward(*args, labels=labels[:, skipped:], **kwargs)
        for name, values in list(scored.items()):
            if values.dim() == labels.dim():
                scored[name] = torch.nn.functional.pad(values, (skipped, 0))
        return scored

    model.forward = from_first_answer
