"""Draws each query beside its matches in a gallery."""

from pathlib import Path

import numpy as np

from cdkernels._console import say
from cdkernels._errors import InputError
from cdkernels.inference.embeddings import ChangedError, Embeddings
from cdkernels.plots.sheets import Cell, draw_sheet

MOST_DRAWN_QUERIES, MOST_DRAWN_MATCHES = 50, 20


def check_can_be_drawn(side: Embeddings) -> None:
    """Refuses images that were replaced. Absent ones cost only the picture, which fails later."""
    try:
        side.images()
    except ChangedError:
        raise
    except InputError:
        return


def plot_matches(
    path: Path, queries: Embeddings, gallery: Embeddings, rows: np.ndarray, similarities: np.ndarray
) -> None:
    asked, found = queries.images(), gallery.images()
    shown = rows[:MOST_DRAWN_QUERIES, :MOST_DRAWN_MATCHES]
    if shown.shape != rows.shape:
        say(f"{path} shows the first {shown.shape[1]} matches of the first {len(shown)} queries")
    lines = []
    for query, matches in enumerate(shown):
        cells = [Cell(asked.picture(query), "black", "query")]
        for row, similarity in zip(matches, similarities[query], strict=False):
            cells.append(Cell(found.picture(row), "lightgrey", f"{similarity:.3f}"))
        lines.append(cells)
    draw_sheet(path, "Query, then its best matches and their cosine similarities", lines)
