"""Saves figures, and draws the plainest ones: histories and matrices."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.text import Text
from sklearn.metrics import confusion_matrix

from cdkernels._console import warn
from cdkernels._errors import InputError
from cdkernels._files import PLOT_SIGNATURE, atomic_file, picture_path

DPI = 110

# A plot that is saved among a user's images is signed, so that it never becomes one of them.
_SIGNATURES: dict[str, dict[str, Any]] = {
    "png": {"metadata": {"Software": PLOT_SIGNATURE}},
    **{kind: {"pil_kwargs": {"comment": PLOT_SIGNATURE}} for kind in ("jpg", "jpeg", "gif")},
    **{kind: {"pil_kwargs": {"software": PLOT_SIGNATURE}} for kind in ("tif", "tiff")},
    **{kind: {"pil_kwargs": {"xmp": PLOT_SIGNATURE.encode()}} for kind in ("webp", "avif")},
}


def picture_format(path: Path) -> str:
    formats, kind = FigureCanvasBase.get_supported_filetypes(), path.suffix[1:].lower() or "png"
    if kind not in formats:
        raise InputError(
            f"{path}: expected the name of a picture, such as .png, .jpg, .svg or .pdf"
        )
    return kind


def save(figure: Figure, path: Path) -> None:
    """Whole or not at all, since plots are rewritten while the user looks at them."""
    kind = picture_format(path)
    for text in figure.findobj(Text):  # a name such as $5_$10 is no formula
        text.set(parse_math=False, usetex=False)
    with atomic_file(picture_path(path)) as file:
        figure.savefig(file, format=kind, dpi=DPI, **_SIGNATURES.get(kind, {}))


def try_drawing(path: Path, plot: Callable[..., None], *arguments: Any) -> None:
    """Calls plot(path, *arguments). A picture that fails, for whatever reason, costs no result."""
    try:
        plot(path, *arguments)
    except Exception as error:
        warn(f"{path} was not drawn: {' '.join(str(error).split())}")


def legend_below(axes: Axes, lines: Sequence[Any]) -> None:
    """Left to find the lines, matplotlib would skip a name that starts with an underscore."""
    axes.legend(
        lines,
        [line.get_label() for line in lines],
        loc="upper center",
        bbox_to_anchor=(0.5, -0.2),
        ncols=2,
        fontsize="small",
        frameon=False,
    )


def plot_history(
    path: Path, history: Sequence[Mapping[str, Any]], panels: Mapping[str, Sequence[str]]
) -> None:
    """One panel per title, with the named values against epochs. Dashes separate the stages."""
    panels = {t: keys for t, keys in panels.items() if any(k in r for k in keys for r in history)}
    # Margins are fixed, in inches: a layout engine would double the time that each epoch spends here.
    width, below = 4 * len(panels), 0.7 + 0.2 * -(-max(map(len, panels.values())) // 2)
    figure = Figure(figsize=(width, 2.9 + below))
    figure.subplots_adjust(0.65 / width, below / (2.9 + below), 1 - 0.15 / width, 0.91, 0.22)
    row = figure.subplots(1, len(panels), squeeze=False, sharex=True)[0]
    starts = [index for index, record in enumerate(history) if record["epoch"] == 1]
    stages = ", then ".join(history[index]["stage"] for index in starts)
    for axes, (title, keys) in zip(row, panels.items(), strict=True):
        for key in keys:
            if points := [(i + 1, r[key]) for i, r in enumerate(history) if key in r]:
                axes.plot(*zip(*points, strict=True), marker=".", label=key)
        legend_below(axes, list(axes.lines))
        for start in starts[1:]:
            axes.axvline(start + 0.5, color="grey", linestyle="--", linewidth=0.8)
        axes.set(title=title, xlabel=f"epoch: {stages}", xlim=(0.5, len(history) + 0.5))
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        axes.locator_params(nbins=5)
    save(figure, path)


def plot_matrix(
    path: Path, values: np.ndarray, names: Sequence[str], title: str, least: int
) -> None:
    """A square table of values from `least` to 1 in colour, and as numbers where there is room."""
    figure = Figure(figsize=(6, 5), layout="constrained")
    axes = figure.subplots()
    colours = "RdBu" if least < 0 else "Blues"
    figure.colorbar(axes.imshow(values, colours, vmin=least, vmax=1))
    axes.set_title(title)
    if len(names) <= 20:
        axes.set_xticks(range(len(names)), names, rotation=30, ha="right")
        axes.set_yticks(range(len(names)), names)
        for (row, column), value in np.ndenumerate(values):
            ink = "white" if abs(value) > 0.6 else "black"
            axes.text(column, row, f"{value:.2f}", ha="center", va="center", color=ink, size=8)
    save(figure, path)


def plot_confusion(
    path: Path, truth: np.ndarray, predicted: np.ndarray, classes: Sequence[str]
) -> None:
    shares = confusion_matrix(truth, predicted, labels=range(len(classes)), normalize="true")
    plot_matrix(path, shares, classes, "True class (rows) and prediction (columns)", least=0)
