"""Links clustered images into a folder for each cluster."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cdkernels._errors import InputError

if TYPE_CHECKING:
    from cdkernels.data.named import NamedImages


def check_is_new_folder(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(
            f"{folder} is not an empty folder, and clusters must not mix with what is there"
        )


def _link_name(row: int, file: str) -> str:
    return f"row{row}-{Path(file).name[-60:]}"


def check_is_outside(folder: Path, images: "NamedImages") -> None:
    from cdkernels.data.labels import split_named
    from cdkernels.data.readers.folders import has_labelled_splits
    from cdkernels.data.readers.patterns import would_take

    data = Path(images.origin).resolve()
    if split_named(data.name) and has_labelled_splits(data.parent):
        data = data.parent
    if would_take(data, folder.resolve() / "0" / _link_name(0, images.names[0])):
        raise InputError(f"{folder} lies within {data}, which would then hold each image twice")


def link_into_folders(folder: Path, labels: np.ndarray, images: "NamedImages") -> None:
    """A folder for each label, which appears whole or not at all. Rows keep the names apart.

    A box or an array has no file of its own, and is saved as one.
    """
    whole, folder = images.joined(), folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        for row, label in enumerate(labels.tolist()):
            (own := Path(scratch, "clusters", str(label))).mkdir(parents=True, exist_ok=True)
            if isinstance(stored := whole.images[row], np.ndarray) or whole.box(row) is not None:
                whole.subject(row).save(own / f"row{row}.png")
            else:
                (own / _link_name(row, stored)).symlink_to(Path(stored).resolve())
        if folder.exists():
            folder.rmdir()
        Path(scratch, "clusters").rename(folder)
