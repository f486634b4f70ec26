"""The pictures in a run folder."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def plot_history(
    path: Path, history: Sequence[Mapping[str, Any]], panels: Mapping[str, Sequence[str]]
) -> None:
    """One panel per title, with the named values against epochs. Dashes separate the stages."""
    panels = {t: keys for t, keys in panels.items() if any(k in r for k in keys for r in history)}
    figure = Figure(figsize=(4 * len(panels), 3.4), layout="constrained")
    starts = [i for i, record in enumerate(history) if record["epoch"] == 1]
    for axes, (title, keys) in zip(
        figure.subplots(1, len(panels), squeeze=False, sharex=True)[0], panels.items(), strict=True
    ):
        for key in keys:
            if points := [(i + 1, r[key]) for i, r in enumerate(history) if key in r]:
                axes.plot(*zip(*points, strict=True), marker=".", label=key)
        for start in starts[1:]:
            axes.axvline(start + 0.5, color="grey", linestyle="--", linewidth=0.8)
        axes.set(
            title=title, xlabel="epoch: " + ", then ".join(history[i]["stage"] for i in starts)
        )
        axes.locator_params(axis="x", integer=True)
        axes.legend(fontsize="small")
    figure.savefig(path, dpi=110)
