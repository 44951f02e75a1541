"""Whether a model fits its device, as a finding of the doctor."""

from dataclasses import replace

from actor_rl.gpu_layout import Node
from actor_rl.models.memory import Footprint, Need, device_memory
from curator.curators.chat_models import Model
from curator.doctor.findings import Finding, Forecast, gib
from replay.settings.schema import ModelSettings


class TooLarge(Exception):
    def __init__(self, finding: Finding) -> None:
        self.finding = finding


def to_sample(model: Model) -> Footprint | None:
    """None for a model on a server. Refuses weights that do not fit this process."""
    if not model.weights or model.settings.vllm:
        return None
    size = Footprint(model.weights, model.settings)
    require_room(size.sampling(0, 0), model.settings, Node())
    return size


def require_room(need: Need, settings: ModelSettings, node: Node) -> None:
    """Loading what cannot fit would get this process killed, with no message."""
    if need.fixed <= (room := device_memory(settings)):
        return
    detail = f"{settings.name} needs {gib(need.fixed)} before any batch, and its device has {gib(room)}"
    if node.parallelism == "ddp":
        raise TooLarge(Finding("", "failed", detail, "Use a smaller model, a server, a LoRA or FSDP."))
    remedy = f"FSDP splits that over {len(node.gpus)} GPUs. Try it by launching with --set train.steps=1."
    raise TooLarge(Finding("", "warning", f"Not rehearsed: {detail}", remedy))


def sized(finding: Finding, forecast: Forecast, need: Need | None, settings: ModelSettings) -> Finding:
    finding = replace(finding, estimate=replace(forecast, memory_bytes=need.most if need else None))
    if need and finding.status == "ok" and need.most > (room := device_memory(settings)):
        remedy = (
            f"Sequences of that length would not fit the device's {gib(room)}. If it runs out, lower context_tokens, "
            "the batch or --concurrency, and in training keep gradient_checkpointing on."
        )
        return replace(finding, status="warning", remedy=remedy)
    return finding
