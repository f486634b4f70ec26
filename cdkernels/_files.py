"""Text in, and files out that are written whole or not at all."""

import contextlib
import csv
import functools
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import IO

import numpy as np

from cdkernels._errors import InputError

if sys.platform != "win32":
    import fcntl


def user_path(given: str | os.PathLike[str]) -> Path:
    """With ~ expanded, as a shell does not after = or `LAYOUT:`. A path that exists wins."""
    # `Path.expanduser` would raise for a name such as ~draft.csv.
    return Path(given if Path(given).exists() else os.path.expanduser(given))  # noqa: PTH111


def picture_path(given: str | os.PathLike[str]) -> Path:
    """Where a plot is written. One without a suffix is a PNG."""
    path = user_path(given)
    return path if path.suffix or not path.name else path.with_suffix(".png")


def cache_folder() -> Path:
    if chosen := os.environ.get("CDKERNELS_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "cdkernels")


def mark_in_use(file: IO[bytes]) -> None:
    """Keeps `make_room` from removing a file while it is open. Windows does that by itself."""
    if sys.platform != "win32":
        fcntl.flock(file, fcntl.LOCK_SH)
    with contextlib.suppress(OSError):  # a cache may be read-only
        os.utime(file.name)


def make_room(files: Iterable[Path], most_bytes: float) -> None:
    """Removes the least recently used files that are not in use, until the others fit."""
    states = {file: file.stat() for file in files if os.access(file, os.R_OK)}
    total = sum(state.st_size for state in states.values())
    for path in sorted(states, key=lambda file: states[file].st_mtime):
        if 0 <= most_bytes < total:
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                if sys.platform != "win32":
                    fcntl.flock(stack.enter_context(path.open("rb")), fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()
                total -= states[path].st_size
    if total > most_bytes:
        raise OSError("the cache would pass its limit, which CDKERNELS_CACHE_GIB sets")


@contextlib.contextmanager
def atomic_files(paths: Sequence[Path], is_private: bool = False) -> Iterator[list[IO[bytes]]]:
    """Files that take the places of `paths` only once all of them are complete and on disk.

    Of several, the last is removed first and renamed last, so no crash leaves it beside newer ones.
    """
    partials = [path.with_name(path.name + ".partial") for path in paths]
    opener = functools.partial(os.open, mode=0o600 if is_private else 0o666)
    paths[0].parent.mkdir(parents=True, exist_ok=True)
    try:
        with contextlib.ExitStack() as stack:
            for partial in partials:
                partial.unlink(missing_ok=True)
            files: list[IO[bytes]] = [
                stack.enter_context(open(p, "xb", opener=opener)) for p in partials
            ]
            yield files
            for file in files:
                file.flush()
                os.fsync(file.fileno())
        for partial, path in zip(partials, paths, strict=True):
            if path.is_dir():
                raise IsADirectoryError(f"{path} is a folder")
            if path.is_file() and not is_private:  # what the user has made private stays so
                shutil.copymode(path, partial)
        if len(paths) > 1:
            paths[-1].unlink(missing_ok=True)
        for partial, path in zip(partials, paths, strict=True):
            partial.replace(path)
    finally:
        for partial in partials:
            partial.unlink(missing_ok=True)


@contextlib.contextmanager
def atomic_file(path: Path, is_private: bool = False) -> Iterator[IO[bytes]]:
    with atomic_files([path], is_private) as (file,):
        yield file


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


def is_matrix_file(path: Path) -> bool:
    """Whether it is named .npy, or is such a file under another name."""
    if path.is_file() and path.suffix.lower() != ".npy":
        with path.open("rb") as contents:
            return contents.read(6) == np.lib.format.MAGIC_PREFIX
    return path.suffix.lower() == ".npy"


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


def csv_text(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    # The writer quotes only those line breaks that its terminator has, so it gets both.
    lines: list[str] = []
    csv.writer(SimpleNamespace(write=lines.append)).writerows([header, *rows])
    return "".join(line.removesuffix("\r\n") + "\n" for line in lines)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    write_text(path, csv_text(header, rows))


PLOT_SIGNATURE = "a plot by cdkernels"


def is_our_plot(file: str) -> bool:
    """Whether a picture has the signature of `plots.figures.save`. WebP keeps that at its end."""
    with contextlib.suppress(OSError), Path(file).open("rb") as contents:  # decoding names a fault
        start = contents.read(1024)
        contents.seek(-min(len(start), 64), os.SEEK_END)
        return PLOT_SIGNATURE.encode() in start + contents.read()
    return False


def is_run_folder(folder: str | Path) -> bool:
    settings = f"{folder}/settings.json"  # a listing asks this of every folder, and Path is slow
    return os.path.isfile(settings) and b'"format_version"' in Path(settings).read_bytes()  # noqa: PTH113
