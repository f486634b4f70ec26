"""Reads a CSV manifest: `path`, and optionally `id`, `camera`, `split`, a box and landmarks."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cdkernels._console import say
from cdkernels._errors import InputError
from cdkernels.data.image_set import Domain, ImageSet, as_files, labelled_domain
from cdkernels.data.labels import group_alike, split_named
from cdkernels.data.readers.listing import listed_file
from cdkernels.data.readers.table import Row, by_split, read_table

BOX = ("left", "top", "right", "bottom")
LANDMARKS = tuple(f"{axis}{point}" for point in range(1, 6) for axis in "xy")


def _spellings(*words: str) -> list[str]:
    suffixes = "", "id", "name", "label", "index", "idx", "number", "num", "no"
    return [word + suffix for word in words for suffix in suffixes]


# The names of the columns that give each label. `image_id` numbers the rows, and is not among them.
_SUBJECT_COLUMNS = _spellings("identity", "individual", "person", "subject", "vehicle", "animal")
_LABEL_COLUMNS, _CLASS_COLUMNS = _spellings("label"), _spellings("class")
ID_COLUMNS = ["id", "pid", "vid", "reid", *_SUBJECT_COLUMNS, *_LABEL_COLUMNS]
ID_COLUMNS += _spellings("emotion", "expression") + _CLASS_COLUMNS
_CAMERA_COLUMNS = _spellings("camera", "cam")
_TRACK_COLUMN = re.compile(r"track|(t|obj|object|instance|target|global)id$")
_MOST_KINDS = 80  # of object that a detector tells apart, as in COCO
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


def _column(rows: list[Row], name: str) -> list[str]:
    return [cells.get(name, "") for _, cells in rows]


def _label_column(rows: list[Row], names: list[str]) -> tuple[str | None, str | None]:
    """The first of these columns that is filled, and a doubt if another groups the rows differently."""
    filled = [name for name in names if name in rows[0][1] and any(_column(rows, name))]
    identities = [name for name in filled if name not in _CLASS_COLUMNS]
    if "id" in filled and len(set(_column(rows, "id"))) == len(rows) > 1:  # it may number the rows
        identities.remove("id")
    if not (candidates := identities or filled):
        return None, None
    first, *others = candidates
    for name in others:
        if not group_alike(_column(rows, first), _column(rows, name)):
            cure = "rename the one that is not meant"
            return first, f"the columns {first} and {name} disagree; {cure}"
    return first, None


def _tracks_doubt(rows: list[Row], column: str | None) -> str | None:
    """In a tracker's table, `class` or `label` is the kind of object, and the track is the identity."""
    track = next(filter(_TRACK_COLUMN.match, rows[0][1]), None)
    if track is None or column not in _CLASS_COLUMNS + _LABEL_COLUMNS:
        return None
    labels = _column(rows, str(column))
    are_identities = len(set(labels)) > _MOST_KINDS or group_alike(labels, _column(rows, track))
    if column in _LABEL_COLUMNS and are_identities:
        return None
    shown = ", ".join(sorted(set(labels))[:3])
    return f"either {track} or {column} (such as {shown}) could be meant; rename that one to id"


def _split_column(rows: list[Row]) -> str:
    fitting = (name for name in _SPLIT_COLUMNS if all(map(split_named, _column(rows, name))))
    return "split" if "split" in rows[0][1] else next(fitting, "split")


def _labels(
    parts: dict[str, list[Row]], column: str | None
) -> tuple[dict[str, list[str]], str | None]:
    """For the splits that fill the column. One that fills only some rows gives a doubt instead."""
    labels = {}
    for split, rows in parts.items():
        if column and any(values := _column(rows, column)):
            labels[split] = values
            for place, cells in rows:
                if not cells[column]:
                    line = place.rpartition(", ")[2]
                    return {}, f"{line}: {column} is blank, but other rows of its split have one"
                if re.search("[\r\n]", cells[column]):
                    cause = "goes on in the next line; is a quote not closed?"
                    raise InputError(f"{place}: {column} {cause}")
    return labels, None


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
        [_pixels(row, columns) if any(map(row[1].get, columns)) else [np.nan] * 4 for row in rows]
    )
    boxes[:, 2:] += boxes[:, :2] * _BOX_COLUMNS[columns]
    return boxes


def read_manifest(path: Path) -> Domain:
    top, every_row = read_table(path, "path")
    header = every_row[0][1].keys()
    box = next((names for names in _BOX_COLUMNS if header >= set(names)), ())
    for group in (LANDMARKS,) if box else (BOX, LANDMARKS):
        if 0 < len(absent := [name for name in group if name not in header]) < len(group):
            expected = f"expected all of {', '.join(group)}"
            raise InputError(f"{top}: {expected}; {absent[0]} is absent. {_BOX_CURE}")
    parts = by_split(every_row, split_column := _split_column(every_row))
    id_column, id_doubt = _label_column(every_row, ID_COLUMNS)
    camera_column, camera_doubt = _label_column(every_row, _CAMERA_COLUMNS)
    used = "", "path", split_column, id_column, camera_column, *box, *LANDMARKS
    if unused := [name for name in header if name not in used]:
        say(f"{path}: not using the columns {', '.join(unused)}")
    paths_repeat = len(set(_column(every_row, "path"))) < len(every_row)
    if paths_repeat and not box and any(re.search("box|^bb|^x", name) for name in unused):
        raise InputError(
            f"{path}: several rows share an image, and seem to have boxes. {_BOX_CURE}"
        )
    ids, blank_id = _labels(parts, id_column)
    cameras, blank_camera = _labels(parts, camera_column)
    splits, folder = {}, str(path.parent)
    for split, rows in parts.items():
        files = as_files(listed_file(place, folder, cells["path"]) for place, cells in rows)
        points = None
        if any(cells.get(name) for _, cells in rows for name in LANDMARKS):
            points = np.reshape([_pixels(row, LANDMARKS) for row in rows], (-1, 5, 2))
        splits[split] = ImageSet(files, boxes=_boxes(rows, box) if box else None, landmarks=points)
    id_doubt = blank_id or _tracks_doubt(every_row, id_column) or id_doubt
    return labelled_domain(path, splits, ids, cameras, id_doubt or blank_camera or camera_doubt)
