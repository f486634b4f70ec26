"""Sheets of framed pictures, such as queries beside their matches."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from PIL import Image, ImageOps

from cdkernels.plots.figures import DPI, save

SIDE, FRAME, GAP, CAPTION, TITLE, LEAST_WIDTH = 96, 3, 6, 16, 36, 760  # in pixels


class Cell(NamedTuple):
    picture: Image.Image
    colour: str
    caption: str = ""


def draw_sheet(
    path: Path, title: str, lines: Sequence[Sequence[Cell]], chart: Image.Image | None = None
) -> None:
    """One image in one axes: an axes per picture would take a second for each epoch."""
    cells = {
        (row, column): cell for row, line in enumerate(lines) for column, cell in enumerate(line)
    }
    framed = {
        place: ImageOps.expand(ImageOps.contain(cell.picture, (SIDE, SIDE)), FRAME, cell.colour)
        for place, cell in cells.items()
    }
    across = GAP + max(picture.width for picture in framed.values())
    down = GAP + SIDE + 2 * FRAME + CAPTION * any(cell.caption for cell in cells.values())
    used = across * max(map(len, lines))
    width, height = max(used, LEAST_WIDTH), TITLE + down * len(lines)
    height += chart.height if chart else 0

    sheet = Image.new("RGB", (width, height), "white")
    figure = Figure(figsize=(width / DPI, height / DPI))
    axes = figure.add_axes((0, 0, 1, 1))
    for (row, column), picture in framed.items():
        middle, top = (width - used + across) // 2 + column * across, TITLE + row * down
        sheet.paste(picture, (middle - picture.width // 2, top))
        if caption := cells[row, column].caption:
            axes.text(middle, top + picture.height + 2, caption, ha="center", va="top", size=7)
    if chart:
        sheet.paste(chart, ((width - chart.width) // 2, height - chart.height))
    axes.imshow(sheet, interpolation="none")
    axes.text(width / 2, TITLE / 2, title, ha="center", va="center", size=10)
    axes.set_axis_off()
    save(figure, path)
