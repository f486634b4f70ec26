"""Finds image files, and reads the whitespace-separated lists that name them."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from cdkernels._errors import InputError
from cdkernels._files import read_text

# Formats that Pillow cannot open are among them, so that such a file is named and not left out.
_IMAGE = re.compile(
    r"\.(jpe?g|jpe|jfif|png|bmp|gif|tiff?|webp|avif|hei[cf]|p[pgn]m)$", re.IGNORECASE
)


def is_image(name: str) -> bool:
    return bool(_IMAGE.search(name))


def contents(folder: str | Path) -> tuple[list[str], list[str]]:
    """The sorted names of a folder's images and of its folders, without hidden and system ones."""
    with os.scandir(folder) as scan:
        entries = [e for e in scan if e.name[0] != "." and e.name not in ("__MACOSX", "@eaDir")]
    images = sorted(e.name for e in entries if is_image(e.name) and not e.is_dir())
    return images, sorted(e.name for e in entries if e.is_dir())


def images_below(folder: str | Path) -> list[str]:
    images, folders = contents(folder)
    deeper = [file for name in folders for file in images_below(f"{folder}/{name}")]
    return [f"{folder}/{name}" for name in images] + deeper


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
