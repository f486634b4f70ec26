"""Finds each query's matches in a gallery, and draws them."""

from pathlib import Path

import numpy as np

from cdkernels._console import progress, say
from cdkernels._errors import InputError
from cdkernels.data.named import NamedImages
from cdkernels.inference.embeddings import ChangedError, Embeddings
from cdkernels.inference.model import LoadedModel
from cdkernels.plots.sheets import Cell, draw_sheet
from cdkernels.retrieval.knn.search import most_similar

MOST_DRAWN_QUERIES, MOST_DRAWN_MATCHES = 50, 20


def search(
    model: LoadedModel, queries: Embeddings, gallery: Embeddings, top: int
) -> tuple[np.ndarray, np.ndarray]:
    with progress("searching", len(gallery.names), leave=False, delay=2) as bar:
        return most_similar(queries.values, gallery.values, top, model.loading.device, bar.update)


def _images_of(side: Embeddings) -> NamedImages:
    if side.images is None:
        raise InputError("the features do not say where their images are; embed them again")
    return side.images()


def check_can_be_drawn(side: Embeddings) -> None:
    """Refuses images that were replaced. Absent ones cost only the picture, which fails later."""
    try:
        _images_of(side)
    except ChangedError:
        raise
    except InputError:
        return


def plot_matches(
    path: Path, queries: Embeddings, gallery: Embeddings, rows: np.ndarray, similarities: np.ndarray
) -> None:
    asked, found = _images_of(queries), _images_of(gallery)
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
