"""Keeps a command's outputs from replacing its inputs, or the files that belong to other results."""

import contextlib
import glob
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cdkernels._errors import InputError
from cdkernels._files import is_run_folder

if TYPE_CHECKING:
    from cdkernels.data.named import NamedImages

# A result NAME.SUFFIX has companions NAME.ENDING.
COMPANIONS = {".names.csv": ".npy", ".origin.json": ".npy", ".no-face.csv": ".csv"}
_RUN_FILES = ("checkpoint.pt", "settings.json", "metrics.jsonl", "results.json")


def _is_features(file: Path) -> bool:
    with file.open("rb") as contents:
        return contents.read(6) == b"\x93NUMPY"


def _owners(out: Path) -> Iterator[Path]:
    """The results whose companion this file is. Features need not be named .npy."""
    for ending, suffix in COMPANIONS.items():
        if out.name.endswith(ending):
            stem = out.name.removesuffix(ending)
            for file in out.parent.glob(f"{glob.escape(stem)}*"):
                if (
                    file.stem == stem
                    and file.is_file()
                    and (_is_features(file) if suffix == ".npy" else file.suffix == suffix)
                ):
                    yield file
    if (out.name in _RUN_FILES and is_run_folder(out.parent)) or (
        out.parent.name == "stages" and is_run_folder(out.parent.parent)
    ):
        yield out.parent


def _files_read(given: Path, out: Path) -> Iterator[Path]:
    """The files of an input that could be this output. Images are listed only if it is one."""
    path = given if given.exists() else Path(str(given).partition(":")[2] or given)  # LAYOUT:PATH
    yield path
    if path.suffix == ".npy":
        from cdkernels.inference.embeddings import source_of

        yield from _files_read(Path(source), out) if (source := source_of(path)) else ()
        return
    is_list = out.suffix in (".txt", ".json") and not out.name.endswith(tuple(COMPANIONS))
    if is_list and out.resolve().is_relative_to(path.resolve()):
        yield out  # such as a benchmark's lists
    if out.suffix.lower() not in (".csv", ".npy", ".txt", ".json", ".onnx", ".pt", ".pt2", ".pth"):
        from cdkernels.data.named import named_images

        with contextlib.suppress(InputError):  # the command itself reports that
            images = None if is_run_folder(path) else named_images(given)
            for part in images.parts if images else ():
                yield from (Path(file) for file in part.images if isinstance(file, str | Path))


def refuse_overwriting(outputs: Sequence[Path | None], inputs: Sequence[Path | str | None]) -> None:
    """The first output is the result. Those after it may be its own companions."""
    wanted = [out for out in outputs if out is not None]
    if len({out.resolve() for out in wanted}) < len(wanted):
        raise InputError(f"{wanted[0]}: two outputs would be the same file")
    for out in filter(Path.exists, wanted):
        for file in (file for given in inputs if given for file in _files_read(Path(given), out)):
            if file.exists() and out.samefile(file):
                raise InputError(f"{out} would overwrite an input")
        if owner := next((o for o in _owners(out.resolve()) if o != wanted[0].resolve()), None):
            raise InputError(
                f"{out} would overwrite an input of other commands: it belongs to {owner}"
            )


def check_is_new_folder(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(
            f"{folder} is not an empty folder, and clusters must not mix with what is there"
        )


def check_is_outside(folder: Path, images: "NamedImages") -> None:
    if Path(images.origin).is_dir() and folder.resolve().is_relative_to(
        Path(images.origin).resolve()
    ):
        raise InputError(
            f"{folder} lies within {images.origin}, which would then hold each image twice"
        )


def link_into_folders(folder: Path, labels: np.ndarray, images: "NamedImages") -> None:
    """A folder for each label, which appears whole or not at all. Rows keep the names apart.

    A box or an array has no file of its own, and is saved as one.
    """
    whole, folder = images.joined(), folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        for row, label in enumerate(labels.tolist()):
            (own := Path(scratch, "clusters", str(label))).mkdir(parents=True, exist_ok=True)
            stored, has_box = (
                whole.images[row],
                whole.boxes is not None and not np.isnan(whole.boxes[row]).any(),
            )
            if has_box or isinstance(stored, np.ndarray):
                whole.subject(row).save(own / f"row{row}.png")
            else:
                (own / f"row{row}-{Path(stored).name[-60:]}").symlink_to(Path(stored).resolve())
        if folder.exists():
            folder.rmdir()
        Path(scratch, "clusters").rename(folder)
