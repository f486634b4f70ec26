"""Reads fer2013.csv, which holds its images. Its two test parts are joined, as torchvision has them."""

import re
from pathlib import Path

import numpy as np

from cdkernels._errors import InputError
from cdkernels.data.faces.numberings import named
from cdkernels.data.image_set import Domain, ImageSet
from cdkernels.data.labels import SPLIT_WORDS, plain_word
from cdkernels.data.readers.table import read_table

SIDE = 48


def has_pixels_column(file: Path) -> bool:
    with file.open("rb") as lines:
        header = re.findall(rb"[a-z]+", (lines.read(1024).splitlines() or [b""])[0].lower())
    return b"pixels" in header and b"path" not in header and len(header) <= 6


def _image(place: str, text: str) -> np.ndarray:
    levels = (
        np.fromstring(text, np.int64, sep=" ") if re.fullmatch(r"[0-9 ]+", text) else np.empty(0)
    )
    if len(levels) != SIDE**2 or levels.max() > 255:
        raise InputError(f"{place}: expected {SIDE**2} grey levels from 0 to 255, parted by spaces")
    return levels.astype(np.uint8).reshape(SIDE, SIDE)


def read_fer2013(path: Path) -> Domain:
    header, rows = read_table(path, "pixels")
    images: dict[str, list[np.ndarray]] = {}
    classes: dict[str, list[int]] = {}
    for place, cells in rows:
        row = dict(zip(header.cells, cells, strict=True))
        if (split := SPLIT_WORDS.get(plain_word(row.get("usage", "train")))) is None:
            raise InputError(
                f"{place}: expected Training, PublicTest or PrivateTest, got {row['usage']!r}"
            )
        images.setdefault(split, []).append(_image(place, row["pixels"]))
        if "emotion" in row:
            if not re.fullmatch(r"[0-6]", row["emotion"]):
                raise InputError(
                    f"{place}: expected an emotion from 0 to 6, got {row['emotion']!r}"
                )
            classes.setdefault(split, []).append(int(row["emotion"]))
    splits = {
        split: ImageSet(np.stack(own), np.array(classes[split]) if classes else None)
        for split, own in images.items()
    }
    return named(Domain(path, splits), "fer2013")
