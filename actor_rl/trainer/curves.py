"""Training curves as a picture."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

PANELS = (
    *("reward", "all_fail", "mixed", "all_pass", "gated", "invalid", "entropy", "kl", "clip_fraction", "ppo_kl"),
    *("logprob_gap", "quarantined", "loss", "grad_norm", "mean_token_accuracy", "rewards/accuracies"),
    *("learner_idle", "sampler_idle"),
)
_COLUMNS = 4


def draw_curves(runs: Mapping[str, Sequence[Mapping[str, Any]]], panels: Sequence[str] = PANELS) -> bytes:
    """A PNG with a panel per metric. One run also shows the metric's parts, such as `reward/tier_1`."""
    keys = list(dict.fromkeys(key for lines in runs.values() for line in lines for key in line))
    shown = [panel for panel in panels if panel in keys]
    columns = max(1, min(_COLUMNS, len(shown)))
    rows = max(1, math.ceil(len(shown) / columns))
    figure = Figure(figsize=(3.4 * columns, 2.5 * rows), layout="constrained")
    for place, panel in enumerate(shown, start=1):
        axes = figure.add_subplot(rows, columns, place, title=panel.replace("_", " "), xlabel="step")
        parts = sorted(key for key in keys if key.startswith(f"{panel}/")) if len(runs) == 1 else []
        for name, lines in runs.items():
            for key in (*parts, panel):
                points = [(line["step"], line[key]) for line in lines if line.get(key) is not None]
                label = name or key.removeprefix(f"{panel}/").replace("_", " ")
                style: dict[str, Any] = {"color": "black"} if key == panel and len(runs) == 1 else {"linewidth": 1}
                axes.plot([x for x, _ in points], [y for _, y in points], ".-", markersize=2, label=label, **style)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        if parts or (place == 1 and len(runs) > 1):
            axes.legend(fontsize="x-small", frameon=False)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=90, metadata={"Software": None})
    return picture.getvalue()
