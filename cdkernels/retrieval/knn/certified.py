"""Exact neighbours from a fast search, whose error bound proves that its candidates are enough.

The search is the distance kernel of any back end, or faiss.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cdkernels.retrieval._inputs import row_blocks
from cdkernels.retrieval._routines import Report
from cdkernels.retrieval.knn.distances import (
    block_slack,
    centre_of,
    distance_block,
    exact_distances,
)
from cdkernels.retrieval.knn.lists import (
    NO_KEY,
    Lists,
    NeighbourCounts,
    distances_of,
    keys_of,
    merged,
    smallest,
)
from cdkernels.retrieval.knn.rows import Rows


class Proposal(NamedTuple):
    """Near and far candidates for some queries. Every other row lies within [floor, ceiling]."""

    near: Tensor
    floor: Tensor
    far: Tensor
    ceiling: Tensor


# (queries, number of near candidates, number of far ones)
Propose = Callable[[Tensor, int, int], Proposal]


def tile_proposer(gallery: Tensor) -> Propose:
    centre = centre_of(gallery)

    def errors(x: Tensor) -> Tensor:
        """A screened distance is off by at most the sum of this for its two rows."""
        norms = torch.cat([(x[rows] - centre).square_().sum(1) for rows in row_blocks(*x.shape)])
        return (block_slack(x) + 2**-21) * norms + 1e-30

    of_gallery = errors(gallery)

    def propose(queries: Tensor, near: int, far: int) -> Proposal:
        block, own = distance_block(queries, gallery, centre, screening=True), errors(queries)
        high = (block + of_gallery).topk(far) if far else None
        low = block.sub_(of_gallery).topk(near, largest=False)
        farthest = (low.indices[:, :0], own) if high is None else (high[1], high[0][:, -1] + own)
        return Proposal(low.indices, low.values[:, -1] - own, *farthest)

    return propose


def faiss_proposer(gallery: Tensor) -> Propose:
    """For unit rows, whose farthest row is the nearest to their opposite. Uses every visible GPU."""
    try:
        import faiss
    except ImportError as cause:
        raise ImportError('engine="faiss" needs faiss-cpu or faiss-gpu', name="faiss") from cause
    flat = faiss.IndexFlatL2(gallery.shape[1])
    flat.add(gallery.cpu().numpy())
    on_gpus = faiss.index_cpu_to_all_gpus(flat) if faiss.get_num_gpus() else flat
    # float32 sums, and lengths that may be 1e-5 from 1.
    error = (gallery.shape[1] + 32) * 2**-22 + 1e-4

    def propose(queries: Tensor, near: int, far: int) -> Proposal:
        index, host = on_gpus if near <= 2048 else flat, queries.cpu().numpy()  # a GPU's limit
        low, nearest = index.search(host, near)
        opposite, farthest = index.search(-host, far) if far else (low, nearest[:, :0])
        parts = nearest, low[:, -1] - error, farthest, 4 - opposite[:, -1] + error
        return Proposal(*(torch.from_numpy(part).to(gallery.device) for part in parts))

    return propose


class _Search(NamedTuple):
    rows: Rows
    proposer: Callable[[Tensor], Propose]
    most_values: int  # of a piece of the gallery
    advance: Callable[[int], object]  # is called with the number of pairs that were just finished

    def _score(self, queries: Tensor, columns: Tensor) -> Tensor:
        first = queries.repeat_interleave(columns.shape[1])
        return exact_distances(self.rows, first, columns.flatten()).view_as(columns)

    def _within(self, queries: Tensor, gallery: Tensor, k: int, with_largest: bool) -> Lists:
        """Scores the proposals exactly, and asks for more where they might miss a row."""
        found = Lists.empty(len(queries), NeighbourCounts(k, largest=True), queries.device)
        count = len(gallery)
        assert found.largest is not None
        propose = self.proposer(self.rows[slice(None) if count == len(self.rows) else gallery])
        pending, width = torch.arange(len(queries), device=queries.device), k + 17
        while len(pending):
            near, far, unproven = min(width, count), min(width // 4, count) * with_largest, []
            row_cost = count if self.proposer is tile_proposer else 4 * self.rows.width
            for block in row_blocks(len(pending), max(row_cost, 16 * near)):
                places, asked = pending[block], queries[pending[block]]
                proposal = propose(self.rows[asked], near, far)
                columns = gallery[proposal.near]
                keys = keys_of(self._score(asked, columns), columns)
                found.same_camera[places] = best = smallest(
                    keys.where(columns != asked[:, None], NO_KEY), k
                )
                proven = (distances_of(best[:, -1:]) < proposal.floor[:, None]).all(1)
                proven |= near == count
                if far:
                    found.largest[places] = self._score(asked, gallery[proposal.far]).amax(1)
                    proven &= (found.largest[places] >= proposal.ceiling) | (far == count)
                unproven.append(places[~proven])
                self.advance(int(proven.sum()) * count)
            pending, width = torch.cat(unproven), 4 * width
        return found

    def improve(
        self, keys: Tensor, largest: Tensor | None, queries: Tensor, gallery: Tensor
    ) -> None:
        step = max(1, self.most_values // self.rows.width)
        for piece in gallery.split(step) if len(queries) and len(gallery) else ():
            found = self._within(queries, piece, keys.shape[1], largest is not None)
            keys[queries] = merged(keys[queries], found.same_camera)
            if largest is not None and found.largest is not None:
                largest[queries] = largest[queries].maximum(found.largest)


def search(
    rows: Rows,
    queries: np.ndarray,
    gallery: np.ndarray,
    lists: Lists,
    proposer: Callable[[Tensor], Propose] = tile_proposer,
    report: Report = float,
    most_values: int = 2**62,
) -> None:
    """Gives the queries their exact lists among the gallery's rows, which it reads in pieces."""
    done = 0

    def advance(pairs: int) -> None:
        nonlocal done
        done += pairs
        report(done / (len(queries) * len(gallery)))

    def on_device(indices: np.ndarray) -> Tensor:
        return torch.from_numpy(indices).to(rows.device, torch.int64)

    task = _Search(rows, proposer, most_values, advance)
    cameras = np.zeros(len(rows), np.int32) if lists.cameras is None else lists.cameras
    for camera in np.unique(cameras[queries]):
        own, is_same = on_device(queries[cameras[queries] == camera]), cameras[gallery] == camera
        for keys, among in zip(lists.keys, (is_same, ~is_same), strict=True):
            task.improve(keys, lists.largest, own, on_device(gallery[among]))
