"""The geometry of AGRA's crop: a face's padded box, and its landmarks as cells of a feature map.

Boxes are (left, top, right, bottom) and sizes (width, height), alone or in rows.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from cdkernels._console import say
from cdkernels._errors import InputError
from cdkernels.data.image_set import ImageSet, spread_rows

# Eyes, nose and mouth corners of an upright face, as fractions of its crop.
FIXED_POINTS = np.array([[0.3, 0.35], [0.7, 0.35], [0.5, 0.55], [0.35, 0.75], [0.65, 0.75]])
MIRRORED = [1, 0, 2, 4, 3]


def whole_boxes(boxes: np.ndarray | None, sizes: np.ndarray) -> np.ndarray:
    """Boxes in whole pixels. A missing one is its picture."""
    pictures = np.concatenate([0 * sizes, sizes], axis=-1)
    if boxes is None:
        return pictures
    return np.where(np.isnan(boxes).any(-1, keepdims=True), pictures, boxes).astype(np.int64)


def box_margins(box: np.ndarray) -> np.ndarray:
    return (0.2 * np.maximum(box[..., 2:] - box[..., :2], 0)).astype(np.int64) // 2


def crop_box(box: np.ndarray, size: Any, zoom: Any = (0, 0)) -> np.ndarray:
    """(left, top, right, bottom), moved out by its margins and in by `zoom`, within the image."""
    limits, outwards = np.tile(size, 2), np.array([-1, -1, 1, 1])
    padded = (box + outwards * np.tile(box_margins(box), 2)).clip(0, limits)
    return (padded - outwards * np.tile(zoom, 2)).clip(0, limits)


def checked_crop_box(
    name: str, box: np.ndarray, size: tuple[int, int], zoom: Any
) -> tuple[int, int, int, int]:
    left, top, right, bottom = crop_box(box, size, zoom).tolist()
    inside = box.clip(0, size * 2)
    if min(right - left, bottom - top) < 1 or (inside[2:] - inside[:2] < np.minimum(2, size)).any():
        raise InputError(
            f"{name}: the box {box.tolist()} holds no pixel, or next to none, of an image of size {size}"
        )
    return left, top, right, bottom


def landmark_cells(points: Any, size: Any, side: int) -> Any:
    """Points in an image of `size`, (width, height), as cells whose 7 x 7 patch fits the map."""
    return (side * np.asarray(points) / size).astype(np.int64).clip(3, side - 4)


def crop_face(
    picture: Image.Image, box: Any, landmarks: Any, augment: bool
) -> tuple[Image.Image, np.ndarray]:
    """The face, and its landmarks in the crop's pixels. A missing box is the whole picture.

    This is the authors' way, a picture at a time, with draws from torch's generator.
    """
    box = whole_boxes(None if box is None else np.asarray(box), np.array(picture.size))
    zoom = [int(torch.randint(-m, m + 1, ())) if augment else 0 for m in box_margins(box)]
    left, top, right, bottom = checked_crop_box("the face", box, picture.size, zoom)
    face = picture.crop((left, top, right, bottom))
    points = FIXED_POINTS * face.size if landmarks is None else np.trunc(landmarks) - (left, top)
    if augment and torch.rand(()) < 0.5:
        face, points[:, 0] = ImageOps.mirror(face), face.width - points[:, 0]
        points = points[MIRRORED] if landmarks is None else points
    return face, points


def _are_misplaced(images: ImageSet) -> bool:
    """Judged by a few faces, since a real set has some bad rows, and the crop clamps those."""
    if images.landmarks is None or not len(images):
        return False
    rows = spread_rows(len(images), 9)
    sizes, points = np.array([images.picture(row).size for row in rows]), images.landmarks[rows]
    are_outside = (np.median(points, axis=1) > sizes).any(1)
    return bool(np.abs(points).max() <= 1 or are_outside.mean() > 0.5)


def check_landmarks(origin: object, parts: Sequence[ImageSet]) -> None:
    """For a model that is about to use them."""
    if any(map(_are_misplaced, parts)):
        raise InputError(
            f"{origin}: expected landmarks in each image's own pixels, but they are fractions or lie "
            "outside the images"
        )
    if any(part.landmarks is None for part in parts):
        say(f"{origin} has no landmarks, so five fixed points stand in for them")
