import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cdkernels._errors import InputError
from cdkernels.data.labels import numbered, printable, spelling_clash
from cdkernels.data.pictures import open_picture, upright_rgb

SPLITS = ("train", "query", "gallery", "test", "val")
# AGRA's classes, in its order.
EXPRESSIONS = ("surprise", "fear", "disgust", "happy", "sad", "angry", "neutral")


def _digest(stored: np.ndarray | str | Path) -> bytes:
    if isinstance(stored, np.ndarray):
        return hashlib.sha256(f"{stored.dtype}{stored.shape}".encode() + stored.tobytes()).digest()
    try:
        return hashlib.sha256(Path(stored).read_bytes()).digest()
    except OSError as error:
        raise InputError(f"{stored}: cannot read the image ({error})") from error


@dataclass(frozen=True)
class ImageSet:
    """Images and what is known of each. Every field has one row per image."""

    images: np.ndarray  # uint8 pixels, or an object array of file paths and pixel arrays
    ids: np.ndarray | None = None  # identity or class, int64
    cameras: np.ndarray | None = None
    boxes: np.ndarray | None = None  # left, top, right, bottom, in pixels; NaN for the whole image
    landmarks: np.ndarray | None = None  # five (x, y), in pixels

    def __len__(self) -> int:
        return len(self.images)

    def take(self, rows: np.ndarray) -> "ImageSet":
        return replace(self, **{k: v[rows] for k, v in vars(self).items() if v is not None})

    @property
    def are_arrays(self) -> bool:
        """Whether every image is in memory already."""
        return self.images.dtype != object or all(isinstance(i, np.ndarray) for i in self.images)

    def image_digests(self) -> list[bytes]:
        """Of each image's contents, wherever it is kept. Threads hide a network disk's latency."""
        runs = np.array_split(self.images, len(self) // 256 + 1)
        with ThreadPoolExecutor(8) as pool:
            return [d for run in pool.map(lambda run: list(map(_digest, run)), runs) for d in run]

    def subject_digests(self) -> list[str]:
        """Of each image with its box and landmarks."""
        geometry = [column for column in (self.boxes, self.landmarks) if column is not None]
        return [
            hashlib.sha256(
                b"".join([image, *(own[row].tobytes() for own in geometry)])
            ).hexdigest()[:16]
            for row, image in enumerate(self.image_digests())
        ]

    def digest(self) -> str:
        """Of the images, their order and all that is known of them."""
        columns = self.ids, self.cameras, self.boxes, self.landmarks
        known = [b"-" if column is None else _digest(column) for column in columns]
        return hashlib.sha256(b"".join([*self.image_digests(), *known])).hexdigest()[:32]

    def name(self, row: int) -> str:
        stored = self.images[row]
        return f"image {row}" if isinstance(stored, np.ndarray) else str(stored)

    def picture(self, row: int) -> Image.Image:
        """One whole image, upright and in RGB."""
        stored = self.images[row]
        if isinstance(stored, np.ndarray):
            return upright_rgb(Image.fromarray(stored), self.name(row))
        return open_picture(str(stored))

    def box(self, row: int) -> np.ndarray | None:
        return None if self.boxes is None or np.isnan(self.boxes[row]).any() else self.boxes[row]

    def subject(self, row: int) -> Image.Image:
        """The part of an image that its box holds, or all of it."""
        picture = self.picture(row)
        if (box := self.box(row)) is None:
            return picture
        left, top, right, bottom = box.round().clip(0, picture.size * 2).astype(int).tolist()
        if min(right - left, bottom - top) < 2:
            raise InputError(
                f"{self.name(row)}: the box {box.tolist()} holds next to nothing of an image of size "
                f"{picture.size}; expected left, top, right and bottom in pixels"
            )
        return picture.crop((left, top, right, bottom))


@dataclass(frozen=True)
class Domain:
    """A data set: its splits among SPLITS."""

    path: Path
    splits: dict[str, ImageSet]
    id_names: tuple[str, ...] | None = None  # what each id stands for, where the ids were text
    given_name: str = ""
    layout: str = "arrays"  # how it was read
    doubt: str | None = None  # why its labels cannot be trusted; work that needs none goes on
    left_out: int = 0  # images that the pattern or the splits do not take
    camera_names: tuple[str, ...] | None = None  # as `id_names`

    @property
    def name(self) -> str:
        own = fixed_part(self.path).resolve().name.removesuffix(".npz").removesuffix(".csv")
        return self.given_name or printable(own)

    @property
    def ids(self) -> np.ndarray:
        """Those of all splits that have them."""
        columns = [part.ids for part in self.splits.values() if part.ids is not None]
        return np.concatenate([np.empty(0, np.int64), *columns])

    @property
    def test_name(self) -> str:
        """The split to score. A competition's test images come without labels."""
        has_test = self.has_labelled("test") and np.any(self.splits["test"].ids != -1)
        return "val" if self.has_labelled("val") and not has_test else "test"

    def check_labels(self) -> None:
        if self.doubt:
            raise InputError(f"{self.path}: {self.doubt}")

    def split(self, name: str, *, labelled: bool = False) -> ImageSet:
        if labelled:
            self.check_labels()
        if not (images := self.splits.get(name)):
            found = ", ".join(k for k, v in self.splits.items() if len(v)) or "none"
            raise InputError(f"{self.path}: has no {name} images (splits found: {found})")
        if labelled and images.ids is None:
            raise InputError(f"{self.path}: the {name} images need ids, and have none")
        return images

    def has_labelled(self, *names: str) -> bool:
        labelled = {name for name, part in self.splits.items() if part and part.ids is not None}
        return not self.doubt and labelled.issuperset(names)


def fixed_part(path: Path) -> Path:
    """The path itself, or the folder in which a pattern starts."""
    while re.search(r"[*{]", str(path)) and not path.exists():
        path = path.parent
    return path


def labelled_domain(
    path: Path,
    splits: dict[str, ImageSet],
    ids: Mapping[str, Sequence[str]],
    cameras: Mapping[str, Sequence[str]],
    doubt: str | None = None,
) -> Domain:
    """Numbers the ids and cameras that some splits have as text."""
    id_numbers, id_names = numbered(ids, "unknown")
    camera_numbers, camera_names = numbered(cameras)
    parts = {
        split: replace(part, ids=id_numbers.get(split), cameras=camera_numbers.get(split))
        for split, part in splits.items()
    }
    clash = spelling_clash(id_names) or spelling_clash(camera_names)
    return Domain(path, parts, id_names, doubt=doubt or clash, camera_names=camera_names)


def spread_rows(length: int, count: int) -> np.ndarray:
    """Up to `count` different rows, evenly spaced from the first to the last."""
    return np.unique(np.linspace(0, length - 1, count).astype(np.int64))


def as_files(paths: Iterable[str | Path | np.ndarray]) -> np.ndarray:
    return np.fromiter(paths, object)


def from_files(rows: Sequence[tuple[str | Path, int, int]]) -> ImageSet:
    """From (file, id, camera) rows."""
    ids, cameras = np.array([row[1:] for row in rows], np.int64).reshape(-1, 2).T
    return ImageSet(as_files(row[0] for row in rows), ids, cameras)


def concatenate(parts: Sequence[ImageSet]) -> ImageSet:
    """The images, of any sizes, with their boxes, and with ids and cameras if every set has them."""

    def joined(columns: list[Any]) -> np.ndarray | None:
        return None if any(column is None for column in columns) else np.concatenate(columns)

    return ImageSet(
        as_files(image for part in parts for image in part.images),
        joined([part.ids for part in parts]),
        joined([part.cameras for part in parts]),
        joined([np.full((len(p), 4), np.nan) if p.boxes is None else p.boxes for p in parts]),
    )


def without_junk(images: ImageSet) -> ImageSet:
    """Images of the id -1 are not trained on with labels, and not ranked."""
    is_known = np.asarray(images.ids) != -1
    return images if is_known.all() else images.take(is_known)


def identities_to_train(domain: Domain) -> tuple[ImageSet, int]:
    """The training images with their ids numbered from 0 in rising order, and how many those are."""
    known = without_junk(domain.split("train", labelled=True))
    distinct, ids = np.unique(np.asarray(known.ids), return_inverse=True)
    if len(distinct) < 2:
        raise InputError(f"{domain.path}: expected at least two identities to train on")
    return replace(known, ids=ids), len(distinct)
