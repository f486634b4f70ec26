"""Domain Guided Dropout's impact scores."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from cdkernels.plots.figures import legend_below, plot_matrix, save


def plot_sorted_scores(path: Path, scores: np.ndarray, names: Sequence[str]) -> None:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for name, row in zip(names, scores, strict=True):
        axes.plot(np.sort(row)[::-1], label=f"{name}: {(row > 0).sum()} kept")
    legend_below(axes, list(axes.lines))
    axes.axhline(0, color="grey", linewidth=0.8)
    axes.set(
        title="Impact scores", xlabel="neuron, sorted per domain", ylabel="rise in loss when zeroed"
    )
    save(figure, path)


def plot_score_correlation(path: Path, scores: np.ndarray, names: Sequence[str]) -> None:
    correlation = np.atleast_2d(np.corrcoef(scores))
    plot_matrix(path, correlation, names, "Correlation of impact scores", least=-1)
