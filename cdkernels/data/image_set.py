from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from cdkernels._errors import InputError


@dataclass(frozen=True)
class ImageSet:
    """Images and what is known of each. Every field has one row per image."""

    images: np.ndarray  # uint8 pixels, or an object array of file paths and pixel arrays
    ids: np.ndarray | None = None  # identity or class, int64
    cameras: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.images)

    def take(self, rows: np.ndarray) -> "ImageSet":
        columns = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{k: v[rows] for k, v in columns.items() if v is not None})

    def picture(self, row: int) -> Image.Image:
        """One image, upright and in RGB."""
        stored = self.images[row]
        if isinstance(stored, np.ndarray):
            return Image.fromarray(stored).convert("RGB")
        try:
            with Image.open(stored) as image:
                return ImageOps.exif_transpose(image).convert("RGB")
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise InputError(f"{stored}: cannot read the image ({error})") from error


@dataclass(frozen=True)
class Domain:
    """A data set: its splits among train, query, gallery and test."""

    path: Path
    splits: dict[str, ImageSet]

    @property
    def name(self) -> str:
        return self.path.resolve().name.removesuffix(".npz").removesuffix(".csv")

    def split(self, name: str, *, labelled: bool = False) -> ImageSet:
        images = self.splits.get(name)
        if images is None or not len(images):
            found = ", ".join(k for k, v in self.splits.items() if len(v)) or "none"
            raise InputError(f"{self.path}: has no {name} images (splits found: {found})")
        if labelled and images.ids is None:
            raise InputError(f"{self.path}: the {name} images need ids, and have none")
        return images

    def has_labelled(self, *names: str) -> bool:
        parts = [self.splits.get(name) for name in names]
        return all(part is not None and len(part) and part.ids is not None for part in parts)


def from_files(rows: Sequence[tuple[Path, int, int]]) -> ImageSet:
    """From (file, id, camera) rows."""
    ids, cameras = np.array([row[1:] for row in rows], np.int64).reshape(-1, 2).T
    return ImageSet(np.fromiter((row[0] for row in rows), object), ids, cameras)


def concatenate(parts: Sequence[ImageSet]) -> ImageSet:
    """The images, of any sizes, and the ids of several labelled sets."""
    images = np.fromiter((image for part in parts for image in part.images), object)
    return ImageSet(images, np.concatenate([np.asarray(part.ids) for part in parts]))


def renumbered(images: ImageSet) -> tuple[ImageSet, int]:
    """Numbers the ids from 0 in rising order, and counts them. Negative ids are junk: left out."""
    assert images.ids is not None
    known = images.ids >= 0
    distinct, ids = np.unique(images.ids[known], return_inverse=True)
    return replace(images if known.all() else images.take(known), ids=ids), len(distinct)
