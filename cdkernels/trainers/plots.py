"""The pictures in a run folder."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from cdkernels.data.image_set import ImageSet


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


def plot_matrix(
    path: Path,
    values: np.ndarray,
    names: Sequence[str],
    title: str,
    cell: str,
    limits: tuple[float, float],
) -> None:
    """A square table in colour. `cell` formats each value, where there is room to print them."""
    figure = Figure(figsize=(6, 5), layout="constrained")
    axes = figure.subplots()
    colours = "RdBu" if limits[0] < 0 else "Blues"
    figure.colorbar(axes.imshow(values, colours, vmin=limits[0], vmax=limits[1]))
    axes.set_title(title)
    if len(names) <= 20:
        axes.set_xticks(range(len(names)), names, rotation=30, ha="right")
        axes.set_yticks(range(len(names)), names)
        for (row, column), value in np.ndenumerate(values):
            ink = "white" if abs(value) > 0.6 * limits[1] else "black"
            axes.text(column, row, cell.format(value), ha="center", va="center", color=ink, size=8)
    figure.savefig(path, dpi=110)


def plot_neighbours(
    path: Path,
    queries: ImageSet,
    gallery: ImageSet,
    query_features: Tensor,
    gallery_features: Tensor,
) -> None:
    """Eight queries beside their ten nearest gallery images, without those that scoring ignores."""
    assert queries.ids is not None and gallery.ids is not None
    rows = np.unique(np.linspace(0, len(queries) - 1, 8).astype(np.int64))
    distances = torch.cdist(query_features[rows], gallery_features).cpu().numpy()
    figure = Figure(figsize=(9, 0.5 + len(rows)))
    figure.subplots_adjust(0.01, 0.01, 0.99, 1 - 0.5 / (0.5 + len(rows)), 0.1, 0.1)
    figure.suptitle("Query, then its nearest gallery images (blue: same identity; orange: another)")
    for line, (row, order) in enumerate(zip(rows, distances.argsort(1), strict=True)):
        same = gallery.ids == queries.ids[row]
        if queries.cameras is not None and gallery.cameras is not None:
            order = order[~(same & (gallery.cameras == queries.cameras[row]))[order]]
        cells = [(queries.picture(row), "black")]
        cells += [(gallery.picture(k), "tab:blue" if same[k] else "tab:orange") for k in order[:10]]
        for column, (picture, colour) in enumerate(cells):
            axes = figure.add_subplot(len(rows), 11, 11 * line + column + 1, xticks=[], yticks=[])
            axes.imshow(picture)
            axes.spines[:].set(color=colour, linewidth=3)
    figure.savefig(path, dpi=110)
