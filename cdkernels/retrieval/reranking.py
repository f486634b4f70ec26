"""k-reciprocal re-ranking. As in the authors' code, the squared distances are squared again."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cdkernels._errors import InputError
from cdkernels.retrieval._inputs import as_matrix, check_counts, row_blocks
from cdkernels.retrieval.distances import centre_of, distance_block
from cdkernels.retrieval.jaccard import build_index, index_features, row_scaled
from cdkernels.retrieval.neighbours import Neighbours, smallest

K1, K2, LAMBDA = 20, 6, 0.3


def _blend(
    index: Any, largest: np.ndarray, rows: slice, distances: np.ndarray, weight: float
) -> np.ndarray:
    """(1 - weight) Jaccard + weight scaled distance, for some queries against the gallery."""
    blended = index.dense_rows(rows.start, rows.stop, len(largest) - distances.shape[1])
    blended *= 1 - weight
    blended += weight * row_scaled(distances, largest[rows, None], 2)
    return blended


def reranked_blocks(
    query: Tensor, gallery: Tensor, progress: bool
) -> Iterator[tuple[slice, np.ndarray]]:
    index, largest = index_features(
        torch.cat([query, gallery]), K1, K2, "native", progress, power=2
    )
    centre = centre_of(gallery)
    for rows in row_blocks(len(query), len(gallery)):
        distances = distance_block(query[rows], gallery, centre).cpu().numpy()
        yield rows, _blend(index, largest, rows, distances, LAMBDA)


def re_ranking(
    q_g_dist: Any,
    q_q_dist: Any,
    g_g_dist: Any,
    k1: int = K1,
    k2: int = K2,
    lambda_value: float = LAMBDA,
) -> np.ndarray:
    """Re-ranked query x gallery distances, float32. The full matrix is never assembled."""
    check_counts(k1=k1, k2=k2)
    given = {"q_g_dist": q_g_dist, "q_q_dist": q_q_dist, "g_g_dist": g_g_dist}
    q_g, q_q, g_g = (as_matrix(name, value).cpu() for name, value in given.items())
    queries, gallery = q_g.shape
    if q_q.shape != (queries, queries) or g_g.shape != (gallery, gallery):
        raise InputError(
            f"expected q_q_dist [{queries}, {queries}] and g_g_dist [{gallery}, {gallery}], got "
            f"{list(q_q.shape)} and {list(g_g.shape)}"
        )
    count = queries + gallery
    # (first row, left part, right part) of [[q_q, q_g], [q_g^T, g_g]]
    bands = (0, q_q, q_g), (queries, q_g.T, g_g)

    everyone, found = torch.arange(count), []
    for first, left, right in bands:
        for rows in row_blocks(len(left), 16 * count):
            block = torch.cat([left[rows].float(), right[rows].float()], dim=1).abs_()
            largest = block.amax(1)
            if not largest.isfinite().all():
                row = rows.start + int((~largest.isfinite()).nonzero()[0])
                raise InputError(
                    f"the distances of {'gallery' if first else 'query'} row {row} hold NaN or infinity"
                )
            nearest = smallest(block, everyone, first + everyone[rows], min(max(k1 + 1, k2), count))
            found.append((nearest[0].int(), nearest[1], largest))
    neighbours = Neighbours(*(torch.cat(parts).numpy() for parts in zip(*found, strict=True)))

    def look_up(i: np.ndarray, j: np.ndarray) -> np.ndarray:
        out = np.empty(len(i), np.float32)
        for top, left, right in bands:
            for side, part in ((0, left), (queries, right)):
                inside = (
                    (top <= i)
                    & (i < top + part.shape[0])
                    & (side <= j)
                    & (j < side + part.shape[1])
                )
                out[inside] = part[i[inside] - top, j[inside] - side].float().abs().numpy()
        return out

    index, out = build_index(neighbours, k1, k2, look_up, power=2), np.empty(q_g.shape, np.float32)
    for rows in row_blocks(queries, gallery):
        out[rows] = _blend(index, neighbours.largest, rows, q_g[rows].float().numpy(), lambda_value)
    return out
