"""CMC and mAP under the Market-1501 protocol, a block of queries at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from cdkernels import _console
from cdkernels._errors import InputError
from cdkernels.retrieval._inputs import as_codes, as_features, as_matrix, check_counts, row_blocks
from cdkernels.retrieval._routines import routines
from cdkernels.retrieval.index import neighbourhoods
from cdkernels.retrieval.knn.distances import centre_of, distance_block
from cdkernels.retrieval.knn.rows import Rows
from cdkernels.retrieval.knn.sharing import WorkSplit
from cdkernels.retrieval.reranking import Reranker
from cdkernels.retrieval.variants import for_reranking


class RetrievalScores(NamedTuple):
    cmc: np.ndarray
    mean_ap: float
    mean_inp: float  # the precision at a query's last match (Ye et al., TPAMI 2021)


class _Protocol:
    """Who matches whom. It checks the ids and cameras before any distance is computed."""

    def __init__(
        self, shape: tuple[int, int], ids: tuple[Any, Any], cameras: tuple[Any, Any], max_rank: int
    ) -> None:
        check_counts(max_rank=max_rank)
        query_ids, gallery_ids = as_codes("ids", *ids, shape)
        if (cameras[0] is None) != (cameras[1] is None):
            raise InputError(
                "expected cameras for both the queries and the gallery, or for neither"
            )
        if cameras[0] is None:
            cameras = np.zeros(shape[0], np.int64), np.ones(shape[1], np.int64)
        self._shape, self._max_rank = shape, max_rank
        self.cameras = as_codes("cameras", *cameras, shape)
        self._by_identity = gallery_ids.argsort(kind="stable")
        self._spans = gallery_ids[self._by_identity].searchsorted(query_ids[:, None] + [0, 1])

    def score(
        self, distances_of: Callable[[slice], np.ndarray], split: WorkSplit, progress: bool
    ) -> RetrievalScores:
        (queries, gallery), (query_cameras, gallery_cameras) = self._shape, self.cameras
        first_rank, precisions = np.zeros(queries, np.int64), np.zeros((2, queries))
        own = split.share(queries)
        count, is_shown = own.stop - own.start, progress and split.rank == 0
        with _console.progress("ranking", count, is_shown, leave=False, delay=0.5) as bar:
            for block in row_blocks(count, gallery):
                rows = slice(own.start + block.start, own.start + block.stop)
                matches = self._by_identity, self._spans[rows], query_cameras[rows], gallery_cameras
                first_rank[rows], precisions[0, rows], precisions[1, rows] = (
                    routines().rank_matches(distances_of(rows), *matches)
                )
                bar.update(block.stop - block.start)
        first_rank, precisions = (
            split.reduced(torch.from_numpy(x)).numpy() for x in (first_rank, precisions)
        )

        if (first_rank < 0).any():
            raise InputError(f"the distances of query row {first_rank.argmin()} hold NaN")
        valid = first_rank > 0
        if not valid.any():
            raise InputError("no query has a gallery image of its id from another camera")
        hits = np.bincount(first_rank[valid], minlength=gallery + 1)[1 : self._max_rank + 1]
        return RetrievalScores(
            hits.cumsum() / valid.sum(), *(float(p[valid].mean()) for p in precisions)
        )


def evaluate_rank(
    distmat: Any,
    q_pids: Any,
    g_pids: Any,
    q_camids: Any,
    g_camids: Any,
    max_rank: int = 50,
    use_metric_cuhk03: bool = False,
    use_cython: bool = True,
) -> tuple[np.ndarray, float]:
    """The CMC curve and mAP of a distance matrix, under the Market-1501 protocol.

    Gallery entries with the query's id and camera are left out, and a query left with no match is
    skipped. Ties go to the lower gallery row. With matches at the ranks r_1 < ... < r_m, a query's
    average precision is the mean of k / r_k.

    Args:
        distmat: [Q, G].
        q_pids, g_pids: [Q] and [G] ids, numbers or names.
        q_camids, g_camids: Their cameras. Both may be None.
        max_rank: The length of the curve, at most G.
        use_metric_cuhk03: Must be False; `single_shot_cmc` has that protocol.
        use_cython: The authors' choice between two implementations. Both give this result.

    Returns:
        `(cmc, mAP)`, as fractions. `cmc[n - 1]` is the share of queries with a match in the first n.

    Raises:
        InputError: A shape does not fit, a distance is NaN, or no query has a match.

    Example:
        >>> import cdkernels
        >>> cdkernels.evaluate_rank([[2.0, 1.0]], ["ann"], ["ann", "bo"], [0], [1, 1])
        (array([0., 1.]), 0.5)
    """
    if use_metric_cuhk03:
        raise InputError(
            "use_metric_cuhk03=True is not offered; single_shot_cmc gives that protocol's curve"
        )
    matrix = as_matrix("distmat", distmat)
    dtype = torch.float32 if matrix.is_floating_point() and matrix.itemsize <= 4 else torch.float64
    shape = matrix.shape[0], matrix.shape[1]
    protocol = _Protocol(shape, (q_pids, g_pids), (q_camids, g_camids), max_rank)
    return protocol.score(
        lambda rows: matrix[rows].to("cpu", dtype).contiguous().numpy(), WorkSplit(), False
    )[:2]


def evaluate_retrieval(
    query: Any,
    gallery: Any,
    query_ids: Any,
    gallery_ids: Any,
    query_cameras: Any = None,
    gallery_cameras: Any = None,
    *,
    max_rank: int = 50,
    rerank: bool | str = False,
    progress: bool = False,
    group: Any = None,
) -> tuple[np.ndarray, float]:
    """`evaluate_rank` on the features' Euclidean distances, without storing their matrix.

    Args:
        query, gallery: [Q, D] and [G, D], used in float32, at the length that they have.
        query_ids, gallery_ids, query_cameras, gallery_cameras, max_rank: As in `evaluate_rank`.
        rerank: True applies `re_ranking` with its defaults. "camera" applies CA-Jaccard with its
            published settings, and needs the cameras.
        progress: Show a bar on standard error.
        group: A `torch.distributed` group. Its processes call with the same arguments, share the
            work, and each get the result of a single process.

    Returns:
        `(cmc, mAP)`, as fractions.

    Raises:
        InputError: A shape does not fit, a feature is not finite, or no query has a match.

    Example:
        >>> import torch, cdkernels
        >>> gallery = torch.eye(3)
        >>> cdkernels.evaluate_retrieval(gallery[:2] + 0.1, gallery, [7, 8], [7, 8, 9])
        (array([1., 1., 1.]), 1.0)
    """
    ids, cameras = (query_ids, gallery_ids), (query_cameras, gallery_cameras)
    return retrieval_scores(query, gallery, ids, cameras, max_rank, rerank, progress, group)[:2]


def retrieval_scores(
    query: Any,
    gallery: Any,
    ids: tuple[Any, Any],
    cameras: tuple[Any, Any],
    max_rank: int,
    rerank: bool | str,
    progress: bool,
    group: Any,
) -> RetrievalScores:
    g = as_features("gallery", gallery)
    q = as_features("query", query).to(g.device)
    if q.shape[1] != g.shape[1]:
        raise InputError(f"query: expected the gallery's width, {g.shape[1]}, got {q.shape[1]}")
    shape, centre, split, reranked = (len(q), len(g)), centre_of(g), WorkSplit(group), None
    protocol = _Protocol(shape, ids, cameras, max_rank)
    split.check_same("features", *shape)
    if rerank:
        codes = None if cameras[0] is None else np.concatenate(protocol.cameras)
        definition = for_reranking(rerank, sum(shape), codes)
        found = neighbourhoods(Rows(torch.cat([q, g])), definition, "native", split, progress)
        reranked = Reranker(found)
        del found  # it holds the joined features

    def distances_of(rows: slice) -> np.ndarray:
        distances = distance_block(q[rows], g, centre).cpu().numpy()
        return distances if reranked is None else reranked(rows, distances)

    return protocol.score(distances_of, split, progress)
