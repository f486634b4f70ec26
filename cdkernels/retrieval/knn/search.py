"""Each query's most similar gallery rows by cosine, exactly and a block at a time.

Unit rows have |q - g|^2 = 2 - 2 cos. The fast distance kernel screens each block, and its error
bound tells which rows could still be among the best. Those are scored in float64.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cdkernels._console import progress
from cdkernels._errors import InputError
from cdkernels.retrieval._inputs import as_matrix, check_counts, slices
from cdkernels.retrieval.knn.distances import block_slack, distance_block

# Elements of a block of float64 rows, of a block of distances, and of the pairs scored at once.
ROW_BLOCK, DISTANCE_BLOCK, PAIR_BLOCK = 1 << 23, 1 << 22, 1 << 18
# Rounding two unit rows to float32 moves their distance by at most this.
UNIT_ROUNDING = 2.0**-22


def _unit_rows(name: str, x: Tensor, rows: slice, device: torch.device) -> Tensor:
    """In float64. A row of zeros stays one, and so has a cosine of 0 with every other."""
    block = x[rows].to(device, torch.float64, copy=True)
    lengths = torch.linalg.vector_norm(block, dim=1, keepdim=True)
    if not (finite := lengths[:, 0].isfinite()).all():
        raise InputError(
            f"{name}: row {rows.start + int((~finite).nonzero()[0])} holds NaN or infinity"
        )
    return block.div_(lengths.where(lengths > 0, 1))


class _Block:
    """Unit rows, and what the screen needs of them."""

    def __init__(self, rows: Tensor, centre: Tensor | None = None) -> None:
        self.exact, self.rounded = rows, rows.float().contiguous()
        self.centre = self.rounded.mean(0) if centre is None else centre
        self.norms = torch.linalg.vector_norm(self.rounded - self.centre, dim=1).square()
        self.is_zero = ~self.rounded.any(1)


def _candidates(
    queries: _Block, gallery: _Block, to_beat: Tensor, top: int
) -> tuple[Tensor, Tensor]:
    """The pairs that could be among a query's `top`, given the cosine that they would have to beat."""
    distances = distance_block(queries.rounded, gallery.rounded, gallery.centre, screening=True)
    distances[:, gallery.is_zero] = 2
    norms = queries.norms + gallery.norms.max()
    error = block_slack(gallery.rounded) * norms + 2 * UNIT_ROUNDING * (2 * norms).sqrt() + 1e-12
    limit = ((2 - 2 * to_beat) * (1 + 2**-22)).float() + error
    if top <= distances.shape[1]:
        limit = limit.minimum(distances.topk(top, largest=False).values[:, -1] + 2 * error)
    chosen = distances <= limit[:, None]
    chosen[queries.is_zero] = torch.arange(chosen.shape[1], device=chosen.device) < top  # all tie
    first, second = chosen.nonzero().unbind(1)
    return first, second


def _cosines(queries: Tensor, gallery: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Every pair is summed in the same order, so equal rows tie exactly."""
    cosines = queries.new_empty(len(first))
    for pairs in slices(len(first), max(2, PAIR_BLOCK // queries.shape[1])):
        cosines[pairs] = queries[first[pairs]].mul_(gallery[second[pairs]]).sum(1)
    return cosines


def _merge(rows: np.ndarray, cosines: np.ndarray, found: Sequence[Tensor]) -> None:
    """Keeps the best in `rows` and `cosines`, [queries, top]. `found` is (queries, rows, cosines)."""
    owners, new_rows, new_cosines = (tensor.cpu().numpy() for tensor in found)
    count, top = rows.shape
    owners = np.concatenate([np.repeat(np.arange(count), top), owners])
    all_rows, all_cosines = np.append(rows, new_rows), np.append(cosines, new_cosines)
    order = np.lexsort((all_rows, -all_cosines, owners))
    best = order[owners[order].searchsorted(np.arange(count))[:, None] + np.arange(top)]
    rows[:], cosines[:] = all_rows[best], all_cosines[best]


def most_similar(
    query_features: Any, gallery_features: Any, top: int, device: torch.device
) -> tuple[np.ndarray, np.ndarray]:
    """Gallery rows and cosines, [queries, min(top, gallery)], best first; ties go to the lowest row.

    Either side may be a memory-mapped array, and is never copied whole.
    """
    check_counts(top=top)
    queries, gallery = as_matrix("queries", query_features), as_matrix("gallery", gallery_features)
    if queries.shape[1] != gallery.shape[1]:
        raise InputError(
            f"the queries have {queries.shape[1]} features and the gallery {gallery.shape[1]}; "
            "embed both with one model"
        )
    top, most_rows = min(top, len(gallery)), min(max(1, ROW_BLOCK // gallery.shape[1]), 8192)
    rows, cosines = np.zeros((len(queries), top), np.int64), np.full((len(queries), top), -np.inf)
    with progress("searching", len(gallery), leave=False, delay=2) as bar:
        for part in slices(len(gallery), most_rows):
            block = _Block(_unit_rows("gallery", gallery, part, device))
            for some in slices(len(queries), min(most_rows, DISTANCE_BLOCK // most_rows)):
                asked = _Block(_unit_rows("queries", queries, some, device), block.centre)
                to_beat = torch.from_numpy(cosines[some, -1]).to(device)
                first, second = _candidates(asked, block, to_beat, top)
                exact = _cosines(asked.exact, block.exact, first, second)
                _merge(rows[some], cosines[some], (first, part.start + second, exact))
            bar.update(part.stop - part.start)
    return rows, cosines
