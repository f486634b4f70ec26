"""Exact nearest neighbours, with each row's largest distance.

Every engine orders rows by the same key, (exact squared distance in float32, index), with the row
itself first. A fast search only proposes candidates, and its error bound proves them enough.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cdkernels._backends import select
from cdkernels._errors import InputError
from cdkernels.retrieval._inputs import row_blocks
from cdkernels.retrieval._routines import Report, routines
from cdkernels.retrieval.distances import block_slack, centre_of, distance_block, exact_distances

ENGINES = ("native", "faiss")


class Neighbours(NamedTuple):
    rows: np.ndarray  # [N, k], int32
    distances: np.ndarray  # [N, k]
    largest: np.ndarray  # [N]


class Proposal(NamedTuple):
    """Near and far candidates for some rows. Every other row lies within [floor, ceiling]."""

    near: Tensor
    floor: Tensor
    far: Tensor
    ceiling: Tensor


# (rows, number of near candidates, number of far ones)
Propose = Callable[[Tensor, int, int], Proposal]


def smallest(distances: Tensor, columns: Tensor, own: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Each row's k first (column, distance) by the key above. Distances are non-negative float32."""
    # The bits of non-negative floats sort as integers do.
    keys = (distances.view(torch.int32).long() << 32 | columns).where(columns != own[:, None], -1)
    order = keys.topk(k, largest=False).indices
    return columns.expand_as(keys).gather(1, order), distances.gather(1, order)


def _tile_proposer(x: Tensor) -> Propose:
    centre = centre_of(x)
    norms = torch.cat([(x[rows] - centre).square_().sum(1) for rows in row_blocks(*x.shape)])
    errors = block_slack(x) * (norms + norms.max()) + 1e-30

    def propose(rows: Tensor, near: int, far: int) -> Proposal:
        block = distance_block(x[rows], x, centre, screening=True)
        low, high = block.topk(near, largest=False), block.topk(far)
        error = errors[rows]
        return Proposal(
            low.indices, low.values[:, -1] - error, high.indices, high.values[:, -1] + error
        )

    return propose


def _faiss_proposer(x: Tensor) -> Propose:
    """For unit rows, whose farthest row is the nearest to their opposite. Uses every visible GPU."""
    try:
        import faiss
    except ImportError as cause:
        raise ImportError('engine="faiss" needs faiss-cpu or faiss-gpu', name="faiss") from cause
    host, flat = x.cpu().numpy(), faiss.IndexFlatL2(x.shape[1])
    flat.add(host)
    on_gpus = faiss.index_cpu_to_all_gpus(flat) if faiss.get_num_gpus() else flat
    # float32 sums, and lengths that may be 1e-5 from 1.
    error = (x.shape[1] + 32) * 2**-22 + 1e-4

    def propose(rows: Tensor, near: int, far: int) -> Proposal:
        index = on_gpus if near <= 2048 else flat  # faiss's limit on a GPU
        queries = host[rows.cpu().numpy()]
        (low, nearest), (opposite, farthest) = (
            index.search(queries, near),
            index.search(-queries, far),
        )
        parts = nearest, low[:, -1] - error, farthest, 4 - opposite[:, -1] + error
        return Proposal(*(torch.from_numpy(part).to(x.device) for part in parts))

    return propose


def _certified(x: Tensor, k: int, propose: Propose, row_cost: int, report: Report) -> Neighbours:
    """Scores the proposals exactly, and asks for more where they might miss a row."""
    count = len(x)
    nearest = x.new_empty(count, k, dtype=torch.int64)
    distances, largest = x.new_empty(count, k), x.new_empty(count)
    pending, width, finished = torch.arange(count, device=x.device), k + 16, 0

    def score(rows: Tensor, columns: Tensor) -> Tensor:
        first = rows.repeat_interleave(columns.shape[1])
        return exact_distances(x, first, columns.flatten()).view_as(columns)

    while len(pending):
        near, far = min(width, count), min(width // 4, count)
        unproven = []
        for block in row_blocks(len(pending), max(row_cost, 16 * near)):
            rows = pending[block]
            proposal = propose(rows, near, far)
            nearest[rows], distances[rows] = smallest(
                score(rows, proposal.near), proposal.near, rows, k
            )
            largest[rows] = score(rows, proposal.far).amax(1)
            proven = (distances[rows, -1] < proposal.floor) | (near == count)
            proven &= (largest[rows] >= proposal.ceiling) | (far == count)
            unproven.append(rows[~proven])
            finished += int(proven.sum())
            report(finished / count)
        pending, width = torch.cat(unproven), 4 * width
    return Neighbours(*(part.cpu().numpy() for part in (nearest.int(), distances, largest)))


def nearest_neighbours(x: Tensor, k: int, engine: str, report: Report) -> Neighbours:
    if engine not in ENGINES:
        raise InputError(f"engine: expected {' or '.join(map(repr, ENGINES))}, got {engine!r}")
    k = min(k, len(x))
    if engine == "faiss":
        return _certified(x, k, _faiss_proposer(x), 4 * x.shape[1], report)
    if select(x) == "cpu":
        return Neighbours(
            *routines().nearest_neighbours(x.numpy(), centre_of(x).numpy(), k, report)
        )
    return _certified(x, k, _tile_proposer(x), len(x), report)
