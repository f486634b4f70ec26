"""The images that a user hands to a trained model, each with a name to report it by."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cdkernels._errors import InputError
from cdkernels.data import read_images
from cdkernels.data.image_set import ImageSet, as_files, fixed_part
from cdkernels.data.pictures import upright_rgb
from cdkernels.data.readers.layouts import split_layout


@dataclass(frozen=True)
class NamedImages:
    origin: str
    names: list[str]
    parts: list[ImageSet]

    @property
    def cameras(self) -> np.ndarray | None:
        """None unless every image has one."""
        known = [part.cameras for part in self.parts if part.cameras is not None]
        return np.concatenate(known) if len(known) == len(self.parts) else None

    def digests(self) -> list[str]:
        """Enough of each image's digest to notice that it was replaced."""
        return [digest[:4].hex() for part in self.parts for digest in part.image_digests()]

    def picture(self, row: int) -> Image.Image:
        for part in self.parts:
            if row < len(part):
                return part.subject(row)
            row -= len(part)
        raise IndexError(row)


def _from_path(given: Path, split: str | None) -> NamedImages:
    """A file goes by its path within the folder, and an array's image by its split and row."""
    parts, path = read_images(given, split), fixed_part(split_layout(given)[1])
    folder = f"{path if path.is_dir() else path.parent}/"
    names = [
        part.name(row).removeprefix(folder) if part.images.dtype == object else f"{name} {row}"
        for name, part in parts.items()
        for row in range(len(part))
    ]
    return NamedImages(str(path), names, list(parts.values()))


def _from_list(items: Sequence[Any]) -> NamedImages:
    names: list[str] = []
    stored: list[np.ndarray | str] = []
    for index, item in enumerate(items):
        if isinstance(item, Image.Image):
            names.append(f"image {index}")
            stored.append(np.asarray(upright_rgb(item, names[-1])))
        elif isinstance(item, str | os.PathLike):
            names.append(os.fspath(item))
            stored.append(names[-1])
        else:
            raise InputError(
                f"image {index}: expected a path or a PIL image, got a {type(item).__name__}"
            )
    if not names:
        raise InputError("expected at least one image, got an empty list")
    return NamedImages("the list", names, [ImageSet(as_files(stored))])


def named_images(images: Any, split: str | None = None) -> NamedImages:
    """From a path as on the command line, or from a list of paths or of PIL images."""
    if isinstance(images, str | os.PathLike):
        return _from_path(Path(images), split)
    if split is not None:
        raise InputError("`split` picks a part of a data set, and these images are a list")
    is_list = isinstance(images, list | tuple)
    return _from_list(images if is_list else [images])
