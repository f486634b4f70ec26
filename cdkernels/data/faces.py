"""AGRA's preparation of a face: its padded box, and its landmarks as cells of a feature map."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from cdkernels._errors import InputError
from cdkernels.data.image_set import ImageSet
from cdkernels.data.levels import Levels
from cdkernels.data.loaders import MemoryLoader
from cdkernels.data.pictures import normalized

# Eyes, nose and mouth corners of an upright face, as fractions of its crop.
FIXED_POINTS = np.array([[0.3, 0.35], [0.7, 0.35], [0.5, 0.55], [0.35, 0.75], [0.65, 0.75]])
_MIRRORED = [1, 0, 2, 4, 3]


def box_margins(box: np.ndarray) -> np.ndarray:
    return (0.2 * np.maximum(box[2:] - box[:2], 0)).astype(np.int64) // 2


def crop_box(box: np.ndarray, size: Sequence[int], zoom: Any = (0, 0)) -> np.ndarray:
    """(left, top, right, bottom), moved out by its margins and in by `zoom`, within the image."""
    limits, outwards = np.tile(size, 2), np.array([-1, -1, 1, 1])
    padded = (box + outwards * np.tile(box_margins(box), 2)).clip(0, limits)
    return (padded - outwards * np.tile(zoom, 2)).clip(0, limits)


def landmark_cells(points: Any, size: Any, side: int) -> Any:
    """Points in an image of `size`, (width, height), as cells whose 7 x 7 patch fits the map."""
    return (side * np.asarray(points) / size).astype(np.int64).clip(3, side - 4)


def crop_face(
    picture: Image.Image, box: Any, landmarks: Any, augment: bool, swap_sides: bool = False
) -> tuple[Image.Image, np.ndarray]:
    """The face, and its landmarks in the crop's pixels. A missing box is the whole picture.

    Augmentation zooms and mirrors, with draws from torch's generator.
    """
    box = np.array((0, 0, *picture.size) if box is None or np.isnan(box).any() else box).astype(
        np.int64
    )
    zoom = [int(torch.randint(-m, m + 1, ())) if augment else 0 for m in box_margins(box)]
    left, top, right, bottom = crop_box(box, picture.size, zoom).tolist()
    if right <= left or bottom <= top:
        raise InputError(
            f"the box {box.tolist()} holds no pixel of an image of size {picture.size}"
        )
    face = picture.crop((left, top, right, bottom))
    points = FIXED_POINTS * face.size if landmarks is None else np.trunc(landmarks) - (left, top)
    if augment and torch.rand(()) < 0.5:
        face, points[:, 0] = ImageOps.mirror(face), face.width - points[:, 0]
        points = points[_MIRRORED] if swap_sides or landmarks is None else points
    return face, points


def _face(images: ImageSet, row: int, *options: bool) -> tuple[Image.Image, np.ndarray]:
    box, landmarks = (None if v is None else v[row] for v in (images.boxes, images.landmarks))
    picture = images.picture(row)
    try:
        return crop_face(picture, box, landmarks, *options)
    except InputError as error:
        raise InputError(f"{images.name(row)}: {error}") from None


@dataclass(frozen=True)
class FaceTransform:
    """The paper's input: (image, landmark cells)."""

    size: int
    map_side: int
    levels: Levels
    swap_sides: bool = False

    def __call__(self, images: ImageSet, row: int, augment: bool) -> tuple[Tensor, Tensor]:
        face, points = _face(images, row, augment, self.swap_sides)
        resized = face.resize((self.size, self.size), Image.Resampling.BILINEAR)
        return normalized(resized, self.levels), torch.from_numpy(
            landmark_cells(points, face.size, self.map_side)
        )


class SmallFaceLoader(MemoryLoader):
    """Faces kept in memory. Known landmarks follow the jitter; fixed points stay."""

    def __init__(self, images: ImageSet, size: int, map_side: int, levels: Levels) -> None:
        points = np.empty((len(images), 5, 2), np.float32)

        def face(row: int) -> Image.Image:
            picture, landmarks = _face(images, row, False)
            points[row] = landmarks / picture.size
            return picture

        super().__init__(face, len(images), size, size, levels)
        self._points = 2 * torch.from_numpy(points) - 1
        self._side, self._follow = map_side, images.landmarks is not None

    def _batch(self, rows: np.ndarray, warp: Tensor | None) -> tuple[Tensor, Tensor]:
        x, points = super()._batch(rows, warp), self._points[rows]
        if warp is not None and self._follow:  # the warp maps output positions to input positions
            points = torch.linalg.solve(warp[..., :2], points.mT - warp[..., 2:]).mT
        return x, torch.from_numpy(landmark_cells((points + 1).numpy(), 2, self._side))
