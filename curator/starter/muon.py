"""The Muon optimiser in float32. Torch's own works in bfloat16, which on most CPUs takes longer than the model."""

from collections.abc import Iterable

import torch

_MOMENTUM, _DECAY = 0.95, 0.01
_QUINTIC = (3.4445, -4.7750, 2.0315)


class Muon(torch.optim.Optimizer):
    """Nesterov momentum whose update is made nearly orthogonal, and scaled to suit AdamW's learning rates."""

    def __init__(self, matrices: Iterable[torch.Tensor]) -> None:
        super().__init__(list(matrices), {"lr": 0.0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in group["params"]:
            average = self.state[weight].setdefault("average", torch.zeros_like(weight))
            average.lerp_(weight.grad, 1 - _MOMENTUM)
            update = orthogonalise(weight.grad.lerp(average, _MOMENTUM))
            weight.mul_(1 - group["lr"] * _DECAY).sub_(update, alpha=group["lr"] * 0.2 * max(weight.shape) ** 0.5)


def orthogonalise(matrix: torch.Tensor) -> torch.Tensor:
    """Five Newton-Schulz steps, which bring every singular value near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    a, b, c = _QUINTIC
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = a * matrix + (b * gram + c * gram @ gram) @ matrix
    return matrix
