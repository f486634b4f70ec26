"""Decoded images in one memory-mapped file, which processes share and later runs reuse.

A file is named by a digest of the images' contents and of how they were resized, so a changed image
leads to another file. It holds the pixels, each picture's size, and a CRC of both. It gets its name
only once it is whole and on disk, and is checked whenever it is opened.
"""

import hashlib
import math
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

import filelock
import numpy as np
import PIL

from cdkernels._console import progress
from cdkernels._errors import InputError
from cdkernels._files import atomic_file, make_room, mark_in_use
from cdkernels.data.loading.decoding import Decoder

# Raise it when a change to our decoding or to the file's layout would give other bytes.
CACHE_VERSION = 2
ROWS_PER_BLOCK, CRC_BYTES = 512, 4
MOST_GIB = 32  # in one folder, unless CDKERNELS_CACHE_GIB says otherwise

Decoded = tuple[np.ndarray, np.ndarray]  # pixels [N, H, W, 3], and the pictures' sizes [N, 2]


def _shape(decoder: Decoder) -> tuple[int, int, int, int]:
    return len(decoder.images), decoder.framing.height, decoder.framing.width, 3


def pixel_bytes(decoder: Decoder) -> int:
    return math.prod(_shape(decoder))


def _blocks(decoder: Decoder) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    count, *image_shape = _shape(decoder)
    with progress("decoding", count, unit="image", leave=False, delay=1) as bar:
        for start in range(0, count, ROWS_PER_BLOCK):
            rows = np.arange(start, min(start + ROWS_PER_BLOCK, count))
            decoder.fill(rows, block := np.empty((len(rows), *image_shape), np.uint8))
            yield rows, block
            bar.update(len(rows))


def in_memory(decoder: Decoder) -> Decoded:
    pixels = np.empty(_shape(decoder), np.uint8)
    for rows, block in _blocks(decoder):
        pixels[rows] = block
    return pixels, decoder.sizes


def _key(decoder: Decoder) -> str:
    images, framing = decoder.images, decoder.framing
    recipe = f"{CACHE_VERSION} {PIL.__version__} {framing} {Path.home()}".encode()
    boxes = b"" if images.boxes is None else np.asarray(images.boxes, np.float64).tobytes()
    return hashlib.sha256(b"".join([recipe, boxes, *images.image_digests()])).hexdigest()[:32]


def _write(path: Path, decoder: Decoder) -> None:
    """By plain writes: through a map, a full disk would be a bus error."""
    with atomic_file(path, is_private=True) as file:
        mark_in_use(file)
        checksum = 0
        for _, block in _blocks(decoder):
            file.write(block.data)
            checksum = zlib.crc32(block.data, checksum)
        file.write(sizes := decoder.sizes.astype("<i8").tobytes())
        file.write(zlib.crc32(sizes, checksum).to_bytes(CRC_BYTES, "little"))
        if _key(decoder) != path.stem:
            raise InputError("an image changed while the images were being decoded; try again")


def _open(path: Path, decoder: Decoder) -> Decoded | None:
    """None unless the file is there and whole."""
    pixels_end = pixel_bytes(decoder)
    if not path.exists() or path.stat().st_size != pixels_end + decoder.sizes.nbytes + CRC_BYTES:
        return None
    with path.open("rb") as file:
        mark_in_use(file)  # the map keeps the file open, and so the mark
        contents = np.asarray(np.memmap(file, np.uint8, mode="r"))
    checksum = int.from_bytes(contents[-CRC_BYTES:].data, "little")
    if zlib.crc32(contents[:-CRC_BYTES].data) != checksum:
        return None
    sizes = np.frombuffer(contents[pixels_end:-CRC_BYTES].tobytes(), "<i8").reshape(-1, 2)
    return contents[:pixels_end].reshape(_shape(decoder)), sizes


def _most_bytes() -> float:
    try:
        return float(os.environ.get("CDKERNELS_CACHE_GIB", MOST_GIB)) * 2**30
    except ValueError as error:
        raise InputError(f"CDKERNELS_CACHE_GIB: expected a number, such as 64 ({error})") from error


def in_folder(decoder: Decoder, folder: Path) -> Decoded:
    """Of several processes, the first decodes while the others wait for its file."""
    path = folder / f"{_key(decoder)}.pixels"
    if decoded := _open(path, decoder):
        return decoded
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # the images may be private
    with filelock.FileLock(path.with_suffix(".lock")):
        if not (decoded := _open(path, decoder)):
            files = folder.glob("?" * 32 + ".pixels*")  # with a killed run's partial ones
            make_room(files, _most_bytes() - pixel_bytes(decoder))
            _write(path, decoder)
            decoded = _open(path, decoder)
    if decoded is None:
        raise OSError(f"{path} does not read back as it was written")
    return decoded
