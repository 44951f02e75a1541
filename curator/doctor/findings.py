"""What the doctor finds, and what it expects a whole command to take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from replay.errors import BadInput, Fatal, Fault

TROUBLE = (BadInput, Fatal, Fault)


@dataclass(frozen=True)
class Forecast:
    """What one part takes when the whole command is run."""

    work: str
    tokens: int
    """Read and written, or trained on."""
    least_seconds: float
    most_seconds: float
    memory_bytes: int | None = None
    """None for a model on a server."""

    @classmethod
    def of_all(cls, parts: Sequence["Forecast"]) -> "Forecast":
        """The memory is that of the largest part."""
        least, most = (sum(times) for times in zip(*((p.least_seconds, p.most_seconds) for p in parts), strict=True))
        memory = max(part.memory_bytes or 0 for part in parts) or None
        return cls("all of these parts", sum(part.tokens for part in parts), least, most, memory)

    def __str__(self) -> str:
        times = dict.fromkeys(map(_duration, (self.least_seconds, self.most_seconds)))
        memory = f", about {gib(self.memory_bytes)}" if self.memory_bytes else ""
        return f"Estimate for {self.work}: {self.tokens:,} tokens, {' to '.join(times)}{memory}"


@dataclass(frozen=True)
class Finding:
    subject: str
    status: Literal["ok", "warning", "failed"]
    detail: str
    remedy: str = ""
    estimate: Forecast | None = None


def gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"


def _duration(seconds: float) -> str:
    unit, size = next(
        ((unit, size) for unit, size in (("days", 86_400), ("h", 3600), ("min", 60)) if seconds >= 2 * size), ("s", 1)
    )
    return f"{max(1, round(seconds / size)):,} {unit}"
