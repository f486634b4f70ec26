"""Approximate neighbours, for more rows than an exact search has time for.

Spherical k-means about the features' centre gives some thousands of directions. Each row joins the
cells of its nearest few, and only rows that share a cell are compared. Then each of some rows makes
a cell of its own neighbours, which finds neighbours' neighbours. Every distance that is kept is exact.
"""

import functools
import math
import warnings

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from cdkernels._console import say
from cdkernels.ops._tensors import without_autocast
from cdkernels.retrieval._inputs import BLOCK_ELEMENTS, row_blocks
from cdkernels.retrieval._routines import Report, routines
from cdkernels.retrieval.knn import certified
from cdkernels.retrieval.knn.cells import Cells, is_compiled, search_cells
from cdkernels.retrieval.knn.distances import centre_of
from cdkernels.retrieval.knn.lists import NO_KEY, Lists, NeighbourCounts, columns_of, distances_of
from cdkernels.retrieval.knn.rows import Rows
from cdkernels.retrieval.knn.sharing import WorkSplit

# With C cells and M of them per row, assignment scores N C pairs and the cells N^2 M^2 / 2C. That is
# least at C = M sqrt(N / 2).
CELLS_PER_ROW = 12
CELL_FACTOR = 0.7  # fewer and larger cells than that find more neighbours
LEAST_ROWS = 20_000  # below this, the exact search is as fast
LARGEST_CELL = 3  # times the mean; a fuller one is cut up
TRAINING_ROWS_PER_CELL, TRAINING_ROUNDS = 16, 4
BALANCING_ROUNDS, BALANCING_RATE = 3, 0.1
JOIN_STRIDE = 2  # neighbourhoods overlap, so only every second is searched
SAMPLE_ROWS, LOW_RECALL = 256, 0.8


def _nearest_directions(
    rows: Rows, centre: Tensor, members: np.ndarray, directions: Tensor, n: int, split: WorkSplit
) -> tuple[Tensor, Tensor]:
    """Each member's n nearest directions, and its lowest product with any. Both are on the host."""
    nearest = torch.zeros(len(members), n, dtype=torch.int32)
    lowest, own = torch.zeros(len(members), dtype=torch.float32), split.share(len(members))
    if is_compiled(rows):
        arguments = centre.numpy(), members[own], directions.numpy(), n
        found = routines().nearest_directions(*rows.on_host(), *arguments)
        nearest[own], lowest[own] = map(torch.from_numpy, found)
    else:  # a product's rounding depends on its block, so the blocks are not cut
        blocks = list(row_blocks(len(members), max(len(directions), rows.width)))
        for block in blocks[split.share(len(blocks))]:
            with without_autocast(centre):
                products = (rows[torch.from_numpy(members[block])] - centre) @ directions.T
            nearest[block], lowest[block] = products.topk(n).indices.cpu(), products.amin(1).cpu()
    return split.reduced(nearest), split.reduced(lowest)


def _directions(
    rows: Rows, centre: Tensor, members: np.ndarray, rng: np.random.Generator, split: WorkSplit
) -> Tensor:
    count = round(CELL_FACTOR * CELLS_PER_ROW * math.sqrt(len(members) / 2))
    sample = rng.permutation(members)[: count * TRAINING_ROWS_PER_CELL]
    directions = normalize(rows[torch.from_numpy(sample[:count])] - centre)
    for _ in range(TRAINING_ROUNDS):
        nearest = _nearest_directions(rows, centre, sample, directions, 1, split)[0][:, 0]
        # A direction that no row chose stays. The sums are made on the host, where they repeat exactly.
        sums = 1e-3 * directions.cpu()
        for block in row_blocks(len(sample), 4 * rows.width):
            offsets = rows[torch.from_numpy(sample[block])] - centre
            sums.index_add_(0, nearest[block], offsets.cpu())
        directions = split.from_first(normalize(sums)).to(rows.device)
    # Directions near the features' main axes are many rows' second choice, and their cells' pairs would
    # double the work. A shorter direction wins fewer rows.
    per_row = min(CELLS_PER_ROW, len(directions))
    for _ in range(BALANCING_ROUNDS):
        nearest = _nearest_directions(rows, centre, sample, directions, per_row, split)[0]
        sizes = nearest.flatten().bincount(minlength=len(directions)) + float(per_row)
        directions *= (sizes.mean() / sizes).pow(BALANCING_RATE).to(rows.device)[:, None]
    return directions


def _cells_of(members: np.ndarray, nearest: np.ndarray) -> Cells:
    """Within a cell, the rows that chose it first come first, and so stay together if it is cut."""
    choices = nearest.T.ravel()
    order = choices.astype(np.min_scalar_type(choices.max())).argsort(kind="stable")
    sizes = np.bincount(choices)
    ends, most = sizes.cumsum(), math.ceil(LARGEST_CELL * sizes.mean())
    starts = [np.arange(end - size, end, most) for end, size in zip(ends, sizes, strict=True)]
    return Cells(members[order % len(members)], np.concatenate([*starts, ends[-1:]]))


def _neighbourhoods(members: np.ndarray, lists: Lists) -> Cells:
    own = torch.from_numpy(members[::JOIN_STRIDE].copy()).long()
    keys = torch.cat([own[:, None], *(keys[own].cpu() for keys in lists.keys)], 1)
    sizes = (keys != NO_KEY).sum(1).numpy()
    return Cells(columns_of(keys[keys != NO_KEY]).numpy(), np.append(0, sizes.cumsum()))


def _short_of_neighbours(members: np.ndarray, lists: Lists) -> np.ndarray:
    """The members whose lists hold fewer rows than there are to find."""
    cameras = np.zeros(len(members), int) if lists.cameras is None else lists.cameras[members]
    alike, is_short = np.bincount(cameras)[cameras], np.zeros(len(members), bool)
    for keys, there in zip(lists.keys, (alike - 1, len(members) - alike), strict=True):
        held = (keys != NO_KEY).sum(1).cpu().numpy()[members]
        is_short |= held < np.minimum(there, keys.shape[1])
    return members[is_short]


def _report_recall(got: Tensor, want: Tensor) -> None:
    """Each is some rows' keys."""
    is_found = (want[:, :, None] == got[:, None]).any(2)[want != NO_KEY]
    recall = float(is_found.float().mean()) if len(is_found) else 1.0
    say(f"approximate neighbours: recall {recall:.1%} on a sample of {len(want)} rows")
    if recall < LOW_RECALL:
        warnings.warn(
            f"the approximate engine's recall is only {recall:.1%}, so its clusters may differ from "
            "the exact ones; the native engine is exact",
            stacklevel=6,
        )


def search(
    rows: Rows, members: np.ndarray, wanted: NeighbourCounts, split: WorkSplit, report: Report
) -> Lists:
    rng, centre = np.random.default_rng(0), centre_of(rows)
    directions = _directions(rows, centre, members, rng, split)
    per_row = min(CELLS_PER_ROW, len(directions))
    nearest, lowest = _nearest_directions(rows, centre, members, directions, per_row, split)
    lists = Lists.empty(len(rows), wanted._replace(largest=False), rows.device)
    cells = _cells_of(members, nearest.numpy())
    search_cells(rows, centre, cells, lists, split, lambda done: report(0.3 + 0.5 * done))
    cells = _neighbourhoods(members, lists)
    search_cells(rows, centre, cells, lists, split, lambda done: report(0.8 + 0.2 * done))

    search_exactly = functools.partial(certified.search, most_values=BLOCK_ELEMENTS // 4)
    if len(short := _short_of_neighbours(members, lists)):
        search_exactly(rows, short[split.share(len(short))], members, lists)
        split.merge(lists)
    places = rng.permutation(len(members))[:SAMPLE_ROWS]
    exact, sample = Lists.empty(len(rows), wanted, rows.device), members[places]
    search_exactly(rows, sample, members, exact)
    _report_recall(*(torch.cat([keys[sample] for keys in both.keys], 1) for both in (lists, exact)))

    lists = lists.cpu()
    if exact.largest is not None:
        # The distance to the farthest row follows the lowest product closely. The sample gives the line.
        terms = torch.stack([lowest, torch.ones_like(lowest)], 1).double().numpy()
        line = np.linalg.lstsq(terms[places], exact.largest[sample].cpu().numpy(), rcond=None)[0]
        lists.largest = torch.zeros(len(rows), dtype=torch.float32)
        lists.largest[members] = torch.from_numpy(terms @ line).float()
        lists.largest.clamp_(min=distances_of(lists.same_camera[:, -1]).nan_to_num())
    return lists
