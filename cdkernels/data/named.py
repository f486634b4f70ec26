"""The images that a user hands to a trained model, each with a name to report it by."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from cdkernels._errors import InputError
from cdkernels.data import read_images
from cdkernels.data.image_set import ImageSet, as_files, concatenate, fixed_part
from cdkernels.data.pictures import naming_errors, upright_rgb
from cdkernels.data.readers.layouts import split_layout


@dataclass(frozen=True)
class NamedImages:
    origin: str
    names: list[str]
    parts: list[ImageSet]

    def joined(self) -> ImageSet:
        return concatenate(self.parts)

    def digests(self) -> list[str]:
        """Enough of each image's digest, and of its box's, to notice that it was replaced."""
        return [digest[:8] for part in self.parts for digest in part.subject_digests()]

    def box_cells(self) -> list[str]:
        """For a table of results, where boxes tell the rows of one photograph apart. Empty without any."""
        if all(part.boxes is None or np.isnan(part.boxes).all() for part in self.parts):
            return []
        return [
            "" if np.isnan(left) else f"{left:g} {top:g} {right - left:g} {bottom - top:g}"
            for left, top, right, bottom in np.asarray(self.joined().boxes)
        ]

    def picture(self, row: int) -> Image.Image:
        for part in self.parts:
            if row < len(part):
                return part.subject(row)
            row -= len(part)
        raise IndexError(row)


def _from_path(given: Path, split: str | None) -> NamedImages:
    """A file goes by its path within the folder, and an array's image by its split and row."""
    parts, path = read_images(given, split), fixed_part(origin := split_layout(given)[1])
    folder = f"{path if path.is_dir() else path.parent}/"
    names = [
        part.name(row).removeprefix(folder) if part.images.dtype == object else f"{name} {row}"
        for name, part in parts.items()
        for row in range(len(part))
    ]
    return NamedImages(str(origin), names, list(parts.values()))


def _as_pixels(given: np.ndarray | Tensor, name: str) -> np.ndarray:
    """Only uint8 RGB says what its numbers mean."""
    has_rgb_shape = given.ndim in (3, 4) and given.shape[-1] == 3 and 0 not in given.shape
    if not (has_rgb_shape and str(given.dtype).removeprefix("torch.") == "uint8"):
        raise InputError(
            f"{name}: expected uint8 RGB pixels as [H, W, 3] or [N, H, W, 3], got {given.dtype} "
            f"{list(given.shape)}"
        )
    return given.cpu().numpy() if isinstance(given, Tensor) else given


def _stored(item: Any, name: str) -> np.ndarray | str:
    if isinstance(item, Image.Image):
        with naming_errors(name):
            return np.asarray(upright_rgb(item, name))
    if isinstance(item, np.ndarray | Tensor) and item.ndim != 4:
        return _as_pixels(item, name)
    if isinstance(item, str | os.PathLike):
        return os.fspath(item)
    kind = type(item).__name__
    raise InputError(f"{name}: expected a path, a PIL image or its pixels, got a {kind}")


def named_images(images: Any, split: str | None = None) -> NamedImages:
    """From a path as on the command line, from pixels, or from a list of paths, PIL images or pixels."""
    if isinstance(images, str | os.PathLike):
        return _from_path(Path(images), split)
    if split is not None:
        raise InputError("`split` picks a part of a data set, and these images are a list")
    if isinstance(images, np.ndarray | Tensor):
        pixels = _as_pixels(images, "images")
        images = list(pixels.reshape(-1, *pixels.shape[-3:]))
    if not (items := images if isinstance(images, list | tuple) else [images]):
        raise InputError("expected at least one image, got an empty list")
    part = ImageSet(as_files([_stored(item, f"image {row}") for row, item in enumerate(items)]))
    return NamedImages("the list", list(map(part.name, range(len(part)))), [part])
