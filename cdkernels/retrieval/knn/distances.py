"""Squared Euclidean distances, a block of rows at a time, on any back end."""

import numpy as np
import torch
from torch import Tensor

from cdkernels._backends import select
from cdkernels.ops._first_use import check_on_first_use
from cdkernels.retrieval._inputs import row_blocks
from cdkernels.retrieval._routines import routines
from cdkernels.retrieval.knn.rows import Rows


def centre_of(x: Tensor | Rows) -> Tensor:
    """An origin among the rows, about which the expanded square does not cancel.

    It is made of medians, so a few corrupt values do not move it. It lies on a power-of-two grid as
    coarse as the rows' spread, so that features on a lattice keep their exact ties.
    """
    sample = x[:: max(1, len(x) // 128)].cpu().double()
    middle = sample.median(0).values
    spread = float((sample - middle).square().mean(1).median().sqrt())
    grid = 2.0 ** np.floor(np.log2(max(spread, 1e-30)))
    return ((middle / grid).round() * grid).to(x.device, torch.float32)


def _triton_block(queries: Tensor, gallery: Tensor, centre: Tensor, screening: bool) -> Tensor:
    from cdkernels.retrieval.knn import _triton

    with torch.cuda.device_of(gallery):
        return _triton.distance_block(queries, gallery, centre, screening)


def _compare_blocks(backend: str, device: torch.device, dtype: torch.dtype) -> list[str]:
    """Both kinds of Triton block, each against the error that it is allowed."""
    from cdkernels.ops._triton.distance import screening_slack

    x = torch.randn(70, 48, generator=torch.Generator().manual_seed(0), dtype=dtype)
    exact, norms = torch.cdist(x.double(), x.double()).square(), x.square().sum(1)
    on_device, origin = x.to(device), torch.zeros(48, dtype=dtype, device=device)
    problems = []
    for screening, slack in ((False, 2e-5), (True, screening_slack(48))):
        error = (_triton_block(on_device, on_device, origin, screening).cpu() - exact).abs()
        if not (error <= slack * (norms[:, None] + norms)).all():
            problems.append(f"distances with screening={screening}: error {error.max():.3g}")
    return problems


def distance_block(
    queries: Tensor, gallery: Tensor, centre: Tensor, screening: bool = False
) -> Tensor:
    """All squared distances, float32. With `screening` they need only meet `block_slack`."""
    backend = select(gallery)
    if backend == "cpu":
        block = routines().distance_block(queries.numpy(), gallery.numpy(), centre.numpy())
        return torch.from_numpy(block)
    if backend == "triton":
        check_on_first_use("retrieval", backend, gallery.device, torch.float32, _compare_blocks)
        return _triton_block(queries, gallery, centre, screening)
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
    from cdkernels.ops._triton.distance import screening_slack

    return screening_slack(x.shape[1])


def exact_distances(x: Rows, first: Tensor, second: Tensor) -> Tensor:
    """|x[first] - x[second]|^2, summed in float64 and rounded once, so alike on every device."""
    if x.data.is_cuda:
        out = torch.empty(len(first), dtype=torch.float32, device=x.device)
        for pairs in row_blocks(len(out), 4 * x.width):
            out[pairs] = (x[first[pairs]].double() - x[second[pairs]]).square_().sum(1)
        return out
    distances = np.full(len(first), np.nan, np.float32)
    pairs_on_host = (rows.int().cpu().numpy() for rows in (first, second))
    routines().fill_pair_distances(*x.on_host(), *pairs_on_host, distances)
    return torch.from_numpy(distances).to(x.device)
