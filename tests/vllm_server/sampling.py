"""From logits to a token and its log-probabilities."""

import torch

from .protocol import Completion

FLOOR = -9999.0


def process(logits: torch.Tensor, request: Completion, prompt: list[int], output: list[int]) -> torch.Tensor:
    """Penalties, temperature, min-p, top-k and top-p, in that order. A greedy request stops after the penalties."""
    logits = logits.clone()
    if (penalty := request.repetition_penalty) != 1:
        seen = logits[prompt + output]
        logits[prompt + output] = torch.where(seen > 0, seen / penalty, seen * penalty)
    if request.frequency_penalty or request.presence_penalty:
        counts = torch.tensor(output, dtype=torch.long).bincount(minlength=len(logits))
        logits -= request.frequency_penalty * counts + request.presence_penalty * (counts > 0)
    if request.temperature == 0:
        return logits
    logits /= max(request.temperature, 0.01)
    if request.min_p:
        logits[(logits - logits.max()).exp() < request.min_p] = -torch.inf
    if 0 < request.top_k < len(logits):
        logits[logits < logits.topk(request.top_k).values[-1]] = -torch.inf
    if request.top_p < 1:
        chances, order = logits.softmax(0).sort(descending=True)
        logits[order[chances.cumsum(0) - chances >= request.top_p]] = -torch.inf
    return logits


def draw(logits: torch.Tensor, request: Completion, generator: torch.Generator) -> int:
    return int(logits.softmax(0).multinomial(1, generator=generator) if request.temperature else logits.argmax())


def reported(logits: torch.Tensor, mode: str, token: int, top: int, chosen: list[int] | None) -> dict[int, float]:
    """The token at this position, then the chosen ids or else the likeliest."""
    values = logits if mode.endswith("logits") else logits.log_softmax(0)
    tokens = [token, *(chosen or values.topk(len(values) if top == -1 else top).indices.tolist())]
    return dict(zip(tokens, values[tokens].clamp(min=FLOOR).tolist(), strict=True))
