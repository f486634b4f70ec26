"""Reads a CSV manifest: `path`, and optionally `id`, `camera`, `split`, a box and landmarks."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cdkernels._console import say, warn
from cdkernels._errors import InputError
from cdkernels.data.image_set import SPLITS, Domain, ImageSet, as_files
from cdkernels.data.labels import SPLIT_WORDS, numbered, plain_word
from cdkernels.data.readers import table
from cdkernels.data.readers.listing import listed_file

BOX = ("left", "top", "right", "bottom")
LANDMARKS = tuple(f"{axis}{point}" for point in range(1, 6) for axis in "xy")
COLUMNS = ("path", "id", "camera", "split", *BOX, *LANDMARKS)
_SAME_NAMES = dict.fromkeys(("label", "class", "pid"), "id")
_SAME_NAMES |= dict.fromkeys(("cam", "camid", "cameraid"), "camera")
# These count where the file has none of the names above. `image_id` numbers rows, and is not among them.
_OTHER_NAMES = {
    "id": re.compile(
        r"(identity|individual|person|subject|vehicle|animal|class|label|emotion|expression)"
        r"(id|name|label|index|idx|number|no)?|vid|reid"
    ),
    "camera": re.compile(r"cam(era)?(name|label|index|idx|number|num|no)"),
}

Row = tuple[str, dict[str, str]]  # its place, for messages, and its cells by column


def _with_other_names(path: Path, header: list[str], rows: list[table.Row]) -> list[str]:
    header = list(header)
    for column, pattern in _OTHER_NAMES.items():
        others = [name for name in header if pattern.fullmatch(name)]
        if others and column in header:
            index = header.index(column)
            if len({cells[index] for _, cells in rows}) < len(rows) or len(rows) == 1:
                continue
            warn(
                f"{path}: its {column} column differs in every row, so it is taken to number the rows"
            )
            header[index] = "rownumber"
        if len(others) == 1:
            header[header.index(others[0])] = column
        elif others:
            warn(
                f"{path}: any of {', '.join(others)} could give the {column}; rename one to {column}"
            )
    return header


def _rows(path: Path) -> list[Row]:
    (place, names), rows = table.read_table(path, "path")
    header = [_SAME_NAMES.get(name, name) for name in names]
    if twice := next((name for name in COLUMNS if header.count(name) > 1), None):
        raise InputError(f"{place}: two columns give the {twice}")
    for group in (BOX, LANDMARKS):
        if 0 < len(absent := [name for name in group if name not in header]) < len(group):
            raise InputError(f"{place}: expected all of {', '.join(group)}; {absent[0]} is absent")
    header = _with_other_names(path, header, rows)
    if unused := [name for name in header if name and name not in COLUMNS]:
        say(f"{path}: not using the columns {', '.join(unused)}")
    labels = [index for index, name in enumerate(header) if name in ("id", "camera")]
    for place, cells in rows:
        if any("\n" in cells[index] or "\r" in cells[index] for index in labels):
            raise InputError(
                f"{place}: an id or camera goes on in the next line; is a quote not closed?"
            )
    return [(place, dict(zip(header, cells, strict=True))) for place, cells in rows]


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
        if (split := SPLIT_WORDS.get(plain_word(word := cells.get("split", "train")))) is None:
            raise InputError(f"{place}: expected a split among {', '.join(SPLITS)}, got {word!r}")
        parts.setdefault(split, []).append((place, cells))

    def column(key: str) -> tuple[dict[str, np.ndarray], tuple[str, ...] | None]:
        filled = {
            s: [c[key] for _, c in rows] for s, rows in parts.items() if _is_filled(rows, key)
        }
        return numbered(filled, f"{path}: the {key}s")

    (ids, names), (cameras, _) = column("id"), column("camera")
    splits, folder = {}, str(path.parent)
    for split, rows in parts.items():
        files = as_files(listed_file(place, folder, cells["path"]) for place, cells in rows)
        boxes = np.array([_pixels(row, BOX) for row in rows]) if BOX[0] in rows[0][1] else None
        points = None
        if any(cells.get(name) for _, cells in rows for name in LANDMARKS):
            points = np.reshape([_pixels(row, LANDMARKS) for row in rows], (-1, 5, 2))
        splits[split] = ImageSet(files, ids.get(split), cameras.get(split), boxes, points)
    return Domain(path, splits, names)
