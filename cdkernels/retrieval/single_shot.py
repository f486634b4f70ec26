"""The single-shot CMC of Xiao et al. (CVPR 2016)."""

from typing import Any

import numpy as np
import torch

from cdkernels._errors import InputError
from cdkernels.retrieval._inputs import as_codes, as_features, check_counts, row_blocks
from cdkernels.retrieval.knn.distances import centre_of, distance_block


def single_shot_cmc(
    probe: Any, gallery: Any, probe_ids: Any, gallery_ids: Any, *, max_rank: int = 20
) -> np.ndarray:
    """The CMC curve when one gallery image is drawn per identity, averaged over every draw.

    That is the limit of the usual 100 random repeats. If a share f_v of identity v's images is nearer
    than the true one, the number of identities ahead has the generating polynomial
    prod_v (1 - f_v + f_v x). Ties go to the lower identity; cameras play no part.

    Args:
        probe, gallery: Features, [P, D] and [G, D].
        probe_ids, gallery_ids: [P] and [G].
        max_rank: The length of the curve, at most the number of identities.

    Returns:
        Fractions, as a NumPy array.

    Raises:
        InputError: A probe's id is not in the gallery, or a feature is not finite.

    Example:
        >>> import cdkernels
        >>> cdkernels.single_shot_cmc([[0.0]], [[1.0], [3.0], [2.0]], ["ann"], ["ann", "ann", "bo"])
        array([0.5, 1. ])
    """
    check_counts(max_rank=max_rank)
    g = as_features("gallery", gallery)
    p = as_features("probe", probe).to(g.device)
    own, ids = map(torch.from_numpy, as_codes("ids", probe_ids, gallery_ids, (len(p), len(g))))
    sizes = ids.bincount(minlength=int(own.max()) + 1)
    if (sizes[own] == 0).any():
        raise InputError(
            f"probe {int((sizes[own] == 0).nonzero()[0])} has no image of its id in the gallery"
        )
    curve, centre = torch.zeros(min(max_rank, len(sizes)), dtype=torch.float64), centre_of(g)
    for rows in row_blocks(len(p), 4 * len(g) * int(sizes[own].max())):
        distances = distance_block(p[rows], g, centre).cpu()
        probes, true_images = (own[rows, None] == ids).nonzero().T
        others, limit = distances[probes].T, distances[probes, true_images]
        identity = ids[true_images]
        nearer = torch.where(ids[:, None] < identity, others <= limit, others < limit)
        shares = (
            g.new_zeros(len(sizes), len(probes), device="cpu")
            .index_add_(0, ids, nearer.float())
            .double()
        )
        shares = (shares / sizes[:, None]).scatter_(0, identity[None], 0)
        ahead = torch.zeros(len(curve), len(probes), dtype=torch.float64)
        ahead[0] = 1
        for share in shares:
            moved = ahead * share
            ahead -= moved
            ahead[1:] += moved[:-1]
        curve += (ahead / sizes[identity]).sum(1)
    return (curve.cumsum(0) / len(p)).numpy()
