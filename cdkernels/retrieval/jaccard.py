"""The k-reciprocal Jaccard distance (Zhong et al., CVPR 2017), and DBSCAN on it."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from cdkernels._errors import InputError
from cdkernels.retrieval._inputs import as_matrix, as_unit_features, check_counts
from cdkernels.retrieval._routines import progress_bar, routines
from cdkernels.retrieval.distances import exact_distances
from cdkernels.retrieval.neighbours import Neighbours, nearest_neighbours

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

MOST_DENSE_ROWS = 40_000  # a 6 GiB matrix


def row_scaled(distances: np.ndarray, largest: np.ndarray, power: int) -> np.ndarray:
    """(distance / its row's largest)^power. A row of zeros stays zero."""
    return (distances / np.where(largest > 0, largest, 1)) ** power


def build_index(
    neighbours: Neighbours,
    k1: int,
    k2: int,
    distances_of: Callable[[np.ndarray, np.ndarray], np.ndarray],
    power: int = 1,
) -> Any:
    """The sparse weights. `distances_of(i, j)` supplies the pairs that the search did not keep."""
    arrays = routines()
    # Python rounds half to even, as the authors' NumPy does.
    values, columns, starts = arrays.expanded_sets(*neighbours[:2], k1, round(k1 / 2))
    rows = np.repeat(np.arange(len(starts) - 1, dtype=np.int32), np.diff(starts))
    unknown = np.isnan(values)
    values[unknown] = distances_of(rows[unknown], columns[unknown])
    scaled = row_scaled(values, neighbours.largest[rows], power)
    return arrays.JaccardIndex(neighbours.rows, k2, scaled, columns, starts)


def index_features(
    x: Tensor, k1: int, k2: int, engine: str, progress: bool, power: int = 1
) -> tuple[Any, np.ndarray]:
    """The sparse weights of some features, and each row's largest squared distance."""
    check_counts(k1=k1, k2=k2)

    def distances_of(*pairs: np.ndarray) -> np.ndarray:
        return exact_distances(x, *(torch.from_numpy(p).to(x.device) for p in pairs)).cpu().numpy()

    with progress_bar("neighbours", progress) as report:
        neighbours = nearest_neighbours(x, max(k1 + 1, k2), engine, report)
    return build_index(neighbours, k1, k2, distances_of, power), neighbours.largest


def check_radius(name: str, value: float) -> None:
    if not 0 <= np.float32(value) < 1:
        raise InputError(
            f"{name}: expected at least 0 and below 1, where all pairs lie, got {value}"
        )


def jaccard_graph(
    features: Any,
    k1: int = 30,
    k2: int = 6,
    max_distance: float = 0.6,
    *,
    engine: str = "native",
    progress: bool = False,
) -> "csr_matrix":
    """The Jaccard distances of at most `max_distance` among features [N, D], zeros included.

    Rows that are not unit length are scaled to it, with a warning. `engine="faiss"` finds the same
    neighbours through faiss, on every GPU that it sees.
    """
    from scipy.sparse import csr_matrix

    check_radius("max_distance", max_distance)
    x = as_unit_features(features)
    index, _ = index_features(x, k1, k2, engine, progress)
    return csr_matrix(index.graph(max_distance), shape=(len(x), len(x)))


def cluster_graph(graph: "csr_matrix", eps: float, min_samples: int) -> np.ndarray:
    """DBSCAN's labels, for an `eps` no larger than the graph's `max_distance`."""
    from sklearn.cluster import DBSCAN

    # DBSCAN needs only who is within eps. Equal distances spare it from sorting every row.
    within = graph.copy()
    within.data = (graph.data <= np.float32(eps)).astype(np.float32)
    within.eliminate_zeros()
    clustering = DBSCAN(eps=1.0, min_samples=min_samples, metric="precomputed")
    return clustering.fit_predict(within).astype(np.int64)


def pseudo_labels(
    features: Any,
    k1: int = 30,
    k2: int = 6,
    eps: float = 0.6,
    min_samples: int = 4,
    *,
    engine: str = "native",
    progress: bool = False,
) -> Tensor:
    """DBSCAN's cluster of each row under the Jaccard distance: int64 on the CPU, -1 for outliers."""
    check_radius("eps", eps)
    check_counts(min_samples=min_samples)
    graph = jaccard_graph(features, k1, k2, eps, engine=engine, progress=progress)
    return torch.from_numpy(cluster_graph(graph, eps, min_samples))


def compute_jaccard_distance(
    target_features: Any,
    k1: int = 20,
    k2: int = 6,
    print_flag: bool = True,
    lambda_value: float = 0,
    source_features: Any = None,
    use_gpu: bool = False,
) -> Tensor:
    """The dense N x N Jaccard distance, float32 on the CPU, for up to 40,000 rows."""
    if lambda_value != 0:
        raise InputError("lambda_value: expected 0; IDM never uses the source-feature term")
    features = as_matrix("features", target_features)
    if len(features) > MOST_DENSE_ROWS:
        raise InputError(
            f"a dense matrix of {len(features)} rows takes {4 * len(features) ** 2 / 2**30:.0f} GiB, "
            f"and the limit is {MOST_DENSE_ROWS} rows; use jaccard_graph or pseudo_labels"
        )
    x = as_unit_features(features.cuda() if use_gpu else features)
    index, _ = index_features(x, k1, k2, "native", print_flag and sys.stderr.isatty())
    return torch.from_numpy(index.dense_rows(0, len(x), 0))
