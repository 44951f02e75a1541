"""Linear layers on a CPU, for the few rows of a decoding step.

On AMD's cores, MKL is slow at such products, and gains little from a second thread. oneDNN is faster, with the
weights as its left operand.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

_ROWS = range(3, 257)
_LANES = 8
"""Rows take the lanes of a vector, and a vector that is partly filled is slow."""
_LEAST_WIDTH = 512
"""In a narrower model, looking at every operation takes longer than the products do."""
_LEAST_WEIGHTS = _LEAST_WIDTH**2 // 2


def weights_on_the_left(model: PreTrainedModel) -> AbstractContextManager[object]:
    """Inside it, the model gives the same values, up to rounding, and no gradients."""
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    is_wide = model.get_input_embeddings().weight.shape[1] >= _LEAST_WIDTH
    return _Swapped() if has_both and is_wide and model.device.type == "cpu" else nullcontext()


class _Swapped(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return (_linear if func is torch.nn.functional.linear and not kwargs else func)(*args, **kwargs or {})


def _linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    is_plain = type(weight) is torch.nn.Parameter and weight.dtype == inputs.dtype == torch.float32
    if not is_plain or weight.numel() < _LEAST_WEIGHTS or inputs.shape[:-1].numel() not in _ROWS:
        return torch.nn.functional.linear(inputs, weight, bias)
    rows = inputs.flatten(0, -2)
    padded = torch.nn.functional.pad(rows, (0, 0, 0, -len(rows) % _LANES)).contiguous()
    columns: torch.Tensor = torch.ops.mkldnn._linear_pointwise(weight, padded, None, "none", [], "")
    product = columns.T[: len(rows)].contiguous()
    return (product if bias is None else product + bias).view(*inputs.shape[:-1], -1)
