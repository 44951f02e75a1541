"""`curator gpu`."""

import os
from typing import Annotated

from typer import Exit, Option

from curator.cli.options import Json
from curator.cli.terminal import print_json, say
from curator.plan.choices import Choices
from curator.training.recipes import Shape
from replay.errors import BadInput, Fatal


def gpu(
    tokens: Annotated[int, Option(metavar="N", min=8, max=2**20, help="The length of the sequence.")] = 32_000,
    device: Annotated[str, Option(metavar="cuda|cpu", help="CUDA_VISIBLE_DEVICES chooses among GPUs.")] = "cuda",
    overrides: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Another shape, such as num_hidden_layers=4.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Train a model of Qwen3-8B's shape for a step of each kind, and report speed and memory. Downloads nothing."""
    shape = Choices.of_command(None, {}, overrides).read(Shape)
    if device not in ("cuda", "cpu"):
        raise BadInput(f"--device takes cuda or cpu, not {device!r}. Choose a GPU with CUDA_VISIBLE_DEVICES.")
    if device == "cpu" and shape == Shape():
        raise BadInput("at this size a CPU would take days. Give a small shape, as in docs/how-to/scale.md.")
    # On seeing several GPUs, the trainer would use them all.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        raise Fatal(f"torch {torch.__version__} finds no GPU. `curator doctor` shows what it does find.")
    from curator.training.gpu_check import trials

    name, results = torch.cuda.get_device_name() if device == "cuda" else "CPU", []
    if not as_json:
        say(f"{name}, {tokens:,} tokens, {'the shape of Qwen3-8B' if shape == Shape() else 'a shape of your own'}")
    for result in trials(shape, tokens, torch.device(device)):
        results.append(result)
        if not as_json:
            outcome = f"failed: {result.problem}" if result.problem else f"{result.tokens_per_second:,.0f} tokens/s"
            say(f"{result.name:22} peak {result.peak_gib:5.1f} GiB   {outcome}", "red" if result.problem else "")
    if as_json:
        about = {"format": 1, "device": name, "torch": str(torch.__version__), "tokens": tokens}
        print_json(about | {"shape": shape.model_dump(), "trials": results})
    if any(result.problem for result in results):
        raise Exit(1)
