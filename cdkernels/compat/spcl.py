"""The Jaccard distance of SpCL (Ge et al., NeurIPS 2020), which Cluster Contrast and many others use."""

from typing import Any

import numpy as np

from cdkernels.retrieval.index import dense_distances
from cdkernels.retrieval.variants import for_clustering

__all__ = ["compute_jaccard_distance"]


def compute_jaccard_distance(
    target_features: Any,
    k1: int = 20,
    k2: int = 6,
    print_flag: bool = True,
    search_option: int = 0,
    use_float16: bool = False,
) -> np.ndarray:
    """Replaces the function of this name in SpCL's `faiss_rerank.py`.

    `cdkernels.pseudo_labels(features, variant="spcl")` gives its clusters without the matrix.

    Args:
        target_features: [N, D], for up to 40,000 rows. The search runs on their device.
        k1, k2: As in `cdkernels.pseudo_labels`.
        print_flag: Show a bar where standard error is a terminal.
        search_option: The authors' choice among exact searches. Every value gives this result.
        use_float16: Round the result to float16.

    Returns:
        A NumPy array [N, N].

    Raises:
        InputError: There are too many rows, or one is zero or not finite.

    Example:
        >>> import torch
        >>> from cdkernels.compat import spcl
        >>> spcl.compute_jaccard_distance(torch.nn.functional.normalize(torch.randn(50, 8)), k1=10).shape
        (50, 50)
    """
    distances = dense_distances(
        target_features, lambda count: for_clustering("spcl", count, k1, k2), print_flag
    )
    return distances.astype(np.float16) if use_float16 else distances
