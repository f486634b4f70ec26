"""Reads a CSV manifest: `path`, and optionally `id`, `camera`, `split`, a box and landmarks."""

import csv
import io
import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cdkernels._console import say
from cdkernels._errors import InputError
from cdkernels._files import read_text
from cdkernels.data.image_set import SPLITS, Domain, ImageSet, as_files, numbered
from cdkernels.data.listing import listed_file

BOX = ("left", "top", "right", "bottom")
LANDMARKS = tuple(f"{axis}{point}" for point in range(1, 6) for axis in "xy")
COLUMNS = ("path", "id", "camera", "split", *BOX, *LANDMARKS)
_OTHER_NAMES = {
    "label": "id",
    "class": "id",
    "pid": "id",
    "cam": "camera",
    "camid": "camera",
    "cameraid": "camera",
}

Row = tuple[str, dict[str, str]]  # its place, for messages, and its cells by column


def _columns(cells: Sequence[str]) -> list[str]:
    names = [re.sub(r"[\W_]", "", cell).lower() for cell in cells]
    return [_OTHER_NAMES.get(name, name) for name in names]


def _header(path: Path, lines: list[str]) -> tuple[int, str]:
    """The index and the separator of the first line that has a column `path`."""
    for index, line in enumerate(lines[:50]):
        for separator in sorted(",;\t", key=line.count, reverse=True):
            if "path" in _columns(line.split(separator)):
                return index, separator
    raise InputError(
        f"{path}, line 1: expected a header with a column named path, in UTF-8 and separated by "
        f"commas, semicolons or tabs, got {''.join(lines[:1]).strip()[:60]!r}"
    )


def _rows(path: Path) -> list[Row]:
    lines = io.StringIO(read_text(path)).readlines()
    first, separator = _header(path, lines)
    reader = csv.reader(lines[first:], delimiter=separator, skipinitialspace=True)
    rows, place = [], f"{path}, line {first + 1}"
    try:
        header = _columns(next(reader))
        if twice := next((name for name in COLUMNS if header.count(name) > 1), None):
            raise InputError(f"{place}: two columns give the {twice}")
        for group in (BOX, LANDMARKS):
            if 0 < len(absent := [name for name in group if name not in header]) < len(group):
                raise InputError(
                    f"{place}: expected all of {', '.join(group)}; {absent[0]} is absent"
                )
        if unused := [name for name in header if name and name not in COLUMNS]:
            say(f"{path}: not using the columns {', '.join(unused)}")
        for cells in reader:
            place, cells = f"{path}, line {first + reader.line_num}", [c.strip() for c in cells]
            if any(cells[len(header) :]):
                raise InputError(f"{place}: {len(cells)} cells under {len(header)} columns")
            if any(cells):
                rows.append((place, dict(zip(header, cells + [""] * len(header), strict=False))))
    except csv.Error as error:
        raise InputError(f"{place}: the next row is not valid CSV ({error})") from error
    if not rows:
        raise InputError(f"{path}: has a header and no rows")
    return rows


def _is_filled(rows: list[Row], column: str) -> bool:
    """A split fills a column in every row or in none."""
    blank = [place for place, cells in rows if not cells.get(column)]
    if 0 < len(blank) < len(rows):
        raise InputError(f"{blank[0]}: {column} is blank, but other rows of its split have one")
    return not blank


def _pixels(row: Row, columns: Sequence[str]) -> list[float]:
    place, cells = row
    if columns == BOX and not any(cells.get(name) for name in BOX):
        return [math.nan] * 4
    for name in columns:
        if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d\d?)?", cells[name]):
            raise InputError(
                f"{place}: expected {name} in pixels, such as 41.5, got {cells[name]!r}"
            )
    return [float(cells[name]) for name in columns]


def read_manifest(path: Path) -> Domain:
    parts: dict[str, list[Row]] = {}
    for place, cells in _rows(path):
        if (split := cells.get("split", "train").lower()) not in SPLITS:
            raise InputError(f"{place}: expected a split among {', '.join(SPLITS)}, got {split!r}")
        parts.setdefault(split, []).append((place, cells))
    (ids, names), (cameras, _) = (
        numbered(
            {s: [c[key] for _, c in rows] for s, rows in parts.items() if _is_filled(rows, key)}
        )
        for key in ("id", "camera")
    )
    splits, folder = {}, str(path.parent)
    for split, rows in parts.items():
        files = as_files(listed_file(place, folder, cells["path"]) for place, cells in rows)
        boxes = np.array([_pixels(row, BOX) for row in rows]) if BOX[0] in rows[0][1] else None
        points = None
        if any(cells.get(name) for _, cells in rows for name in LANDMARKS):
            points = np.reshape([_pixels(row, LANDMARKS) for row in rows], (-1, 5, 2))
        splits[split] = ImageSet(files, ids.get(split), cameras.get(split), boxes, points)
    return Domain(path, splits, names)
