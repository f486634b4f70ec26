"""The sparse weights of the k-reciprocal Jaccard distance (Zhong et al., CVPR 2017)."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from cdkernels import _console
from cdkernels._errors import InputError
from cdkernels.retrieval._inputs import as_matrix
from cdkernels.retrieval._routines import routines
from cdkernels.retrieval.knn.distances import exact_distances
from cdkernels.retrieval.knn.lists import Lists, columns_of, distances_of
from cdkernels.retrieval.knn.neighbours import nearest_neighbours
from cdkernels.retrieval.knn.rows import Rows, as_unit_rows
from cdkernels.retrieval.knn.sharing import WorkSplit
from cdkernels.retrieval.variants import Definition, listed_keys

PairDistances = Callable[[np.ndarray, np.ndarray], np.ndarray]
MOST_DENSE_ROWS = 40_000  # a 6 GiB matrix
MOST_COPIES_IN_A_GRAPH = 16_384  # their pairs take 2 GiB


def row_scaled(distances: np.ndarray, largest: np.ndarray, power: int) -> np.ndarray:
    """(distance / its row's largest)^power. A row of zeros stays zero."""
    return (distances / np.where(largest > 0, largest, 1)) ** power


@dataclass
class Neighbourhoods:
    """All that the weights are made of."""

    definition: Definition
    lists: Lists
    distances_of: PairDistances  # for the pairs that the lists lack
    copies: Sequence[np.ndarray] = ()  # sets of identical rows that are in no list

    def _reciprocal_sets(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        parts = listed_keys(self.lists, self.definition.reciprocal)
        first, second = parts[0].shape[1], sum(part.shape[1] for part in parts[1:])
        keys = parts[0] if second == 0 else torch.cat(parts, 1)
        half = min(self.definition.half, first)
        return routines().reciprocal_sets(
            columns_of(keys).numpy(), distances_of(keys).numpy(), first, second, half
        )

    def index(self, left_out: Sequence[np.ndarray] = ()) -> Any:
        """A row in `left_out` must be in no list. It is then at a distance of 1 from all others."""
        values, columns, starts = self._reciprocal_sets()
        rows = np.repeat(np.arange(len(starts) - 1, dtype=np.int32), np.diff(starts))
        unknown = np.isnan(values)
        values[unknown] = self.distances_of(rows[unknown], columns[unknown])
        if self.definition.power:
            assert self.lists.largest is not None
            values = row_scaled(values, self.lists.largest.numpy()[rows], self.definition.power)
            values.clip(max=1, out=values)  # the approximate engine's largest is an estimate
        averaged = columns_of(
            torch.cat(listed_keys(self.lists, self.definition.averaged), 1)
        ).numpy()
        for alone in left_out:
            averaged[alone] = alone[:, None]
        return routines().JaccardIndex(averaged, values, columns, starts)

    def graph(self, max_distance: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if sum(len(equal) ** 2 for equal in self.copies) > MOST_COPIES_IN_A_GRAPH**2:
            largest = max(self.copies, key=len)
            raise InputError(
                f"features: row {largest[0]} has over {len(largest)} identical copies, and a graph "
                "would hold every pair of such rows; pseudo_labels clusters them without one"
            )
        return self.index().graph(max_distance)

    def clusters(self, radii: Sequence[float], min_samples: int) -> list[np.ndarray]:
        """DBSCAN's labels for each radius.

        Unlisted copies of a row are alike in every distance. `min_samples` of them decide who is a
        core row as all would, and the rest follow the last of those.
        """
        kept = max(min_samples, 2)
        large = [equal for equal in self.copies if len(equal) > kept]
        index, results = self.index([equal[kept:] for equal in large]), []
        for eps in radii:
            labels = index.clusters(eps, min_samples)
            for equal in large:
                if labels[equal[0]] == labels[equal[1]]:  # or each is a cluster by itself
                    labels[equal[kept:]] = labels[equal[0]]
            if large and min_samples == 1:  # the rows that were left out had taken numbers
                labels = np.unique(labels, return_inverse=True)[1]
            results.append(labels)
        return results


def neighbourhoods(
    rows: Rows,
    definition: Definition,
    engine: str = "native",
    split: WorkSplit | None = None,
    progress: bool = False,
) -> Neighbourhoods:
    def pair_distances(*pairs: np.ndarray) -> np.ndarray:
        on_device = (torch.from_numpy(side).to(rows.device) for side in pairs)
        return exact_distances(rows, *on_device).cpu().numpy()

    split, wanted = split or WorkSplit(), definition.wanted(len(rows))
    split.check_same("features or settings", len(rows), rows.width, *wanted.sizes)
    is_shown = progress and split.rank == 0
    with _console.progress("neighbours", len(rows), is_shown, leave=False, delay=0.5) as bar:
        lists, copies = nearest_neighbours(
            rows, wanted, engine, split, lambda done: bar.update(int(done * len(rows)) - bar.n)
        )
    return Neighbourhoods(definition, lists, pair_distances, copies)


def dense_distances(
    features: Any, define: Callable[[int], Definition], progress: bool, on_gpu: bool = False
) -> np.ndarray:
    """The whole matrix. `define` gets the number of rows."""
    features = as_matrix("features", features)
    if (count := len(features)) > MOST_DENSE_ROWS:
        raise InputError(
            f"a dense matrix of {count} rows takes {4 * count**2 / 2**30:.0f} GiB, "
            f"and the limit is {MOST_DENSE_ROWS} rows; use jaccard_graph or pseudo_labels"
        )
    rows = as_unit_rows(features.cuda() if on_gpu else features)
    found = neighbourhoods(rows, define(count), progress=progress and sys.stderr.isatty())
    return found.index().dense_rows(0, count, 0)
