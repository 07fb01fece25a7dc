"""Reward, KL and accuracy of several runs, side by side."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from ..data.run import Run

_PANELS = {"reward": "Reward", "kl": "KL to the reference (nats)", "accuracy": "Accuracy"}


def plot_runs(runs: Mapping[str, Run], path: Path) -> None:
    figure = Figure(figsize=(10.5, 3.1), layout="constrained")
    panels = figure.subplots(1, len(_PANELS))
    for axes, (name, title) in zip(panels, _PANELS.items(), strict=True):
        for label, run in runs.items():
            points = [(line["iteration"], line[f"eval/{name}"]) for line in run.metrics if f"eval/{name}" in line]
            if (start := run.summary["start"]) and start[name] is not None:
                axes.plot(*zip((0, start[name]), *points, strict=True), marker="o", markersize=3, label=label)
        axes.set(title=f"{title}, held out", xlabel="iteration")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    panels[-1].set_ylim(bottom=0)
    panels[0].legend(frameon=False)
    figure.savefig(path, dpi=130)
