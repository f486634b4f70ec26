"""Each row's nearest rows, as keys.

A key is an int64: the bits of the exact squared distance in float32, then the neighbour's row. The bits
of non-negative floats sort as integers do, so keys order by distance, with ties to the lowest row.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

NO_KEY = 2**63 - 1


class NeighbourCounts(NamedTuple):
    """How many neighbours a row needs beside itself. Without `cameras` all rows have the same one."""

    same_camera: int
    other_cameras: int = 0
    cameras: np.ndarray | None = None  # int32
    largest: bool = False

    @property
    def sizes(self) -> tuple[int, int]:
        return self.same_camera, self.other_cameras


@dataclass
class Lists:
    """Rising keys, [N, k], padded with NO_KEY, and the squared distance to each row's farthest."""

    same_camera: Tensor
    other_cameras: Tensor
    largest: Tensor | None
    cameras: np.ndarray | None = None  # of all rows, as in `NeighbourCounts`

    @classmethod
    def empty(cls, count: int, wanted: NeighbourCounts, device: torch.device | str = "cpu") -> Self:
        same, other = (torch.full((count, k), NO_KEY, device=device) for k in wanted.sizes)
        largest = torch.zeros(count, dtype=torch.float32, device=device) if wanted.largest else None
        return cls(same, other, largest, wanted.cameras)

    @property
    def keys(self) -> tuple[Tensor, Tensor]:
        return self.same_camera, self.other_cameras

    def cpu(self) -> "Lists":
        largest = None if self.largest is None else self.largest.cpu()
        return Lists(self.same_camera.cpu(), self.other_cameras.cpu(), largest, self.cameras)

    def put(self, rows: Tensor, source: "Lists", source_rows: Tensor | slice) -> None:
        for own, given in zip(self.keys, source.keys, strict=True):
            own[rows] = given[source_rows].to(own.device)
        if self.largest is not None and source.largest is not None:
            self.largest[rows] = source.largest[source_rows].to(self.largest.device)


def keys_of(distances: Tensor, columns: Tensor) -> Tensor:
    return distances.contiguous().view(torch.int32).long() << 32 | columns


def columns_of(keys: Tensor) -> Tensor:
    return (keys & 0xFFFFFFFF).int()


def distances_of(keys: Tensor) -> Tensor:
    return (keys >> 32).int().view(torch.float32)


def smallest(keys: Tensor, k: int) -> Tensor:
    """Each row's k first keys."""
    best = keys.topk(min(k, keys.shape[1]), largest=False).values
    if k == best.shape[1]:
        return best
    return torch.cat([best, best.new_full((len(best), k - best.shape[1]), NO_KEY)], 1)


def merged(first: Tensor, second: Tensor) -> Tensor:
    """The best of both lists, as long as the first. A key that is in both counts once."""
    keys = torch.cat([first, second], 1).sort().values
    keys[:, 1:][keys[:, 1:] == keys[:, :-1]] = NO_KEY
    return smallest(keys, first.shape[1])


def kinds_of_pairs(first: Tensor, second: Tensor, cameras: Tensor | None) -> list[Tensor]:
    """Masks of the pairs of two rows from the same camera and, with cameras, from different ones."""
    if cameras is None:
        return [first != second]
    is_same = cameras[first] == cameras[second]
    return [is_same & (first != second), ~is_same]


def lists_of_block(distances: Tensor, rows: Tensor, wanted: NeighbourCounts) -> Lists:
    """From some rows' distances to all rows."""
    lists, columns = Lists.empty(len(rows), wanted), torch.arange(distances.shape[1])
    cameras = None if wanted.cameras is None else torch.from_numpy(wanted.cameras)
    keys, kinds = keys_of(distances, columns), kinds_of_pairs(rows[:, None], columns, cameras)
    for own, is_kind in zip(lists.keys, kinds, strict=False):
        own[:] = smallest(keys.where(is_kind, NO_KEY), own.shape[1])
    lists.largest = distances.amax(1)
    return lists
