"""Finds image files, and reads the whitespace-separated lists that name them."""

import collections
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from cdkernels._errors import InputError
from cdkernels._files import is_our_plot, is_run_folder, read_text
from cdkernels.data.pictures import RAW_SUFFIX

DEEPEST = 100

# Formats that Pillow cannot open are among them, so that such a file is named and not left out.
_IMAGE = re.compile(
    r"(?i)\.(jpe?g|jpe|jfif|mpo|png|bmp|gif|tiff?|webp|avif|hei[cf]|hif|jp2|jxl|p[pgn]m)$"
)
# Most plots are PNGs and most photographs are not, so img5.jpg counts as numbered and top5.png does not.
_NUMBERED = re.compile(r"(?i)^\d|\d{3}|\d(?!.*\.png$)")
_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "#recycle", "#snapshot", "@Recycle"}


def is_image(name: str) -> bool:
    return bool(_IMAGE.search(name) or RAW_SUFFIX.search(name))


def _plots_among(files: list[os.DirEntry[str]], entries: int) -> set[str]:
    """Where one format fills a folder, its numbered files are the data, and need not be opened."""
    of_format = collections.Counter(file.name[-3:] for file in files)
    suspects = (
        file
        for file in files
        if 4 * of_format[file.name[-3:]] < entries or not _NUMBERED.search(file.name)
    )
    return {file.name for file in suspects if file.is_file() and is_our_plot(file.path)}


def _undeveloped(others: list[os.DirEntry[str]], images: list[str]) -> list[str]:
    """Raw files count as images, unless the camera or the user has saved a picture of the same name."""
    raws = [entry.name for entry in others if RAW_SUFFIX.search(entry.name) and entry.is_file()]
    developed = {name.partition(".")[0] for name in images} if raws else set()
    return [name for name in raws if name.partition(".")[0] not in developed]


def _check_links(others: list[os.DirEntry[str]]) -> None:
    """A link without a suffix stands for a folder, whose images would be missed."""
    for link in (Path(entry) for entry in others if entry.is_symlink() and "." not in entry.name):
        if not link.exists():
            raise InputError(f"{link}: a link to {link.readlink()}, which does not exist")


def contents(folder: str | Path) -> tuple[list[str], list[str]]:
    """The sorted names of a folder's images and of its folders, without hidden ones, runs and plots."""
    with os.scandir(folder) as scan:
        entries = [e for e in scan if e.name[0] != "." and e.name not in _SYSTEM_FOLDERS]
    files: list[os.DirEntry[str]] = []
    others: list[os.DirEntry[str]] = []
    for entry in entries:
        (files if _IMAGE.search(entry.name) and not entry.is_dir() else others).append(entry)
    _check_links(others)
    plots = _plots_among(files, len(entries))
    images = [e.name for e in files if e.name not in plots]
    folders = [e.name for e in others if e.is_dir() and not is_run_folder(e.path)]
    return sorted(images + _undeveloped(others, images)), sorted(folders)


def _walk(top: str | Path) -> Iterator[tuple[str, list[str]]]:
    """Each folder with its images' names, in sorted order and before its own folders."""
    waiting = [(str(top), 0)]
    while waiting:
        folder, depth = waiting.pop()
        if depth > DEEPEST:
            raise InputError(f"{top}: has folders more than {DEEPEST} deep, which is the limit")
        images, names = contents(folder)
        if names and os.path.islink(folder):  # noqa: PTH114
            _check_is_no_loop(Path(folder))
        yield folder, images
        waiting += [(f"{folder}/{name}", depth + 1) for name in reversed(names)]


def _check_is_no_loop(link: Path) -> None:
    target = link.resolve()
    if any(above.resolve().is_relative_to(target) for above in link.absolute().parents):
        raise InputError(f"{link}: a link to a folder above it, so its images would repeat")


def images_below(top: str | Path) -> list[str]:
    return [f"{folder}/{name}" for folder, images in _walk(top) for name in images]


def holds_images(top: str | Path) -> bool:
    return any(images for _, images in _walk(top))


def list_lines(file: Path) -> Iterator[tuple[str, str]]:
    """(its place, for messages; its text) for each line that is not blank."""
    for number, line in enumerate(read_text(file).split("\n"), start=1):
        if line := line.strip():
            yield f"{file}, line {number}", line


def listed_file(place: str, folder: str | Path, name: str) -> str:
    """The file that a list names relative to `folder`, with either kind of slash."""
    # os.path, because 126,441 Path objects would take a second.
    file = os.path.join(folder, name.replace("\\", "/"))  # noqa: PTH118
    if os.path.isfile(file):  # noqa: PTH113
        return file
    # macOS stores an accent as a character of its own, and spreadsheets do not.
    for form in ("NFC", "NFD"):
        if (other := Path(folder, unicodedata.normalize(form, name).replace("\\", "/"))).is_file():
            return str(other)
    raise InputError(f"{place}: there is no file {file}")


def examples(files: Sequence[str]) -> str:
    """The end of a message, with three of the files."""
    return f" (such as {', '.join(files[:: -(-len(files) // 3)])})" if len(files) else ""
