"""The array routines in NumPy and SciPy, sparse like the compiled ones (csrc/arrays/params.h)."""

import numpy as np
from scipy.sparse import csr_matrix, vstack

from cdkernels.retrieval._inputs import row_blocks

SparseRows = tuple[np.ndarray, np.ndarray, np.ndarray]  # values, columns, row starts


def fill_pair_distances(
    features: np.ndarray,
    lengths: np.ndarray | None,
    first: np.ndarray,
    second: np.ndarray,
    distances: np.ndarray,
) -> None:
    """Replaces each NaN by that pair's squared distance, summed in float64."""

    def read(rows: np.ndarray) -> np.ndarray:
        values = features[rows].astype(np.float32)
        return values if lengths is None else values / lengths[rows, None]

    missing = np.flatnonzero(np.isnan(distances))
    for block in row_blocks(len(missing), 64 * features.shape[1]):
        pairs = missing[block]
        difference = read(first[pairs]).astype(np.float64) - read(second[pairs])
        distances[pairs] = np.einsum("ij,ij->i", difference, difference)


def _counts(lists: np.ndarray) -> csr_matrix:
    """How often each row's list names each row."""
    count, length = lists.shape
    entries = np.ones(lists.size, np.float32), lists.flatten(), np.arange(count + 1) * length
    return csr_matrix(entries, (count, count))


def _mutual(lists: np.ndarray) -> csr_matrix:
    return csr_matrix((listed := _counts(lists)).multiply(listed.T))


def reciprocal_sets(
    neighbours: np.ndarray, distances: np.ndarray, first: int, second: int, half: int
) -> SparseRows:
    """The rows that have i in their list and are in i's, for the first list and for the second.

    A member's own such set over `half` columns joins too, if it lies more than 2/3 inside the first.
    The values are NaN: unknown.
    """
    cores, halves = _mutual(neighbours[:, :first]), _mutual(neighbours[:, :half])
    joined = csr_matrix((cores @ halves.T).multiply(cores))
    joined.data = (3 * joined.data > 2 * np.diff(halves.indptr)[joined.indices]).astype(np.float32)
    sets = (
        cores + joined @ halves + _mutual(neighbours[:, first : first + second])
    ).sorted_indices()
    return np.full(sets.nnz, np.nan, np.float32), sets.indices.astype(np.int32), sets.indptr


class JaccardIndex:
    """J(i, j) = 1 - s / (2 - s), with s = sum_l min(V[i, l], V[j, l]).

    A row of V is the softmax of minus the distances over its set, averaged over the listed rows.
    """

    def __init__(self, averaged: np.ndarray, *sets: np.ndarray) -> None:
        distances, columns, starts = sets
        closeness = np.exp(-distances)
        closeness /= np.repeat(np.add.reduceat(closeness, starts[:-1]), np.diff(starts))
        weights = csr_matrix((closeness, columns, starts), (len(averaged),) * 2)
        self._by_row = (_counts(averaged) @ weights / averaged.shape[1]).sorted_indices()
        self._by_column = self._by_row.T.tocsr()

    def _row(self, i: int) -> np.ndarray:
        own = self._by_row[i]
        others = self._by_column[own.indices]
        smaller = np.minimum(others.data, np.repeat(own.data, np.diff(others.indptr)))
        overlap = np.bincount(others.indices, smaller, own.shape[1])
        overlap[i] = 1
        return np.maximum(1 - overlap / (2 - overlap), 0).astype(np.float32)

    def dense_rows(self, begin: int, end: int, first_column: int) -> np.ndarray:
        return np.stack([self._row(i)[first_column:] for i in range(begin, end)])

    def graph(self, max_distance: float) -> SparseRows:
        rows = []
        for i in range(self._by_row.shape[0]):
            row = self._row(i)
            near = np.flatnonzero(row <= np.float32(max_distance))
            rows.append(csr_matrix((row[near], near, [0, len(near)]), (1, len(row))))
        stacked = vstack(rows, format="csr")
        return stacked.data, stacked.indices, stacked.indptr

    def clusters(self, eps: float, min_samples: int) -> np.ndarray:
        from sklearn.cluster import DBSCAN

        # DBSCAN needs only who is within eps. Equal distances spare it from sorting every row.
        values, columns, starts = self.graph(eps)
        within = csr_matrix((np.ones_like(values), columns, starts), self._by_row.shape)
        clustering = DBSCAN(eps=1.0, min_samples=min_samples, metric="precomputed")
        return clustering.fit_predict(within).astype(np.int64)


def rank_matches(
    distances: np.ndarray,
    by_identity: np.ndarray,
    spans: np.ndarray,
    query_cameras: np.ndarray,
    gallery_cameras: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each query's first rank (0 without a match, -1 with a NaN), mean precision and last precision."""
    first_rank = np.zeros(len(distances), np.int64)
    average, last = np.zeros((2, len(distances)))
    for q, row in enumerate(distances):
        own = np.zeros(len(row), bool)
        own[by_identity[spans[q, 0] : spans[q, 1]]] = True
        kept = ~own | (gallery_cameras != query_cameras[q])
        ranks = 1 + np.flatnonzero(own[kept][row[kept].argsort(kind="stable")])
        if np.isnan(row).any():
            first_rank[q] = -1
        elif len(ranks):
            precisions = np.arange(1, len(ranks) + 1) / ranks
            first_rank[q], average[q], last[q] = ranks[0], precisions.mean(), precisions[-1]
    return first_rank, average, last
