"""How AGRA's recipes turn a batch of stored faces into images and landmark cells."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cdkernels.data.faces import geometry
from cdkernels.data.loading.decoding import Framing
from cdkernels.data.loading.preparation import BatchPart, Preparation, RawBatch, jitters
from cdkernels.ops._tensors import moved

WIDEST_ZOOM = 1.4  # the box with twice its margins, over the bare box


class _Faces(NamedTuple):
    sizes: np.ndarray  # [N, 2], of the pictures
    boxes: np.ndarray  # [N, 4]
    landmarks: np.ndarray  # [N, 5, 2], NaN where a set has none

    @property
    def are_known(self) -> np.ndarray:
        return ~np.isnan(self.landmarks[:, :1, :1])

    def points_in(self, crops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The landmarks in each crop's pixels, and the crops' sizes, [N, 1, 2]."""
        corners, sizes = crops[:, None, :2], crops[:, None, 2:] - crops[:, None, :2]
        fixed = geometry.FIXED_POINTS * sizes
        return np.where(self.are_known, np.trunc(self.landmarks) - corners, fixed), sizes

    def crops(self, zoom: Any = (0, 0)) -> np.ndarray:
        return geometry.crop_box(self.boxes, self.sizes, zoom)


def _faces(parts: list[BatchPart]) -> _Faces:
    columns = []
    for images, rows, sizes in parts:
        boxes = geometry.whole_boxes(None if images.boxes is None else images.boxes[rows], sizes)
        points = np.full((len(rows), 5, 2), np.nan)
        if images.landmarks is not None:
            points[:] = images.landmarks[rows]
        columns.append((sizes, boxes, points))
    return _Faces(*map(np.concatenate, zip(*columns, strict=True)))


@dataclass(frozen=True)
class FacePreparation(Preparation):
    map_side: int  # of the feature map that landmarks are cropped from
    swap_sides: bool = False

    def framing(self, augment: bool) -> Framing:
        return Framing(self.height, self.width, margins=1)

    def _augmented(self, faces: _Faces, seeds: np.ndarray) -> tuple[Tensor, np.ndarray]:
        """The transforms to resample with, and the landmark cells."""
        raise NotImplementedError

    def __call__(self, batch: RawBatch) -> tuple[Tensor, ...]:
        faces = _faces(batch.parts)
        if batch.seeds is None:
            x = self._windows(batch)
            cells = geometry.landmark_cells(*faces.points_in(faces.crops()), self.map_side)
        else:
            transforms, cells = self._augmented(faces, batch.seeds)
            x = self._resampled(batch, transforms)
        return x, moved(torch.from_numpy(cells), x.device)

    def __str__(self) -> str:
        return (
            f"RGB, the box widened by a tenth each way, resized to {self.height} pixels square "
            f"(bilinear), {self.levels}; landmarks as int64 (x, y) cells of a {self.map_side} x "
            f"{self.map_side} grid over that crop, kept within 3..{self.map_side - 4}"
        )


class FaceWarp(FacePreparation):
    """For small faces: a random affine jitter. Known landmarks follow it; fixed points stay."""

    def _augmented(self, faces: _Faces, seeds: np.ndarray) -> tuple[Tensor, np.ndarray]:
        pixels, sizes = faces.points_in(faces.crops())
        points, warps = 2 * torch.from_numpy(pixels / sizes).float() - 1, jitters(seeds)
        followed = torch.linalg.solve(warps[..., :2], points.mT - warps[..., 2:]).mT
        points = followed.where(torch.from_numpy(faces.are_known), points)
        return warps, geometry.landmark_cells((points + 1).numpy(), 2, self.map_side)


class FaceZoom(FacePreparation):
    """The paper's: each pair of sides moves in or out by up to a margin, and half are mirrored.

    Training stores the widest crop, large enough for the narrowest to keep its resolution.
    """

    def framing(self, augment: bool) -> Framing:
        side = math.ceil(WIDEST_ZOOM * self.height)
        return Framing(side, side, margins=2) if augment else super().framing(augment)

    def _augmented(self, faces: _Faces, seeds: np.ndarray) -> tuple[Tensor, np.ndarray]:
        draws = seeds.astype("<u8").view("<u2").reshape(-1, 4) / 2**16
        margins, mirrored = geometry.box_margins(faces.boxes), draws[:, 2] < 0.5
        zoom = (draws[:, :2] * (2 * margins + 1)).astype(np.int64) - margins
        stored, crops = faces.crops(-margins), faces.crops(zoom)
        crops[:, 2:] = np.maximum(crops[:, 2:], crops[:, :2] + 1)  # a box that is mostly outside

        points, sizes = faces.points_in(crops)
        points[mirrored, :, 0] = sizes[mirrored, :, 0] - points[mirrored, :, 0]
        swapped = mirrored & (self.swap_sides | ~faces.are_known[:, 0, 0])
        points[swapped] = points[swapped][:, geometry.MIRRORED]

        stored_sizes = stored[:, 2:] - stored[:, :2]
        transforms = np.zeros((len(seeds), 2, 3), np.float32)
        transforms[:, [0, 1], [0, 1]] = sizes[:, 0] / stored_sizes
        transforms[mirrored, 0, 0] *= -1
        transforms[:, :, 2] = (crops[:, :2] + crops[:, 2:] - 2 * stored[:, :2]) / stored_sizes - 1
        return torch.from_numpy(transforms), geometry.landmark_cells(points, sizes, self.map_side)
