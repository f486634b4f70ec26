"""k-reciprocal re-ranking. As in the authors' code, the squared distances are squared again."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cdkernels._errors import InputError
from cdkernels.retrieval._inputs import as_matrix, row_blocks
from cdkernels.retrieval.index import Neighbourhoods, row_scaled
from cdkernels.retrieval.knn.lists import Lists, lists_of_block
from cdkernels.retrieval.variants import Definition, plain

LAMBDA = 0.3


class Reranker:
    """For neighbourhoods of the queries followed by the gallery."""

    def __init__(self, found: Neighbourhoods, weight: float = LAMBDA) -> None:
        assert found.lists.largest is not None
        self._index = found.index()
        self._largest = found.lists.largest.numpy()
        self._weight = weight

    def __call__(self, queries: slice, distances: np.ndarray) -> np.ndarray:
        """(1 - weight) Jaccard + weight scaled distance, for some queries against the gallery."""
        first_of_gallery = len(self._largest) - distances.shape[1]
        blended = self._index.dense_rows(queries.start, queries.stop, first_of_gallery)
        blended *= 1 - self._weight
        blended += self._weight * row_scaled(distances, self._largest[queries, None], 2)
        return blended


class _Blocks:
    """The matrix [[q_q, q_g], [q_g^T, g_g]], which is never assembled."""

    def __init__(self, q_g_dist: Any, q_q_dist: Any, g_g_dist: Any) -> None:
        given = {"q_g_dist": q_g_dist, "q_q_dist": q_q_dist, "g_g_dist": g_g_dist}
        q_g, q_q, g_g = (as_matrix(name, value).cpu() for name, value in given.items())
        queries, gallery = q_g.shape
        if q_q.shape != (queries, queries) or g_g.shape != (gallery, gallery):
            raise InputError(
                f"expected q_q_dist [{queries}, {queries}] and g_g_dist [{gallery}, {gallery}], got "
                f"{list(q_q.shape)} and {list(g_g.shape)}"
            )
        self.q_g, self.count = q_g, queries + gallery
        self._bands = (0, q_q, q_g), (queries, q_g.T, g_g)  # first row, left part, right part

    def lists(self, definition: Definition) -> Lists:
        wanted = definition.wanted(self.count)
        lists = Lists.empty(self.count, wanted)
        for first, left, right in self._bands:
            for rows in row_blocks(len(left), 16 * self.count):
                block = torch.cat([left[rows].float(), right[rows].float()], dim=1)
                # Rounding may leave a little below 0. The square would turn the order of any more.
                if block.amin() < -0.05 * block.amax().clamp(min=1):
                    raise InputError("expected distances, got negative values; 2 - 2 cosine is one")
                block.abs_()
                if not (is_finite := block.amax(1).isfinite()).all():
                    side, row = "gallery" if first else "query", int(is_finite.byte().argmin())
                    raise InputError(
                        f"the distances of {side} row {rows.start + row} hold NaN or infinity"
                    )
                own = first + torch.arange(rows.start, rows.stop)
                lists.put(own, lists_of_block(block, own, wanted), slice(None))
        return lists

    def look_up(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        out = np.empty(len(i), np.float32)
        for top, left, right in self._bands:
            is_in_band = (top <= i) & (i < top + len(left))
            for side, part in ((0, left), (len(self.q_g), right)):
                inside = is_in_band & (side <= j) & (j < side + part.shape[1])
                values: Tensor = part[i[inside] - top, j[inside] - side]
                out[inside] = values.float().abs().numpy()
        return out


def reranked_matrix(
    distances: tuple[Any, Any, Any], define: Callable[[int], Definition], weight: float
) -> np.ndarray:
    """From (q_g, q_q, g_g). `define` gets the number of queries and gallery rows together."""
    if not 0 <= weight <= 1:
        raise InputError(f"lambda_value: expected 0 to 1, got {weight}")
    blocks = _Blocks(*distances)
    definition = define(blocks.count)
    rerank = Reranker(Neighbourhoods(definition, blocks.lists(definition), blocks.look_up), weight)
    out = np.empty(blocks.q_g.shape, np.float32)
    for rows in row_blocks(*out.shape):
        out[rows] = rerank(rows, blocks.q_g[rows].float().numpy())
    return out


def re_ranking(
    q_g_dist: Any,
    q_q_dist: Any,
    g_g_dist: Any,
    k1: int = 20,
    k2: int = 6,
    lambda_value: float = LAMBDA,
) -> np.ndarray:
    """Re-ranks distances by k-reciprocal neighbours (Zhong et al., CVPR 2017).

        out = (1 - lambda_value) Jaccard + lambda_value (distance / its row's largest)^2

    `evaluate_retrieval(..., rerank=True)` does the same from features, without any full matrix.

    Args:
        q_g_dist: [Q, G] squared distances from queries to the gallery.
        q_q_dist: [Q, Q].
        g_g_dist: [G, G].
        k1, k2: As in `pseudo_labels`.
        lambda_value: The weight of the original distance.

    Returns:
        [Q, G] float32.

    Raises:
        InputError: The shapes do not fit, or a distance is negative or not finite.

    Example:
        >>> import torch, cdkernels
        >>> query, gallery = torch.randn(5, 8), torch.randn(40, 8)
        >>> pairs = (query, gallery), (query, query), (gallery, gallery)
        >>> cdkernels.re_ranking(*(torch.cdist(a, b) ** 2 for a, b in pairs)).shape
        (5, 40)
    """
    definition = plain(k1, k2, power=2)
    return reranked_matrix((q_g_dist, q_q_dist, g_g_dist), lambda _: definition, lambda_value)
