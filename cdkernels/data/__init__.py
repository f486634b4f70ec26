"""Internal. Data sets on disk, samplers, and the store and preparations that make batches."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from cdkernels._errors import InputError
from cdkernels.data import face_sets, reid_sets
from cdkernels.data.archive import read_archive
from cdkernels.data.folders import read_folders
from cdkernels.data.formatted import read_formatted
from cdkernels.data.image_set import Domain, ImageSet, as_files
from cdkernels.data.listing import images_below, is_image
from cdkernels.data.manifest import read_manifest

# The folders that benchmarks unpack into.
_INNER = (
    "Market-1501-v15.09.15 DukeMTMC-reID PersonX MSMT17_V1 MSMT17_V2 basic AsianMovie_0725_0730"
)
_MARKERS = {
    "meta.json": read_formatted,
    "bounding_box_train": reid_sets.read_three_folders,
    "bounding_box_test": reid_sets.read_three_folders,
    "list_train.txt": reid_sets.read_msmt,
    "list_query.txt": reid_sets.read_msmt,
    reid_sets.UNREAL_LIST: reid_sets.read_unreal,
}


def _reader(path: Path) -> Callable[[], Domain] | None:
    """None for a folder that is in no benchmark's layout."""
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if not path.is_dir():
        return functools.partial(
            read_archive if path.suffix.lower() == ".npz" else read_manifest, path
        )
    for root in (path, *(path / name for name in _INNER.split())):
        for marker, read in _MARKERS.items():
            if (root / marker).exists():
                return functools.partial(read, root)
        if layout := face_sets.find_layout(root):
            return functools.partial(face_sets.read_face_set, root, layout)
    return None


def read_domain(path: str | Path) -> Domain:
    """A data set in any layout. Where there is no test split, val takes its place."""
    read = _reader(Path(path))
    domain = read() if read else read_folders(Path(path))
    if "val" in domain.splits and "test" not in domain.splits:
        return replace(
            domain, splits={"test" if k == "val" else k: v for k, v in domain.splits.items()}
        )
    return domain


def read_images(path: Path, split: str | None = None) -> dict[str, ImageSet]:
    """The images to run a model on: one file, all below a plain folder, or a data set's splits."""
    if path.is_file() and is_image(path.name):
        return {"images": ImageSet(as_files([path]))}
    if split is not None:
        return {split: read_domain(path).split(split)}
    read = _reader(path)
    parts = read().splits if read else {"images": ImageSet(as_files(images_below(path)))}
    if not any(map(len, parts.values())):
        raise InputError(f"{path}: holds no images")
    return {name: part for name, part in parts.items() if len(part)}
