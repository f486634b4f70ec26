"""CMC and mAP under the Market-1501 protocol, a block of queries at a time."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from cdkernels._errors import InputError
from cdkernels.retrieval._inputs import as_codes, as_features, as_matrix, check_counts, row_blocks
from cdkernels.retrieval._routines import progress_bar, routines
from cdkernels.retrieval.distances import centre_of, distance_block
from cdkernels.retrieval.reranking import reranked_blocks


def _score(
    blocks: Iterable[tuple[slice, np.ndarray]],
    shape: tuple[int, int],
    ids: tuple[Any, Any],
    cameras: tuple[Any, Any],
    max_rank: int,
    progress: bool,
) -> tuple[np.ndarray, float]:
    check_counts(max_rank=max_rank)
    query_ids, gallery_ids = as_codes("ids", *ids, shape)
    if (cameras[0] is None) != (cameras[1] is None):
        raise InputError("expected cameras for both the queries and the gallery, or for neither")
    if cameras[0] is None:
        cameras = np.zeros(shape[0], np.int64), np.ones(shape[1], np.int64)
    query_cameras, gallery_cameras = as_codes("cameras", *cameras, shape)
    by_identity = gallery_ids.argsort(kind="stable")
    spans = gallery_ids[by_identity].searchsorted(query_ids[:, None] + [0, 1])

    first_rank, precision = np.empty(shape[0], np.int64), np.empty(shape[0])
    with progress_bar("ranking", progress) as report:
        for rows, distances in blocks:
            first_rank[rows], precision[rows] = routines().rank_matches(
                distances, by_identity, spans[rows], query_cameras[rows], gallery_cameras
            )
            report(rows.stop / shape[0])
    if (first_rank < 0).any():
        raise InputError(f"the distances of query row {first_rank.argmin()} hold NaN")
    valid = first_rank > 0
    if not valid.any():
        raise InputError("no query has a gallery image of its id from another camera")
    hits = np.bincount(first_rank[valid], minlength=shape[1] + 1)[1 : min(max_rank, shape[1]) + 1]
    return hits.cumsum() / valid.sum(), float(precision[valid].mean())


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
    """(CMC curve, mAP) of a query x gallery distance matrix, as fractions.

    Gallery entries with the query's id and camera are left out, and a query left with no match is
    skipped. Ties go to the lower gallery row. Both camera arguments may be None. `use_cython` chose
    between two implementations of the same result, and either value gives it.
    """
    if use_metric_cuhk03:
        raise InputError(
            "use_metric_cuhk03=True is not offered; single_shot_cmc gives that protocol's curve"
        )
    matrix = as_matrix("distmat", distmat)
    dtype = torch.float32 if matrix.is_floating_point() and matrix.itemsize <= 4 else torch.float64
    shape = matrix.shape[0], matrix.shape[1]
    blocks = (
        (rows, matrix[rows].to("cpu", dtype).contiguous().numpy()) for rows in row_blocks(*shape)
    )
    return _score(blocks, shape, (q_pids, g_pids), (q_camids, g_camids), max_rank, False)


def evaluate_retrieval(
    query: Any,
    gallery: Any,
    query_ids: Any,
    gallery_ids: Any,
    query_cameras: Any = None,
    gallery_cameras: Any = None,
    *,
    max_rank: int = 50,
    rerank: bool = False,
    progress: bool = False,
) -> tuple[np.ndarray, float]:
    """`evaluate_rank` on the features' Euclidean distances, without storing their matrix.

    Features are used at the length that they have. `rerank` applies `re_ranking`'s defaults.
    """
    g = as_features("gallery", gallery)
    q = as_features("query", query).to(g.device)
    if q.shape[1] != g.shape[1]:
        raise InputError(f"query: expected the gallery's width, {g.shape[1]}, got {q.shape[1]}")
    shape, centre = (len(q), len(g)), centre_of(g)
    plain = (
        (rows, distance_block(q[rows], g, centre).cpu().numpy()) for rows in row_blocks(*shape)
    )
    blocks = reranked_blocks(q, g, progress) if rerank else plain
    ids, cameras = (query_ids, gallery_ids), (query_cameras, gallery_cameras)
    return _score(blocks, shape, ids, cameras, max_rank, progress)
