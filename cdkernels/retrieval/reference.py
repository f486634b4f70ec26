"""The array routines in NumPy and SciPy, sparse like the compiled ones (csrc/arrays/params.h)."""

import numpy as np
from scipy.sparse import csr_matrix, vstack

from cdkernels.retrieval._inputs import row_blocks

SparseRows = tuple[np.ndarray, np.ndarray, np.ndarray]  # values, columns, row starts


def fill_pair_distances(
    features: np.ndarray, first: np.ndarray, second: np.ndarray, distances: np.ndarray
) -> None:
    """Replaces each NaN by that pair's squared distance, summed in float64."""
    missing = np.flatnonzero(np.isnan(distances))
    for block in row_blocks(len(missing), 64 * features.shape[1]):
        pairs = missing[block]
        difference = features[first[pairs]].astype(np.float64) - features[second[pairs]]
        distances[pairs] = np.einsum("ij,ij->i", difference, difference)


def _top(neighbours: np.ndarray, n: int) -> csr_matrix:
    """Ones at each row's n nearest."""
    nearest, count = neighbours[:, :n], len(neighbours)
    starts = np.arange(count + 1) * nearest.shape[1]
    return csr_matrix(
        (np.ones(nearest.size, np.float32), nearest.flatten(), starts), (count, count)
    )


def expanded_sets(neighbours: np.ndarray, distances: np.ndarray, k1: int, half: int) -> SparseRows:
    """E(i): R(i, k1), with each R(j, half) of its members that lies more than 2/3 inside it.

    R(i, k) holds those of i's k + 1 nearest that have i among theirs. The values are NaN: unknown.
    """
    cores, halves = (
        csr_matrix(t.multiply(t.T)) for t in (_top(neighbours, k + 1) for k in (k1, half))
    )
    joined = csr_matrix((cores @ halves.T).multiply(cores))
    joined.data = (3 * joined.data > 2 * np.diff(halves.indptr)[joined.indices]).astype(np.float32)
    sets = (cores + joined @ halves).sorted_indices()
    return np.full(sets.nnz, np.nan, np.float32), sets.indices.astype(np.int32), sets.indptr


class JaccardIndex:
    """J(i, j) = 1 - s / (2 - s), with s = sum_l min(V[i, l], V[j, l]).

    A row of V is the softmax of minus the scaled distances over E(i), averaged over the k2 nearest.
    """

    def __init__(self, neighbours: np.ndarray, k2: int, *sets: np.ndarray) -> None:
        scaled, columns, starts = sets
        closeness = np.exp(-scaled)
        closeness /= np.repeat(np.add.reduceat(closeness, starts[:-1]), np.diff(starts))
        weights = csr_matrix((closeness, columns, starts), (len(neighbours),) * 2)
        averaged = _top(neighbours, k2) @ weights / min(k2, neighbours.shape[1])
        self._by_row = averaged.sorted_indices()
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


def rank_matches(
    distances: np.ndarray,
    by_identity: np.ndarray,
    spans: np.ndarray,
    query_cameras: np.ndarray,
    gallery_cameras: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Each query's first rank (0 without a match, -1 with a NaN) and average precision."""
    first_rank, precision = np.zeros(len(distances), np.int64), np.zeros(len(distances))
    for q, row in enumerate(distances):
        own = np.zeros(len(row), bool)
        own[by_identity[spans[q, 0] : spans[q, 1]]] = True
        kept = ~own | (gallery_cameras != query_cameras[q])
        ranks = 1 + np.flatnonzero(own[kept][row[kept].argsort(kind="stable")])
        if np.isnan(row).any():
            first_rank[q] = -1
        elif len(ranks):
            first_rank[q], precision[q] = ranks[0], np.mean(np.arange(1, len(ranks) + 1) / ranks)
    return first_rank, precision
