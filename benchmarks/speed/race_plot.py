"""Draw docs/race.png from docs/race.json, with a line for each seed."""

import json
from pathlib import Path

from matplotlib.figure import Figure

RESULTS = Path(__file__).parents[2] / "docs" / "race.json"


def plot() -> None:
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    panels, curves = figure.subplots(1, 2, sharey=True), json.loads(RESULTS.read_text())
    for axes, x, label in zip(
        panels, ("seconds", "samples"), ("Seconds on two cores", "Responses sampled"), strict=True
    ):
        for colour, (name, seeds) in enumerate(curves.items()):
            for seed, points in enumerate(seeds):
                xs, ys = ([point[key] for point in points] for key in (x, "accuracy"))
                axes.plot(xs, ys, f"C{colour}o-", markersize=3, linewidth=1, label=None if seed else name)
        axes.set(xlabel=label, ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    panels[0].set_ylabel("Held-out accuracy, sampled")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper", frameon=False, fontsize=9)
    figure.savefig(RESULTS.with_suffix(".png"), dpi=130)


if __name__ == "__main__":
    plot()
