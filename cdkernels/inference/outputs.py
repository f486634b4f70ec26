"""Keeps outputs from replacing their inputs, or the files that belong to other results."""

import contextlib
import glob
from collections.abc import Iterator, Sequence
from pathlib import Path

from cdkernels._errors import InputError
from cdkernels._files import is_matrix_file, is_run_folder, user_path

# A result NAME.SUFFIX has companions NAME.ENDING.
COMPANIONS = {".names.csv": ".npy", ".origin.json": ".npy", ".no-face.csv": ".csv"}
_RUN_FILES = ("checkpoint.pt", "settings.json", "metrics.jsonl", "results.json")


def _owners(out: Path) -> Iterator[Path]:
    """The results of which this file is a part. Features need not be named .npy."""
    if is_matrix_file(out) and (names := out.with_suffix(".names.csv")).exists():
        yield names
    for ending, suffix in COMPANIONS.items():
        if out.name.endswith(ending):
            stem = out.name.removesuffix(ending)
            for file in out.parent.glob(f"{glob.escape(stem)}*"):
                if (
                    file.stem == stem
                    and file.is_file()
                    and (is_matrix_file(file) if suffix == ".npy" else file.suffix == suffix)
                ):
                    yield file
    if (out.name in _RUN_FILES and is_run_folder(out.parent)) or (
        out.parent.name == "stages" and is_run_folder(out.parent.parent)
    ):
        yield out.parent


def _files_read(given: Path, out: Path) -> Iterator[Path]:
    """The files of an input that could be this output. Images are listed only if it is one."""
    path = given if given.exists() else user_path(str(given).partition(":")[2] or given)
    yield path  # it may have been LAYOUT:PATH
    if is_matrix_file(path):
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
    if len(places := {out.resolve() for out in wanted}) < len(wanted):
        raise InputError(f"{wanted[0]}: two outputs would be the same file")
    for out in filter(Path.exists, wanted):
        for file in (
            file for given in inputs if given for file in _files_read(user_path(given), out)
        ):
            if file.exists() and out.samefile(file):
                raise InputError(f"{out} would overwrite an input")
        if owner := next((o for o in _owners(out.resolve()) if o not in places), None):
            raise InputError(
                f"{out} would overwrite an input of other commands: it belongs to {owner}"
            )
