"""Squared Euclidean distances, a block of rows at a time, on any back end."""

import numpy as np
import torch
from torch import Tensor

from cdkernels._backends import select
from cdkernels.retrieval._inputs import row_blocks
from cdkernels.retrieval._routines import routines


def centre_of(x: Tensor) -> Tensor:
    """An origin near the rows' mean, about which the expanded square does not cancel.

    It lies on a power-of-two grid as coarse as the rows' spread, so that features on a lattice
    keep their exact ties.
    """
    sample = x[:: max(1, len(x) // 1024)].cpu().numpy().astype(np.float64)
    spread = np.sqrt(sample.var(0).mean())
    grid = 2.0 ** np.floor(np.log2(max(spread, 1e-30)))
    return torch.from_numpy((sample.mean(0) / grid).round() * grid).to(x)


def distance_block(
    queries: Tensor, gallery: Tensor, centre: Tensor, screening: bool = False
) -> Tensor:
    """All squared distances, float32. With `screening` they need only meet `block_slack`."""
    backend = select(gallery)
    if backend == "cpu":
        block = routines().distance_block(queries.numpy(), gallery.numpy(), centre.numpy())
        return torch.from_numpy(block)
    if backend == "triton":
        from cdkernels.retrieval import _triton

        with torch.cuda.device_of(gallery):
            return _triton.distance_block(queries, gallery, centre, screening)
    # In float64 the order of a library's sums does not reach the float32 result.
    out, a = torch.empty(len(queries), len(gallery)), queries.cpu().double() - centre.cpu()
    for rows in row_blocks(len(gallery), 8 * max(a.shape)):
        b = gallery[rows].cpu().double() - centre.cpu()
        out[:, rows] = torch.addmm(a.square().sum(1)[:, None] + b.square().sum(1), a, b.T, alpha=-2)
    return out.to(gallery.device)


def block_slack(x: Tensor) -> float:
    """A screened distance's largest error over the sum of its rows' squared norms about the centre."""
    if select(x) != "triton":
        return (x.shape[1] + 32) * 2**-23
    from cdkernels.ops._triton_distance import screening_slack

    return screening_slack(x.shape[1])


def exact_distances(x: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """|x[first] - x[second]|^2, summed in float64 and rounded once, so alike on every device."""
    out = x.new_full(first.shape, torch.nan)
    if x.is_cuda:
        for pairs in row_blocks(len(out), 4 * x.shape[1]):
            out[pairs] = (x[first[pairs]].double() - x[second[pairs]]).square_().sum(1)
        return out
    out = out.cpu()
    pairs_on_host = (rows.int().cpu().numpy() for rows in (first, second))
    routines().fill_pair_distances(x.cpu().numpy(), *pairs_on_host, out.numpy())
    return out.to(x.device)
