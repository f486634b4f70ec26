"""Reads a CSV manifest: `path`, and optionally `id`, `camera`, `split`, a box and landmarks."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cdkernels._console import say
from cdkernels._errors import InputError
from cdkernels.data.image_set import Domain, ImageSet, as_files, labelled_domain
from cdkernels.data.readers import columns
from cdkernels.data.readers.columns import BOX, BOX_COLUMNS
from cdkernels.data.readers.listing import listed_file
from cdkernels.data.readers.table import Row, by_split, read_table

LANDMARKS = tuple(f"{axis}{point}" for point in range(1, 6) for axis in "xy")
_BOX_CURE = "Give a box in pixels, as left, top, right and bottom, or as bbox [x, y, width, height]"
_BOX_START = re.compile(r"(bb|b?box)?(x(min|c|cent(er|re))|(c|cent(er|re))x)$")
_FOUR_NUMBERS = re.compile(r"\W*(\d[\d.]*[,;\s]+-?){3}\d")


def _labels(
    parts: dict[str, list[Row]], column: str | None
) -> tuple[dict[str, list[str]], str | None]:
    """For the splits that fill the column. One that fills only some rows gives a doubt instead."""
    labels = {}
    for split, rows in parts.items():
        if column and any(values := columns.column(rows, column)):
            labels[split] = values
            for (place, cells), value in zip(rows, values, strict=True):
                if not value:
                    line, text = place.rpartition(", ")[2], cells[column] or "blank"
                    return {}, f"{line}: {column} is {text}, but other rows of its split have one"
                if re.search("[\r\n]", value):
                    cause = "goes on in the next line; is a quote not closed?"
                    raise InputError(f"{place}: {column} {cause}")
    return labels, None


def _pixels(row: Row, names: Sequence[str]) -> list[float]:
    place, cells = row
    texts = {name: cells[name] for name in names}
    if names == ("bbox",):
        if len(values := re.findall(r"[^][(),;\s]+", cells["bbox"])) != 4:
            raise InputError(
                f"{place}: expected bbox as [x, y, width, height], got {cells['bbox']!r}"
            )
        texts = dict(zip(("x", "y", "width", "height"), values, strict=True))
    for name, text in texts.items():
        if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d\d?)?", text):
            raise InputError(f"{place}: expected {name} in pixels, such as 41.5, got {text!r}")
    return list(map(float, texts.values()))


def _boxes(rows: list[Row], names: tuple[str, ...]) -> np.ndarray:
    sides = (columns.column(rows, name) for name in names)
    boxes = np.full((len(rows), 4), np.nan)
    for index, texts in enumerate(zip(*sides, strict=True)):
        if any(texts):
            boxes[index] = _pixels(rows[index], names)
    boxes[:, 2:] += boxes[:, :2] * BOX_COLUMNS[names]
    return boxes


def _has_other_boxes(rows: list[Row], box: tuple[str, ...], unused: list[str]) -> bool:
    if box:  # Label Studio gives these as percentages of `original_width` and `original_height`
        are_shares = box == ("x", "y", "width", "height") and "originalwidth" in unused
        # Beside another box, a bare x and y may be a place on a map.
        return are_shares or (box[0] == "x" and any(set(unused) >= set(own) for own in BOX_COLUMNS))
    suspects = [name for name in unused if re.search("box|^bb|^x|^crop[xy]$", name)]
    if suspects and len(set(columns.column(rows, "path"))) < len(rows):  # rows share an image
        return True
    lists = [name for name in unused if re.search("box|^xy|rect$", name)]
    has_lists = any(_FOUR_NUMBERS.match(cells[name]) for name in lists for _, cells in rows)
    has_numbered_sides = sum(name[-1].isdigit() for name in lists) >= 4
    has_width = any(re.match("(bb|b?box)?w(idth)?$", name) for name in unused)
    has_start_and_width = has_width and any(map(_BOX_START.match, unused))
    has_centre = {"xcenter", "ycenter"} <= set(unused)
    return has_lists or has_numbered_sides or has_start_and_width or has_centre


def read_manifest(path: Path) -> Domain:
    top, every_row = read_table(path, "path")
    header = every_row[0][1].keys()
    box = next((names for names in BOX_COLUMNS if header >= set(names)), ())
    for group in (LANDMARKS,) if box else (BOX, LANDMARKS):
        absent = [name for name in group if name not in header]
        if absent and len(absent) < len(group) - (group is BOX):  # a lone `top` may be a garment
            expected = f"expected all of {', '.join(group)}"
            raise InputError(f"{top}: {expected}; {absent[0]} is absent. {_BOX_CURE}")
    split_column, split_doubt = columns.split_column(every_row)
    parts = by_split(every_row, split_column or "split")
    id_column, id_doubt = columns.identity_column(every_row)
    camera_column, camera_doubt = columns.first_of(every_row, columns.CAMERA_COLUMNS)
    used = "", "path", split_column, id_column, camera_column, *box, *LANDMARKS
    unused = [name for name in header if name not in used]
    if filled := [name for name in unused if any(columns.column(every_row, name))]:
        say(f"{path}: not using the columns {', '.join(filled)}")
    if _has_other_boxes(every_row, box, unused):
        raise InputError(f"{path}: its rows seem to have boxes of another form. {_BOX_CURE}")
    ids, blank_id = _labels(parts, id_column)
    cameras, blank_camera = _labels(parts, camera_column)
    splits, folder = {}, str(path.parent)
    for split, rows in parts.items():
        files = as_files(listed_file(place, folder, cells["path"]) for place, cells in rows)
        points = None
        if any(cells.get(name) for _, cells in rows for name in LANDMARKS):
            points = np.reshape([_pixels(row, LANDMARKS) for row in rows], (-1, 5, 2))
            if np.abs(points).max() <= 1:
                raise InputError(f"{rows[0][0]}: expected landmarks in pixels, and none is above 1")
            if "x6" in header:
                raise InputError(f"{top}: expected five landmarks: eyes, nose and mouth corners")
        splits[split] = ImageSet(files, boxes=_boxes(rows, box) if box else None, landmarks=points)
    doubt = blank_id or id_doubt or blank_camera or camera_doubt or split_doubt
    return labelled_domain(path, splits, ids, cameras, doubt)
