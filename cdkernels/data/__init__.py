"""Internal. Data sets on disk, samplers, and the loaders that turn them into batches."""

from pathlib import Path

from cdkernels._errors import InputError
from cdkernels.data.archive import read_archive
from cdkernels.data.formatted import read_formatted
from cdkernels.data.image_set import Domain


def read_domain(path: str | Path) -> Domain:
    path = Path(path)
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if (path / "meta.json").exists():
        return read_formatted(path)
    return read_archive(path)
