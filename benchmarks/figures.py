"""Paired measurements, as the ratios that are printed and stored."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import orjson


@dataclass(frozen=True)
class Figure:
    """Medians over the rounds. A ratio is stock's amount over ours in one round."""

    unit: str
    stock: float
    ours: float
    ratio: float
    low: float
    high: float
    rounds: int
    target: float | None

    @classmethod
    def of(cls, pairs: Sequence[tuple[float, float]], unit: str, target: float | None = None) -> "Figure":
        ratios = [stock / ours for stock, ours in pairs]
        amounts = (*map(statistics.median, zip(*pairs, strict=True)), statistics.median(ratios))
        return cls(unit, *(round(amount, 3) for amount in (*amounts, min(ratios), max(ratios))), len(pairs), target)

    @property
    def missed(self) -> bool:
        return self.target is not None and self.ratio < self.target

    def __str__(self) -> str:
        aim = f", target {self.target:g}x{': MISSED' if self.missed else ''}" if self.target else ""
        sides = f"stock {self.stock:.5g} {self.unit}, ours {self.ours:.5g} {self.unit}"
        return f"{sides}: {self.ratio:.1f}x ({self.low:.1f} to {self.high:.1f} in {self.rounds} rounds){aim}"


@dataclass(frozen=True)
class Growth:
    """Each side's amount at one size, and at ten times that."""

    unit: str
    stock: tuple[float, float]
    ours: tuple[float, float]

    @classmethod
    def of(cls, small: Figure, large: Figure) -> "Growth":
        return cls(small.unit, (small.stock, large.stock), (small.ours, large.ours))

    def __str__(self) -> str:
        sides = {"stock": self.stock, "ours": self.ours}
        return ", ".join(f"{side} {a:.4g} -> {b:.4g} {self.unit} ({b / a:.2f}x)" for side, (a, b) in sides.items())


def conclude(figures: Mapping[str, Figure | Growth], rounds: int, out: Path | None) -> None:
    """Stores the figures, and fails if one misses its target."""
    if out:
        record = {"format": 2, "rounds": rounds, **figures}
        out.write_bytes(orjson.dumps(record, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))
    if missed := [name for name, figure in figures.items() if isinstance(figure, Figure) and figure.missed]:
        raise SystemExit(f"targets missed: {', '.join(missed)}")
