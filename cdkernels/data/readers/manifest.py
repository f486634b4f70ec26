"""Reads a CSV manifest: `path`, and optionally `id`, `camera`, `split`, a box and landmarks."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from cdkernels._console import say
from cdkernels._errors import InputError
from cdkernels.data.image_set import SPLITS, Domain, ImageSet, as_files, labelled_domain
from cdkernels.data.labels import SPLIT_WORDS, plain_word
from cdkernels.data.readers import table
from cdkernels.data.readers.listing import listed_file

BOX = ("left", "top", "right", "bottom")
LANDMARKS = tuple(f"{axis}{point}" for point in range(1, 6) for axis in "xy")
_SUFFIXES = ("", "id", "name", "label", "index", "idx", "number", "num", "no")
_SUBJECTS = (
    "identity",
    "individual",
    "person",
    "subject",
    "vehicle",
    "animal",
    "label",
    "emotion",
    "expression",
)
# The names of the columns that give each label. `image_id` numbers the rows, and is not among them.
_CLASS_COLUMNS = [f"class{suffix}" for suffix in _SUFFIXES]
ID_COLUMNS = [
    "id",
    "pid",
    "vid",
    "reid",
    *(a + b for a in _SUBJECTS for b in _SUFFIXES),
    *_CLASS_COLUMNS,
]
_CAMERA_COLUMNS = [a + b for a in ("camera", "cam") for b in _SUFFIXES]
# The ways to give a box, and whether each ends with a width and a height.
_BOX_COLUMNS: dict[tuple[str, ...], bool] = {
    BOX: False,
    ("xmin", "ymin", "xmax", "ymax"): False,
    ("bbox",): True,
    **{
        (f"{p}x", f"{p}y", p + w, p + h): True
        for p in ("", "bbox")
        for w, h in (("w", "h"), ("width", "height"))
    },
}

Row = tuple[str, dict[str, str]]  # its place, for messages, and its cells by column


def _label_column(rows: list[Row], names: list[str]) -> tuple[str, str | None]:
    """The first of these columns that is filled, and a doubt if another groups the rows differently."""
    columns = {name: [cells[name] for _, cells in rows] for name in names if name in rows[0][1]}
    columns = {name: values for name, values in columns.items() if any(values)}
    if identities := {
        name: values for name, values in columns.items() if name not in _CLASS_COLUMNS
    }:
        numbers_rows = len(set(columns.get("id", ()))) == len(rows) > 1
        if numbers_rows and len(identities) > 1:
            del identities["id"]
        if not (numbers_rows and "id" in identities):
            columns = identities
    first = next(iter(columns), "")
    for name, values in columns.items():
        if (
            not len(set(zip(columns[first], values, strict=True)))
            == len(set(values))
            == len(set(columns[first]))
        ):
            return (
                first,
                f"the columns {first} and {name} disagree; rename the one that is not meant",
            )
    return first, None


def _rows(path: Path) -> list[Row]:
    (place, header), rows = table.read_table(path, "path")
    if twice := next((name for name in header if name and header.count(name) > 1), None):
        raise InputError(f"{place}: two columns give the {twice}")
    for group in (BOX, LANDMARKS):
        if 0 < len(absent := [name for name in group if name not in header]) < len(group):
            raise InputError(f"{place}: expected all of {', '.join(group)}; {absent[0]} is absent")
    return [(place, dict(zip(header, cells, strict=True))) for place, cells in rows]


def _labels(parts: dict[str, list[Row]], column: str) -> dict[str, list[str]]:
    """For the splits that fill the column. A split fills it in every row or in none."""
    filled = {
        split: rows
        for split, rows in parts.items()
        if column and any(cells[column] for _, cells in rows)
    }
    for place, cells in (row for rows in filled.values() for row in rows):
        if not cells[column]:
            raise InputError(f"{place}: {column} is blank, but other rows of its split have one")
        if re.search("[\r\n]", cells[column]):
            raise InputError(f"{place}: {column} goes on in the next line; is a quote not closed?")
    return {split: [cells[column] for _, cells in rows] for split, rows in filled.items()}


def _pixels(row: Row, columns: Sequence[str]) -> list[float]:
    place, cells = row
    texts = {name: cells[name] for name in columns}
    if columns == ("bbox",):
        if len(values := re.findall(r"[^][(),;\s]+", cells["bbox"])) != 4:
            raise InputError(
                f"{place}: expected bbox as [x, y, width, height], got {cells['bbox']!r}"
            )
        texts = dict(zip(("x", "y", "width", "height"), values, strict=True))
    for name, text in texts.items():
        if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d\d?)?", text):
            raise InputError(f"{place}: expected {name} in pixels, such as 41.5, got {text!r}")
    return list(map(float, texts.values()))


def _boxes(rows: list[Row], columns: tuple[str, ...]) -> np.ndarray:
    boxes = np.array(
        [_pixels(row, columns) if any(map(row[1].get, columns)) else [math.nan] * 4 for row in rows]
    )
    boxes[:, 2:] += boxes[:, :2] * _BOX_COLUMNS[columns]
    return boxes


def read_manifest(path: Path) -> Domain:
    every_row = _rows(path)
    parts: dict[str, list[Row]] = {}
    for place, cells in every_row:
        if (split := SPLIT_WORDS.get(plain_word(word := cells.get("split", "train")))) is None:
            raise InputError(f"{place}: expected a split among {', '.join(SPLITS)}, got {word!r}")
        parts.setdefault(split, []).append((place, cells))
    (id_column, id_doubt), (camera_column, camera_doubt) = (
        _label_column(every_row, names) for names in (ID_COLUMNS, _CAMERA_COLUMNS)
    )
    box = next((names for names in _BOX_COLUMNS if set(names) <= set(every_row[0][1])), ())
    used = "", "path", "split", id_column, camera_column, *box, *LANDMARKS
    if unused := [name for name in every_row[0][1] if name not in used]:
        say(f"{path}: not using the columns {', '.join(unused)}")
    splits, folder = {}, str(path.parent)
    ids, cameras = _labels(parts, id_column), _labels(parts, camera_column)
    for split, rows in parts.items():
        files = as_files(listed_file(place, folder, cells["path"]) for place, cells in rows)
        points = None
        if any(cells.get(name) for _, cells in rows for name in LANDMARKS):
            points = np.reshape([_pixels(row, LANDMARKS) for row in rows], (-1, 5, 2))
        splits[split] = ImageSet(files, boxes=_boxes(rows, box) if box else None, landmarks=points)
    domain = labelled_domain(path, splits, ids, cameras)
    return replace(domain, doubt=id_doubt or camera_doubt or domain.doubt)
