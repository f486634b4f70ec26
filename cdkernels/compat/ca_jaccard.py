"""CA-Jaccard (Chen et al., CVPR 2024) under its authors' signatures.

`args` is any object with their options as attributes: `k1` and `k2`, the switch `ckrnns` with `k1_intra`
and `k1_inter`, and the switch `clqe` with `k2_intra` and `k2_inter`.
"""

from typing import Any

import numpy as np

from cdkernels._errors import InputError
from cdkernels.retrieval.index import dense_distances
from cdkernels.retrieval.reranking import reranked_matrix
from cdkernels.retrieval.variants import Definition, camera_aware

__all__ = ["compute_jaccard_distance", "re_ranking"]


def _definition(args: Any, cameras: Any, count: int, power: int, warms_up: bool) -> Definition:
    try:
        ckrnns = (args.k1_intra, args.k1_inter) if args.ckrnns else None
        clqe = ((3, 3) if warms_up else (args.k2_intra, args.k2_inter)) if args.clqe else None
        k1, k2 = args.k1, args.k2
    except AttributeError as error:
        raise InputError(
            f"args: expected the authors' options, but it has no {error.name}"
        ) from error
    return camera_aware(cameras, count, k1, k2, ckrnns, clqe, power)


def compute_jaccard_distance(
    features: Any = None, cam_labels: Any = None, epoch: int | None = None, args: Any = None
) -> np.ndarray:
    """The camera-aware Jaccard distance for clustering, as a dense matrix.

    `cdkernels.pseudo_labels(features, variant="camera", cameras=...)` needs no matrix.

    Args:
        features: [N, D], for up to 40,000 rows.
        cam_labels: [N].
        epoch: In epoch 0, `k2_intra` and `k2_inter` are 3, as the authors' warm-up has it.
        args: The options; see the module.

    Returns:
        A float32 NumPy array [N, N].

    Raises:
        InputError: There are too many rows, one is zero or not finite, or an option is missing.

    Example:
        >>> import torch
        >>> from cdkernels.compat import ca_jaccard
        >>> from argparse import Namespace
        >>> args = Namespace(k1=30, k2=6, ckrnns=True, k1_intra=5, k1_inter=20, clqe=False)
        >>> features = torch.nn.functional.normalize(torch.randn(50, 8))
        >>> ca_jaccard.compute_jaccard_distance(features, torch.arange(50) % 3, args=args).shape
        (50, 50)
    """
    return dense_distances(
        features, lambda count: _definition(args, cam_labels, count, 0, epoch == 0), progress=True
    )


def re_ranking(
    q_g_dist: Any, q_q_dist: Any, g_g_dist: Any, cids: Any, args: Any, lambda_value: float = 0.3
) -> np.ndarray:
    """Camera-aware re-ranking. `cdkernels.evaluate_retrieval(..., rerank="camera")` needs no matrix.

    Args:
        q_g_dist, q_q_dist, g_g_dist: Squared distances, [Q, G], [Q, Q] and [G, G].
        cids: [Q + G] cameras, the queries' first.
        args: The options; see the module.
        lambda_value: The weight of the original distance.

    Returns:
        A float32 NumPy array [Q, G].

    Raises:
        InputError: The shapes do not fit, a distance is not finite, or an option is missing.

    Example:
        >>> import torch
        >>> from cdkernels.compat import ca_jaccard
        >>> from argparse import Namespace
        >>> args = Namespace(k1=30, k2=6, ckrnns=False, clqe=True, k2_intra=3, k2_inter=3)
        >>> query, gallery = torch.randn(5, 8), torch.randn(40, 8)
        >>> pairs = (query, gallery), (query, query), (gallery, gallery)
        >>> distances = [torch.cdist(a, b) ** 2 for a, b in pairs]
        >>> ca_jaccard.re_ranking(*distances, torch.arange(45) % 3, args).shape
        (5, 40)
    """
    return reranked_matrix(
        (q_g_dist, q_q_dist, g_g_dist),
        lambda count: _definition(args, cids, count, 2, warms_up=False),
        lambda_value,
    )
