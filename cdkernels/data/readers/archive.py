"""Reads `.npz` files with keys such as `train_images`, `train_pids` and `train_camids`."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from cdkernels._errors import InputError
from cdkernels.data.image_set import SPLITS, Domain, ImageSet, labelled_domain

MOST_GIB = 64  # unpacked; an archive is held in memory


def _pixels(path: Path, key: str, images: np.ndarray) -> np.ndarray:
    colour = images.ndim == 4 and images.shape[3] in (1, 3, 4)
    if images.dtype != np.uint8 or not (images.ndim == 3 or colour) or 0 in images.shape[1:]:
        raise InputError(
            f"{path}: expected {key} as uint8, N x H x W or N x H x W x 3, got {images.dtype} "
            f"{list(images.shape)}"
        )
    return images[..., 0] if colour and images.shape[3] == 1 else images


def _column(path: Path, arrays: dict[str, np.ndarray], *suffixes: str) -> dict[str, list[str]]:
    """One kind of id, as text, for each split that has it."""
    found = {}
    for split in SPLITS:
        key = next((k for suffix in suffixes if (k := f"{split}_{suffix}") in arrays), None)
        if key is None:
            continue
        if f"{split}_images" not in arrays:
            raise InputError(f"{path}: has {key} but no array {split}_images")
        values, rows = arrays[key], len(arrays[f"{split}_images"])
        whole = values.dtype.kind != "f" or np.array_equal(values, values.round())
        if values.shape != (rows,) or not whole:
            raise InputError(
                f"{path}: expected {key} as {rows} integers or strings, one per image, got "
                f"{values.dtype} {list(values.shape)}"
            )
        found[split] = (
            (values.astype(np.int64) if values.dtype.kind in "bf" else values).astype(str).tolist()
        )
    return found


def _per_face(
    path: Path, arrays: dict[str, np.ndarray], split: str, kind: str, *shape: int
) -> np.ndarray | None:
    values, shape = arrays.get(f"{split}_{kind}"), (len(arrays[f"{split}_images"]), *shape)
    if values is not None and not (
        values.shape == shape and values.dtype.kind in "iuf" and np.isfinite(values).all()
    ):
        raise InputError(
            f"{path}: expected {split}_{kind} as finite numbers, {list(shape)}, got {values.dtype} "
            f"{list(values.shape)}"
        )
    return values


def _arrays(path: Path) -> dict[str, np.ndarray]:
    faults = OSError, ValueError, TypeError, EOFError, OverflowError, zipfile.BadZipFile, zlib.error
    try:
        with np.load(path, allow_pickle=False) as archive:
            size = sum(member.file_size for member in archive.zip.infolist()) / 2**30
            if size <= MOST_GIB:
                return dict(archive)
    except MemoryError as error:
        raise InputError(
            f"{path}: damaged, or its arrays are too large for memory ({error})"
        ) from error
    except faults as error:
        raise InputError(
            f"{path}: not a readable .npz archive of plain arrays ({error})"
        ) from error
    raise InputError(
        f"{path}: unpacks to {size:.0f} GiB, and the limit is {MOST_GIB}; use image files"
    )


def read_archive(path: Path) -> Domain:
    arrays = _arrays(path)
    keys = {split: key for split in SPLITS if (key := f"{split}_images") in arrays}
    if not keys:
        raise InputError(
            f"{path}: expected an array train_images, query_images, gallery_images or test_images, "
            f"found {', '.join(arrays) or 'none'}"
        )
    splits = {
        split: ImageSet(
            _pixels(path, key, arrays[key]),
            boxes=_per_face(path, arrays, split, "boxes", 4),
            landmarks=_per_face(path, arrays, split, "landmarks", 5, 2),
        )
        for split, key in keys.items()
    }
    ids, cameras = _column(path, arrays, "pids", "labels"), _column(path, arrays, "camids")
    return labelled_domain(path, splits, ids, cameras)
