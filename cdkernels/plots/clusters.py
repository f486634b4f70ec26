"""A picture of pseudo-labels: the clusters' sizes, and images from some of them."""

import io
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from cdkernels.data.named import NamedImages
from cdkernels.plots.figures import DPI
from cdkernels.plots.sheets import Cell, draw_sheet

SHOWN_CLUSTERS, SHOWN_IMAGES = 10, 12


def _spread(values: np.ndarray, count: int) -> np.ndarray:
    return values[np.linspace(0, len(values) - 1, min(count, len(values))).round().astype(int)]


def _sizes_chart(sizes: np.ndarray) -> Image.Image:
    figure, file = Figure(figsize=(6.8, 2), layout="constrained"), io.BytesIO()
    axes = figure.subplots()
    axes.stairs(np.sort(sizes)[::-1], fill=True)
    axes.set(xlabel="clusters, largest first", ylabel="images")
    axes.locator_params(integer=True)
    figure.savefig(file, format="png", dpi=DPI)
    return Image.open(file)


def plot_clusters(path: Path, labels: np.ndarray, images: NamedImages) -> None:
    """A line for each of some clusters, from the largest to the smallest, and one for the outliers."""
    sizes = np.bincount(labels[labels >= 0])
    shown = [*_spread(np.argsort(-sizes, kind="stable"), SHOWN_CLUSTERS), -1]
    lines = []
    for label in shown:
        rows, colour = np.flatnonzero(labels == label), "royalblue" if label >= 0 else "grey"
        line = [Cell(images.picture(row), colour) for row in _spread(rows, SHOWN_IMAGES)]
        if line:
            name = f"#{label}" if label >= 0 else "none"
            lines.append([line[0]._replace(caption=f"{name}: {len(rows)}"), *line[1:]])
    title = f"{len(sizes)} clusters and {(labels < 0).sum()} outliers; below each line, label: size"
    draw_sheet(path, title, lines, _sizes_chart(sizes) if len(sizes) else None)
