"""Improves neighbour lists by the pairs of rows that share a cell: in C++, or in batches on any device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cdkernels._backends import select
from cdkernels.ops._tensors import without_autocast
from cdkernels.retrieval._inputs import row_blocks
from cdkernels.retrieval._routines import Report, routines
from cdkernels.retrieval.knn.distances import exact_distances
from cdkernels.retrieval.knn.lists import NO_KEY, Lists, distances_of, keys_of, kinds_of_pairs
from cdkernels.retrieval.knn.rows import Rows
from cdkernels.retrieval.knn.sharing import WorkSplit

SPARE = 8  # candidates beyond a list's length, for those that the batched products misorder
ROUNDING = 2**-8  # of a product in TF32, which a user may have switched on


class Cells(NamedTuple):
    """Cell c holds members[starts[c] : starts[c + 1]]."""

    members: np.ndarray  # int32
    starts: np.ndarray  # int64


def is_compiled(rows: Rows) -> bool:
    return select(rows.data, dtype=torch.float32) == "cpu"


def _insert(keys: Tensor, owners: Tensor, new: Tensor) -> None:
    """Merges each new key into its owner's list."""
    touched, k = owners.unique(), keys.shape[1]
    values, order = torch.cat([keys[touched].flatten(), new]).sort()
    owners, by_owner = torch.cat([touched.repeat_interleave(k), owners])[order].sort(stable=True)
    values = values[by_owner]
    is_repeated = (values == values.roll(1)) & (owners == owners.roll(1))
    is_repeated[:1] = False
    owners, values = owners[~is_repeated], values[~is_repeated]
    ranks = torch.arange(len(owners), device=keys.device) - torch.searchsorted(owners, owners)
    keys[owners[ranks < k], ranks[ranks < k]] = values[ranks < k]


def _search_batch(
    rows: Rows, centre: Tensor, members: Tensor, cameras: Tensor | None, lists: Lists
) -> None:
    """`members` is [cells, size], padded with -1."""
    x, is_member = rows[members.clamp(min=0)] - centre, members >= 0
    norms = x.square().sum(2, keepdim=True)
    with without_autocast(x):
        estimates = torch.baddbmm(norms + norms.mT, x, x.mT, alpha=-2)
    is_pair = is_member[:, :, None] & is_member[:, None]
    kinds = kinds_of_pairs(members[:, :, None], members[:, None], cameras)
    for keys, is_kind in zip(lists.keys, kinds, strict=False):
        if keys.shape[1] == 0:
            continue
        count = min(keys.shape[1] + SPARE, members.shape[1])
        near = estimates.where(is_pair & is_kind, torch.inf).topk(count, largest=False)
        worst = keys[members, -1:]
        limits = distances_of(worst).where(worst != NO_KEY, 8.0) + ROUNDING * norms.amax(1, True)
        cell, place, rank = (near.values <= limits).nonzero().unbind(1)
        first, second = members[cell, place], members[cell, near.indices[cell, place, rank]]
        _insert(keys, first, keys_of(exact_distances(rows, first, second), second))


def _search_in_batches(
    rows: Rows, centre: Tensor, cells: Cells, lists: Lists, split: WorkSplit, report: Report
) -> None:
    """Cells of like size go together. The batches are the same for any number of processes."""
    cameras = None if lists.cameras is None else torch.from_numpy(lists.cameras).to(rows.device)
    sizes = np.diff(cells.starts)
    waiting, turn = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes > 1)], 0
    while len(waiting):
        size = sizes[waiting[0]]
        block = next(row_blocks(len(waiting), 2 * size * max(size, rows.width)))
        batch, waiting, turn = waiting[block], waiting[block.stop :], turn + 1
        if turn % split.size != split.rank:
            continue
        places = cells.starts[batch, None] + np.arange(size)
        is_member = places < cells.starts[batch + 1, None]
        members = np.where(is_member, cells.members.take(places, mode="clip"), -1)
        _search_batch(
            rows, centre, torch.from_numpy(members).to(rows.device).long(), cameras, lists
        )
        report(1 - len(waiting) / len(sizes))


def search_cells(
    rows: Rows, centre: Tensor, cells: Cells, lists: Lists, split: WorkSplit, report: Report
) -> None:
    if is_compiled(rows):
        largest = None if lists.largest is None else lists.largest.numpy()
        routines().search_cells(
            *rows.on_host(), centre.numpy(), *cells, split.rank, split.size, lists.cameras,
            lists.same_camera.numpy(), lists.other_cameras.numpy(), largest, report,
        )  # fmt: skip
    else:
        _search_in_batches(rows, centre, cells, lists, split, report)
    split.merge(lists)
