"""The three Jaccard distances differ only in their neighbour lists and in the distance they weigh by.

A row's weights lie on its reciprocal set E, and are then averaged over a list Q of rows.

    variant   distance              E                                   Q
    idm       over its row's max    expanded, from k1 + 1 neighbours    the k2 nearest
    spcl      as it is              expanded, from k1 neighbours        the min(k1, k2) nearest
    camera    as it is              within and across cameras           some within, some across
"""

import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cdkernels._errors import InputError
from cdkernels.retrieval._inputs import as_labels, check_counts
from cdkernels.retrieval.knn.lists import NO_KEY, Lists, NeighbourCounts, smallest

VARIANTS = ("idm", "spcl", "camera")


class ByCamera(NamedTuple):
    """The lengths of two lists. One starts with the row's own camera, and the other with the rest."""

    within: int
    across: int


@dataclass(frozen=True)
class Definition:
    """Every length counts the row itself, where its list has it."""

    reciprocal: int | ByCamera
    half: int  # the length of the lists that expand E; 0 for no expansion
    averaged: int | ByCamera
    power: int = 0  # the distance is (squared distance / its row's largest)^power; 0 for no scaling
    cameras: np.ndarray | None = None

    def wanted(self, count: int) -> NeighbourCounts:
        sizes = self.reciprocal, self.averaged
        overall = max((size for size in sizes if not isinstance(size, ByCamera)), default=1)
        if self.cameras is None:
            return NeighbourCounts(min(overall, count) - 1, largest=self.power > 0)
        by_camera = [size for size in sizes if isinstance(size, ByCamera)]
        within, across = map(max, zip(*by_camera, strict=True))
        # A list whose first part is too short goes on into the other.
        shares = np.bincount(self.cameras)
        same = max(overall, within, across - (count - shares.max())) - 1
        other = max(overall - 1, across, within - shares.min())
        return NeighbourCounts(
            int(min(same, count)), int(min(other, count)), self.cameras, self.power > 0
        )


def _joined(parts: list[Tensor], length: int) -> Tensor:
    keys = torch.cat(parts, 1)
    return keys.gather(1, (keys == NO_KEY).byte().argsort(stable=True)[:, :length])


def listed_keys(lists: Lists, size: int | ByCamera) -> list[Tensor]:
    """The keys of one list, or of two by camera. None is longer than there are rows."""
    same, other = lists.keys
    own = torch.arange(count := len(same))[:, None]  # at a distance of 0
    if isinstance(size, ByCamera):
        within, across = (min(length, count) for length in size)
        return [_joined([own, same, other], within), _joined([other, own, same], across)]
    length = min(size, count) - 1
    nearest = smallest(torch.cat([same, other], 1), length) if other.shape[1] else same[:, :length]
    return [torch.cat([own, nearest], 1)]


def _half(k1: int) -> int:
    return round(k1 / 2) + 1  # Python rounds half to even, as the authors' NumPy does


def plain(k1: int, k2: int, power: int) -> Definition:
    check_counts(k1=k1, k2=k2)
    return Definition(k1 + 1, _half(k1), k2, power)


def camera_aware(
    cameras: Any, count: int, k1: int, k2: int, ckrnns: Any, clqe: Any, power: int = 0
) -> Definition:
    """`ckrnns` is (k1_intra, k1_inter) and `clqe` (k2_intra, k2_inter). None switches that part off."""
    base = plain(k1, k2, power)
    if ckrnns is None and clqe is None:
        return base
    if cameras is None:
        raise InputError("the camera-aware distance needs each image's camera, and got none")
    codes = as_labels("cameras", cameras, count).astype(np.int32)
    if not codes.any():
        warnings.warn("all images have one camera, so cameras have no effect", stacklevel=4)
    reciprocal, half, averaged = base.reciprocal, base.half, base.averaged
    if ckrnns is not None:
        check_counts(k1_intra=ckrnns[0], k1_inter=ckrnns[1])
        reciprocal, half = ByCamera(ckrnns[0] + 1, ckrnns[1] + 1), 0
    if clqe is not None:
        check_counts(k2_intra=clqe[0])
        check_counts(least=0, k2_inter=clqe[1])
        averaged = ByCamera(*clqe)
    return Definition(reciprocal, half, averaged, power, codes)


def for_clustering(
    variant: str,
    count: int,
    k1: int,
    k2: int,
    cameras: Any = None,
    k1_by_camera: tuple[int, int] = (5, 20),
    k2_by_camera: tuple[int, int] = (2, 4),
) -> Definition:
    if variant not in VARIANTS:
        raise InputError(f"variant: expected {', '.join(map(repr, VARIANTS))}, got {variant!r}")
    if variant == "camera":
        return camera_aware(cameras, count, k1, k2, k1_by_camera, k2_by_camera)
    if cameras is not None:
        as_labels("cameras", cameras, count)
    if variant == "idm":
        return plain(k1, k2, power=1)
    check_counts(k1=k1, k2=k2)
    return Definition(k1, _half(k1), min(k1, k2))


def for_reranking(method: Any, count: int, cameras: Any) -> Definition:
    """`method` is True for IDM's settings, or "camera" for those that CA-Jaccard published."""
    if method == "camera":
        return camera_aware(cameras, count, 30, 6, (5, 20), (3, 3), power=2)
    if isinstance(method, str):
        raise InputError(f'rerank: expected False, True or "camera", got {method!r}')
    return plain(20, 6, power=2)
