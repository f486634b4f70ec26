"""Reads fer2013.csv, which holds its images. Its two test parts are joined, as torchvision has them."""

import re
from pathlib import Path

import numpy as np

from cdkernels._errors import InputError
from cdkernels.data.faces.numberings import named, order_in_name
from cdkernels.data.image_set import Domain, ImageSet
from cdkernels.data.readers.columns import split_column
from cdkernels.data.readers.table import by_split, read_table

SIDE = 48


def has_pixels_column(file: Path) -> bool:
    with file.open("rb") as lines:
        header = re.findall(rb"[a-z]+", (lines.read(1024).splitlines() or [b""])[0].lower())
    return b"pixels" in header and b"path" not in header and len(header) <= 6


def _image(place: str, text: str) -> np.ndarray:
    levels = np.fromstring(text if re.fullmatch(r"[0-9 ]+", text) else "", np.int64, sep=" ")
    if len(levels) != SIDE**2 or levels.max() > 255:
        raise InputError(f"{place}: expected {SIDE**2} grey levels from 0 to 255, parted by spaces")
    return levels.astype(np.uint8).reshape(SIDE, SIDE)


def _emotion(place: str, text: str) -> int:
    if not re.fullmatch(r"[0-6]", text):
        raise InputError(f"{place}: expected an emotion from 0 to 6, got {text!r}")
    return int(text)


def read_fer2013(path: Path) -> Domain:
    """Unless the file is named for FER2013, its classes stay numbers, whose order the user may name."""
    splits, every_row = {}, read_table(path, "pixels")[1]
    column, doubt = ("usage", None) if "usage" in every_row[0][1] else split_column(every_row)
    for split, rows in by_split(every_row, column or "split").items():
        images = np.stack([_image(place, cells["pixels"]) for place, cells in rows])
        classes = [_emotion(place, cells["emotion"]) for place, cells in rows if "emotion" in cells]
        splits[split] = ImageSet(images, np.array(classes) if classes else None)
    domain = Domain(path, splits, doubt=doubt)
    is_named = order_in_name(path.absolute().with_suffix("")) == "fer2013"
    return named(domain, "fer2013") if is_named else domain
