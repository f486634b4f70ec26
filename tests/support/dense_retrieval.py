"""The authors' retrieval steps on dense N x N matrices: the oracle of the tests and benchmarks."""

from typing import Any

import numpy as np
import torch


def squared_distances(a: Any, b: Any) -> np.ndarray:
    a, b = torch.as_tensor(a), torch.as_tensor(b)
    return torch.addmm(a.square().sum(1)[:, None] + b.square().sum(1), a, b.T, alpha=-2).numpy()


def jaccard_from_distances(
    distances: np.ndarray, k1: int, k2: int
) -> tuple[np.ndarray, np.ndarray]:
    """The unclamped Jaccard distance and the row-scaled input."""
    count = len(distances)
    scaled = distances / np.maximum(distances.max(1, keepdims=True), 1e-30)
    own = scaled.diagonal().copy()
    np.fill_diagonal(scaled, -1)  # a row ranks itself first
    # Only exact ties need a stable sort, and the default one is several times faster.
    order = np.argsort(scaled, kind="stable" if count < 5000 else None)[:, : max(k1 + 1, k2)].copy()
    np.fill_diagonal(scaled, own)

    def reciprocal(i: int, k: int) -> np.ndarray:
        forward = order[i, : k + 1]
        return forward[(order[forward, : k + 1] == i).any(1)]

    half = [reciprocal(i, round(k1 / 2)) for i in range(count)]
    weights = np.zeros_like(scaled)
    for i in range(count):
        core = reciprocal(i, k1)
        inside = np.zeros(count, bool)
        inside[core] = True
        joined = [half[j] for j in core if 3 * inside[half[j]].sum() > 2 * len(half[j])]
        members = np.unique(np.concatenate([core, *joined]))
        closeness = np.exp(-scaled[i, members])
        weights[i, members] = closeness / closeness.sum()
    weights = np.stack([weights[order[i, :k2]].mean(0) for i in range(count)])

    holders = [np.flatnonzero(column) for column in weights.T]
    shared = np.zeros_like(weights)
    for i in range(count):
        for column in np.flatnonzero(weights[i]):
            rows = holders[column]
            shared[i, rows] += np.minimum(weights[i, column], weights[rows, column])
    return 1 - shared / (2 - shared), scaled


def compute_jaccard_distance(features: Any, k1: int = 20, k2: int = 6) -> np.ndarray:
    distances = np.maximum(squared_distances(features, features), 0)
    return np.maximum(jaccard_from_distances(distances, k1, k2)[0], 0)


def pseudo_labels(
    features: Any, k1: int = 30, k2: int = 6, eps: float = 0.6, min_samples: int = 4
) -> torch.Tensor:
    from sklearn.cluster import DBSCAN

    clustering = DBSCAN(eps=eps, min_samples=min_samples, metric="precomputed")
    return torch.from_numpy(clustering.fit_predict(compute_jaccard_distance(features, k1, k2)))


def dbscan(distances: np.ndarray, eps: float, min_samples: int) -> torch.Tensor:
    from sklearn.cluster import DBSCAN

    is_far = np.asarray(distances) > np.float32(eps)
    clustering = DBSCAN(eps=0.5, min_samples=min_samples, metric="precomputed")
    return torch.from_numpy(clustering.fit_predict(is_far.astype(np.float32)))


def re_ranking(
    q_g: Any, q_q: Any, g_g: Any, k1: int = 20, k2: int = 6, lambda_value: float = 0.3
) -> np.ndarray:
    jaccard, scaled = jaccard_from_distances(np.block([[q_q, q_g], [q_g.T, g_g]]) ** 2, k1, k2)
    return ((1 - lambda_value) * jaccard + lambda_value * scaled)[: len(q_q), len(q_q) :]


def evaluate_rank(
    distmat: Any, q_pids: Any, g_pids: Any, q_camids: Any, g_camids: Any, max_rank: int = 50
) -> tuple[np.ndarray, float]:
    g_pids, g_camids = np.asarray(g_pids), np.asarray(g_camids)
    curves, precisions = [], []
    for row, pid, camera in zip(np.asarray(distmat), q_pids, q_camids, strict=True):
        order = row.argsort(kind="stable")
        order = order[(g_pids[order] != int(pid)) | (g_camids[order] != int(camera))]
        ranks = 1 + np.flatnonzero(g_pids[order] == int(pid))
        if len(ranks):
            curves.append(np.arange(1, min(max_rank, len(g_pids)) + 1) >= ranks[0])
            precisions.append(np.mean(np.arange(1, len(ranks) + 1) / ranks))
    if not curves:
        raise ValueError("no query has a match in the gallery from another camera")
    return np.mean(curves, axis=0), float(np.mean(precisions))
