"""Reads `.npz` files with keys such as `train_images`, `train_pids` and `train_camids`."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from cdkernels._errors import InputError
from cdkernels.data.image_set import SPLITS, Domain, ImageSet, labelled_domain
from cdkernels.data.labels import plain_word, split_named
from cdkernels.data.readers.columns import CAMERA_COLUMNS

MOST_GIB = 64  # unpacked; an archive is held in memory


def _unfit(key: str, values: np.ndarray, expected: str) -> InputError:
    return InputError(f"expected {key} as {expected}, got {values.dtype} {list(values.shape)}")


def _pixels(key: str, images: np.ndarray) -> np.ndarray:
    colour = images.ndim == 4 and images.shape[3] in (1, 3, 4)
    if images.dtype != np.uint8 or not (images.ndim == 3 or colour) or 0 in images.shape[1:]:
        raise _unfit(key, images, "uint8, N x H x W or N x H x W x 3")
    return images[..., 0] if colour and images.shape[3] == 1 else images


def _as_texts(values: np.ndarray) -> list[str] | None:
    """None unless all are whole numbers, or text that is not blank."""
    if values.dtype.kind in "bf" and np.isfinite(values).all() and not (values % 1).any():
        values = values.astype(np.int64)
    if values.dtype.kind == "S":
        values = np.char.decode(values, errors="backslashreplace")
    texts = values.astype(str).tolist() if values.dtype.kind in "iuU" else [""]
    return texts if all(texts) else None


def _column(arrays: dict[str, np.ndarray], *suffixes: str) -> dict[str, list[str]]:
    """One kind of id, as text, for each split that has it."""
    found = {}
    for split in SPLITS:
        if key := next((k for suffix in suffixes if (k := f"{split}_{suffix}") in arrays), None):
            if f"{split}_images" not in arrays:
                raise InputError(f"has {key} but no array {split}_images")
            values, rows = arrays[key], len(arrays[f"{split}_images"])
            if values.shape != (rows,) or (texts := _as_texts(values)) is None:
                raise _unfit(key, values, f"{rows} integers or strings, one per image")
            found[split] = texts
    return found


def _image_set(arrays: dict[str, np.ndarray], split: str) -> ImageSet:
    pixels, geometry = _pixels(f"{split}_images", arrays[f"{split}_images"]), {}
    for kind, shape in (("boxes", (len(pixels), 4)), ("landmarks", (len(pixels), 5, 2))):
        if (values := arrays.get(f"{split}_{kind}")) is not None:
            are_finite = values.dtype.kind in "iuf" and np.isfinite(values).all()
            if values.shape != shape or not are_finite:
                raise _unfit(f"{split}_{kind}", values, f"finite numbers, {list(shape)}")
            geometry[kind] = values
    return ImageSet(pixels, **geometry)


def _usual_key(key: str) -> str:
    """Such as val_camids for valid_cameras."""
    start, _, kind = key.partition("_")
    is_cameras = plain_word(kind).removesuffix("s") in CAMERA_COLUMNS
    return f"{split_named(start) or start}_{'camids' if is_cameras else kind}"


def _arrays(path: Path) -> dict[str, np.ndarray]:
    faults = OSError, ValueError, TypeError, EOFError, OverflowError, zipfile.BadZipFile, zlib.error
    try:
        with np.load(path, allow_pickle=False) as archive:
            size = sum(member.file_size for member in archive.zip.infolist()) / 2**30
            if size <= MOST_GIB:
                return dict(archive)
    except MemoryError as error:
        raise InputError(f"damaged, or its arrays are too large for memory ({error})") from error
    except faults as error:
        raise InputError(f"not a readable .npz archive of plain arrays ({error})") from error
    raise InputError(f"unpacks to {size:.0f} GiB, and the limit is {MOST_GIB}; use image files")


def read_archive(path: Path) -> Domain:
    try:
        given = _arrays(path)
        arrays = {_usual_key(key): values for key, values in given.items()} | given
        splits = {name: _image_set(arrays, name) for name in SPLITS if f"{name}_images" in arrays}
        if not splits:
            wanted = "train_images, query_images, gallery_images or test_images"
            raise InputError(f"expected an array {wanted}, found {', '.join(given) or 'none'}")
        ids, cameras = _column(arrays, "pids", "labels"), _column(arrays, "camids")
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return labelled_domain(path, splits, ids, cameras)
