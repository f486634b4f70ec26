"""Nearest neighbours by any engine. The exact ones give the same keys on every back end."""

import numpy as np
import torch

from cdkernels._console import say
from cdkernels._errors import InputError
from cdkernels.retrieval._routines import Report
from cdkernels.retrieval.knn import approximate, certified
from cdkernels.retrieval.knn.cells import Cells, is_compiled, search_cells
from cdkernels.retrieval.knn.distances import centre_of
from cdkernels.retrieval.knn.lists import Lists, NeighbourCounts
from cdkernels.retrieval.knn.rows import Rows, identical_rows
from cdkernels.retrieval.knn.sharing import WorkSplit

ENGINES = ("native", "faiss", "approximate")


def nearest_neighbours(
    rows: Rows, wanted: NeighbourCounts, engine: str, split: WorkSplit, report: Report
) -> tuple[Lists, list[np.ndarray]]:
    """The lists, on the host, and for each large set of identical rows those that are in no list.

    Ties go to the lowest row, so with lists of k only the first k + 1 of such a set can be listed. The
    others are left out of the search, where each pair of them would have to be scored exactly.
    """
    if engine not in ENGINES:
        raise InputError(f"engine: expected {', '.join(map(repr, ENGINES))}, got {engine!r}")
    listed = max(wanted.sizes) + 1
    copies, is_searched = identical_rows(rows, wanted.cameras, listed), np.ones(len(rows), bool)
    for equal in copies:
        is_searched[equal[listed:]] = False
    members = np.flatnonzero(is_searched).astype(np.int32)
    if engine == "approximate" and len(members) < approximate.LEAST_ROWS:
        say(f"approximate neighbours: recall 100%, since {len(members)} rows are searched exactly")
        engine = "native"

    if engine == "approximate":
        lists = approximate.search(rows, members, wanted, split, report)
    elif engine == "native" and is_compiled(rows):
        lists = Lists.empty(len(rows), wanted, rows.device)
        everyone = Cells(members, np.array([0, len(members)]))
        search_cells(rows, centre_of(rows), everyone, lists, split, report)
    else:
        lists = Lists.empty(len(rows), wanted, rows.device)
        proposer = certified.faiss_proposer if engine == "faiss" else certified.tile_proposer
        own = members[split.share(len(members))]
        certified.search(rows, own, members, lists, proposer, report)
        split.merge(lists)
    lists = lists.cpu()
    for alike in map(torch.from_numpy, copies):
        lists.put(alike[listed:], lists, alike[listed - 1 : listed])
    return lists, [equal[listed:] for equal in copies]
