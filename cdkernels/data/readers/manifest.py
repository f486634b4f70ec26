"""Reads a CSV manifest: `path`, and optionally `id`, `camera`, `split`, a box and landmarks."""

import math
import re
from collections.abc import Collection, Sequence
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
    **{tuple(p + side for side in ("left", "top", "width", "height")): True for p in ("", "bb")},
    **{
        (f"{p}x", f"{p}y", p + w, p + h): True
        for p in ("", "bbox")
        for w, h in (("w", "h"), ("width", "height"))
    },
}

_BOX_CURE = "A box is read from left, top, right and bottom, or from bbox as [x, y, width, height]"
_SPLIT_COLUMNS = ("subset", "usage", "partition", "set")  # beside `split`, if they hold split words

Row = tuple[str, dict[str, str]]  # its place, for messages, and its cells by column


class _PartlyBlank(InputError):
    pass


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


def _box_columns(header: Collection[str]) -> tuple[str, ...]:
    return next((names for names in _BOX_COLUMNS if set(names) <= set(header)), ())


def _split_column(rows: list[Row]) -> str:
    present = [name for name in _SPLIT_COLUMNS if name in rows[0][1] and "split" not in rows[0][1]]
    fitting = (n for n in present if all(plain_word(cells[n]) in SPLIT_WORDS for _, cells in rows))
    return next(fitting, "split")


def _rows(path: Path) -> list[Row]:
    (place, header), rows = table.read_table(path, "path")
    if twice := next((name for name in header if name and header.count(name) > 1), None):
        raise InputError(f"{place}: two columns give the {twice}")
    for group in (LANDMARKS,) if _box_columns(header) else (BOX, LANDMARKS):
        if 0 < len(absent := [name for name in group if name not in header]) < len(group):
            raise InputError(
                f"{place}: expected all of {', '.join(group)}; {absent[0]} is absent. {_BOX_CURE}"
            )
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
            raise _PartlyBlank(f"{place}: {column} is blank, but other rows of its split have one")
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
    split_column = _split_column(every_row)
    for place, cells in every_row:
        if (split := SPLIT_WORDS.get(plain_word(word := cells.get(split_column, "train")))) is None:
            raise InputError(f"{place}: expected a split among {', '.join(SPLITS)}, got {word!r}")
        parts.setdefault(split, []).append((place, cells))
    (id_column, id_doubt), (camera_column, camera_doubt) = (
        _label_column(every_row, names) for names in (ID_COLUMNS, _CAMERA_COLUMNS)
    )
    box = _box_columns(every_row[0][1])
    used = "", "path", split_column, id_column, camera_column, *box, *LANDMARKS
    if unused := [name for name in every_row[0][1] if name not in used]:
        say(f"{path}: not using the columns {', '.join(unused)}")
    paths_repeat = len({cells["path"] for _, cells in every_row}) < len(every_row)
    if paths_repeat and not box and any(re.search("box|^bb|^x", name) for name in unused):
        raise InputError(
            f"{path}: several rows share an image, and seem to have boxes. {_BOX_CURE}"
        )
    if id_column in _CLASS_COLUMNS and (
        tracks := [name for name in unused if name.startswith("track")]
    ):
        id_doubt = f"either {tracks[0]} or {id_column} could be meant; rename that one to id"
    splits, folder = {}, str(path.parent)
    try:
        ids = _labels(parts, id_column)
    except _PartlyBlank as blank:  # work that needs no ids goes on
        ids, id_doubt = {}, str(blank).removeprefix(f"{path}, ")
    cameras = _labels(parts, camera_column)
    for split, rows in parts.items():
        files = as_files(listed_file(place, folder, cells["path"]) for place, cells in rows)
        points = None
        if any(cells.get(name) for _, cells in rows for name in LANDMARKS):
            points = np.reshape([_pixels(row, LANDMARKS) for row in rows], (-1, 5, 2))
        splits[split] = ImageSet(files, boxes=_boxes(rows, box) if box else None, landmarks=points)
    domain = labelled_domain(path, splits, ids, cameras)
    return replace(domain, doubt=id_doubt or camera_doubt or domain.doubt)
