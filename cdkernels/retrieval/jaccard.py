"""Pseudo-labels: the k-reciprocal Jaccard distance, and DBSCAN on it."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from cdkernels._errors import InputError
from cdkernels.retrieval._inputs import check_counts
from cdkernels.retrieval.index import dense_distances, neighbourhoods
from cdkernels.retrieval.knn.rows import as_unit_rows
from cdkernels.retrieval.knn.sharing import WorkSplit
from cdkernels.retrieval.variants import for_clustering

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix


def check_radius(name: str, value: float) -> None:
    if isinstance(value, str) or not 0 <= np.float32(value) < 1:
        raise InputError(
            f"{name}: expected a number of at least 0 and below 1, where all pairs lie, got {value!s}"
        )


def jaccard_graph(
    features: Any,
    k1: int = 30,
    k2: int = 6,
    max_distance: float = 0.6,
    *,
    engine: str = "native",
    progress: bool = False,
    variant: str = "idm",
    cameras: Any = None,
    k1_intra: int = 5,
    k1_inter: int = 20,
    k2_intra: int = 2,
    k2_inter: int = 4,
    group: Any = None,
) -> "csr_matrix":
    """The Jaccard distances of at most `max_distance`, as a sparse matrix that stores its zeros.

    Each row i gets weights V[i] on its reciprocal neighbours, averaged over its nearest rows. Then

        s = sum over l of min(V[i, l], V[j, l]),    distance = 1 - s / (2 - s)

    Args:
        max_distance: At least 0 and below 1. The other arguments are those of `pseudo_labels`.

    Returns:
        A SciPy CSR matrix [N, N] of float32, which is symmetric.

    Raises:
        InputError: As `pseudo_labels` does, and for over 16,384 identical rows, whose pairs would
            all be stored.

    Example:
        >>> import torch, cdkernels
        >>> features = torch.nn.functional.normalize(torch.randn(100, 16))
        >>> cdkernels.jaccard_graph(features, variant="spcl").shape
        (100, 100)
    """
    from scipy.sparse import csr_matrix

    check_radius("max_distance", max_distance)
    rows, by_camera = as_unit_rows(features), ((k1_intra, k1_inter), (k2_intra, k2_inter))
    definition = for_clustering(variant, len(rows), k1, k2, cameras, *by_camera)
    found = neighbourhoods(rows, definition, engine, WorkSplit(group), progress)
    return csr_matrix(found.graph(max_distance), shape=(len(rows), len(rows)))


def pseudo_labels(
    features: Any,
    k1: int = 30,
    k2: int = 6,
    eps: float = 0.6,
    min_samples: int = 4,
    *,
    engine: str = "native",
    progress: bool = False,
    variant: str = "idm",
    cameras: Any = None,
    k1_intra: int = 5,
    k1_inter: int = 20,
    k2_intra: int = 2,
    k2_inter: int = 4,
    group: Any = None,
) -> Tensor:
    """DBSCAN's cluster of each row under the k-reciprocal Jaccard distance, in linear memory.

    Args:
        features: [N, D], as a tensor on any device, an array, a memory-mapped array or a list. Rows
            that are not of unit length are scaled to it, with a warning.
        k1: The neighbours from which a row's reciprocal set is made.
        k2: The neighbours over which its weights are averaged.
        eps: DBSCAN's radius, at least 0 and below 1.
        min_samples: The rows within `eps`, itself included, that make a row a core of a cluster.
        engine: "native" and "faiss" find the same, exact neighbours; "faiss" uses every GPU that it
            sees. "approximate" is faster for 100,000 rows and more. It prints the recall that it
            measured to standard error, and warns if that is below 80%.
        progress: Show a bar on standard error.
        variant: "idm", "spcl" for SpCL's and Cluster Contrast's distance, or "camera" for CA-Jaccard.
        cameras: [N] numbers or names. Only "camera" uses them.
        k1_intra, k1_inter: For "camera", in the place of `k1`: within and across cameras.
        k2_intra, k2_inter: For "camera", in the place of `k2`.
        group: A `torch.distributed` group. Its processes call with the same arguments, share the
            search, and each get the result of a single process.

    Returns:
        [N] int64 on the CPU. Clusters are numbered from 0, and an outlier is -1.

    Raises:
        InputError: A row is zero or not finite, or an option is out of range.

    Example:
        >>> import torch, cdkernels
        >>> people = torch.eye(16)[:3].repeat_interleave(20, 0)
        >>> features = torch.nn.functional.normalize(people + 0.02 * torch.randn(60, 16))
        >>> cdkernels.pseudo_labels(features, k1=15).bincount()
        tensor([20, 20, 20])
    """
    check_radius("eps", eps)
    check_counts(min_samples=min_samples)
    rows, by_camera = as_unit_rows(features), ((k1_intra, k1_inter), (k2_intra, k2_inter))
    definition = for_clustering(variant, len(rows), k1, k2, cameras, *by_camera)
    found = neighbourhoods(rows, definition, engine, WorkSplit(group), progress)
    return torch.from_numpy(found.clusters([eps], min_samples)[0])


def compute_jaccard_distance(
    target_features: Any,
    k1: int = 20,
    k2: int = 6,
    print_flag: bool = True,
    lambda_value: float = 0,
    source_features: Any = None,
    use_gpu: bool = False,
) -> Tensor:
    """IDM's Jaccard distance as a dense matrix, under its authors' signature.

    SpCL's function has the same name and other values: that is in `cdkernels.compat.spcl`.

    Args:
        target_features: [N, D], for up to 40,000 rows.
        k1, k2: As in `pseudo_labels`.
        print_flag: Show a bar where standard error is a terminal.
        lambda_value: Must be 0, as it always is in IDM. `source_features` then has no effect.
        use_gpu: Search for neighbours on the GPU.

    Returns:
        [N, N] float32 on the CPU.

    Raises:
        InputError: There are too many rows, or one is zero or not finite.

    Example:
        >>> import torch, cdkernels
        >>> features = torch.nn.functional.normalize(torch.randn(100, 16))
        >>> cdkernels.compute_jaccard_distance(features).shape
        torch.Size([100, 100])
    """
    if lambda_value != 0:
        raise InputError("lambda_value: expected 0; IDM never uses the source-feature term")
    distances = dense_distances(
        target_features, lambda count: for_clustering("idm", count, k1, k2), print_flag, use_gpu
    )
    return torch.from_numpy(distances)
