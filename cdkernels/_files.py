"""Text in, and files out that are written whole or not at all."""

import contextlib
import csv
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import IO

import numpy as np

from cdkernels._errors import InputError


def cache_folder() -> Path:
    if chosen := os.environ.get("CDKERNELS_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "cdkernels")


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is complete and on disk."""
    partial = path.with_name(path.name + ".partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as file:
        file.write(text.encode(errors="surrogateescape"))


def read_text(path: Path, newline: str | None = None) -> str:
    try:
        with path.open(encoding="utf-8-sig", newline=newline) as file:
            return file.read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from error


def open_matrix(path: Path) -> np.ndarray:
    """A .npy file, mapped instead of read."""
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, OverflowError) as error:
        raise InputError(f"{path}: not a .npy file of numbers ({error})") from error
    if array.ndim != 2:
        raise InputError(f"{path}: expected a matrix, got shape {list(array.shape)}")
    return array


def _looks_like_a_formula(text: str) -> bool:
    return text.lstrip("'").lstrip().startswith(("=", "+", "-", "@"))


def as_text_cell(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    return "'" + text if _looks_like_a_formula(text) else text


def from_text_cell(cell: str) -> str:
    return cell.removeprefix("'") if _looks_like_a_formula(cell) else cell


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    # The writer quotes only those line breaks that its terminator has, so it gets both.
    lines: list[str] = []
    csv.writer(SimpleNamespace(write=lines.append)).writerows([header, *rows])
    write_text(path, "".join(line.removesuffix("\r\n") + "\n" for line in lines))
