"""Chooses the columns of a manifest that give its ids, cameras, splits and boxes."""

import re
from collections.abc import Collection

from cdkernels.data.labels import group_alike, split_named
from cdkernels.data.readers.table import Row

Choice = tuple[str | None, str | None]  # a column, and any doubt that it is the one meant


def _spellings(*words: str) -> list[str]:
    suffixes = "", "id", "name", "label", "index", "idx", "number", "num", "no"
    return [word + suffix for word in words for suffix in suffixes]


# The names of the columns that give each label. `image_id` numbers the rows, and is not among them.
_SUBJECT_COLUMNS = _spellings("identity", "individual", "person", "subject", "vehicle", "animal")
_LABEL_COLUMNS, _CLASS_COLUMNS = _spellings("label"), _spellings("class")
_IDENTITY_COLUMNS = ["id", "pid", "vid", "reid", *_SUBJECT_COLUMNS]
ID_COLUMNS = (
    _IDENTITY_COLUMNS + _LABEL_COLUMNS + _spellings("emotion", "expression") + _CLASS_COLUMNS
)
CAMERA_COLUMNS = _spellings("camera", "cam")
_TRACK_COLUMN = re.compile(r"track|(t|obj|object|instance|target|global)id$")
# A column such as whale_id may be the identity, unless it names a picture, an occasion or a place.
_NO_SUBJECTS = """image img file photo picture frame video clip seq sequence camera cam site location
    session encounter sighting observation event template utterance clothes outfit category species
    photographer device license domain view"""
UNLISTED_ID = re.compile(rf"(?!({'|'.join(_NO_SUBJECTS.split())})(id|name)$)(\w{{3,}}id|\w*name)$")
_VAGUE_COLUMNS = ("target", "category", "plate", "tag")
_ROUNDED = re.compile(r"\d[.,]\d{1,5}[eE]\+\d\d")  # as Excel saves a microchip's number
_MOST_KINDS = 80  # of object that a detector tells apart, as in COCO
_SPLIT_COLUMNS = ("subset", "usage", "partition", "set")  # beside `split`, if they hold split words
_CODED_SPLIT = re.compile(
    r"is(train|test)|(is)?((train|test)(ing)?|val|valid|validation|holdout|query|gallery)$"
    r"|.*(subset|partition|split)$"
)
_CODE = re.compile(r"(?i)\d?|[01]\.0|true|false|yes|no|[tfyn]|wahr|falsch|vrai|faux")
# What R, pandas, Excel and databases write for a blank. Na and Nan are names.
_MISSING = {"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null"}

BOX = ("left", "top", "right", "bottom")
_CORNERS = (
    BOX,
    ("xmin", "ymin", "xmax", "ymax"),
    ("xtl", "ytl", "xbr", "ybr"),
    ("x1", "y1", "x2", "y2"),
    ("minx", "miny", "maxx", "maxy"),
    ("tlx", "tly", "brx", "bry"),
    ("startx", "starty", "endx", "endy"),
)
_SIZES = tuple(
    (*corners[:2], *size)
    for corners in (*_CORNERS, ("x", "y"))
    for size in (("w", "h"), ("width", "height"))
)
# The ways to give a box, and whether each ends with a width and a height. Bare x1 is a landmark's.
BOX_COLUMNS: dict[tuple[str, ...], bool] = {BOX: False, _CORNERS[1]: False, ("bbox",): True} | {
    tuple(prefix + side for side in sides): sides in _SIZES
    for sides in _CORNERS + _SIZES
    for prefix in ("", "bb", "bbox", "box", "face", "facebox", "facerect", "roi", "rect", "crop")
    if prefix + sides[0] != "x1"
}


def column(rows: list[Row], name: str) -> list[str]:
    return ["" if (text := cells.get(name, "")) in _MISSING else text for _, cells in rows]


def _numbers_the_rows(rows: list[Row], name: str) -> bool:
    return name == "id" and len(set(column(rows, name))) == len(rows) > 1


def first_of(rows: list[Row], names: Collection[str]) -> Choice:
    """The first of these columns that is filled. It is doubted if another groups the rows differently."""
    filled = [name for name in names if name in rows[0][1] and any(column(rows, name))]
    identities = [n for n in filled if n not in _CLASS_COLUMNS and not _numbers_the_rows(rows, n)]
    if not (candidates := identities or filled):
        return None, None
    first, *others = candidates
    for name in others:
        if not group_alike(column(rows, first), column(rows, name)):
            cure = "rename the one that is not meant"
            return first, f"the columns {first} and {name} disagree; {cure}"
    return first, None


def _may_be_meant(rows: list[Row], rival: str, chosen: str, is_row_number: bool) -> bool:
    """Whether `rival` may be the identity, and `chosen` only the kind of object or a row's number."""
    is_track = bool(_TRACK_COLUMN.match(rival))
    is_suspect = bool(is_track or rival in _VAGUE_COLUMNS or UNLISTED_ID.match(rival))
    if rival in ("path", *ID_COLUMNS, *CAMERA_COLUMNS) or not (is_suspect or is_row_number):
        return False
    labels, others = column(rows, chosen), column(rows, rival)
    kinds, groups = len(set(labels)), len(set(others))
    if is_row_number:
        are_words = all(text[:1].isalpha() and not split_named(text) for text in set(others))
        return 1 < groups < len(rows) and (is_suspect or (are_words and 5 * groups <= len(rows)))
    if chosen not in _CLASS_COLUMNS and (chosen not in _LABEL_COLUMNS or kinds > _MOST_KINDS):
        return False
    if is_track:
        return chosen in _CLASS_COLUMNS or not group_alike(labels, others)
    divides_each_kind = len(set(zip(labels, others, strict=True))) == groups > kinds
    return divides_each_kind and kinds <= _MOST_KINDS and 1.5 * groups <= len(rows)


def _numbers_recur_across_sets(rows: list[Row], chosen: str) -> bool:
    """Each of several joined data sets may have counted its identities from the start."""
    if "dataset" not in rows[0][1]:
        return False
    ids, sets = column(rows, chosen), column(rows, "dataset")
    recur = len(set(zip(ids, sets, strict=True))) > len(set(ids))
    return recur and all(map(str.isdigit, ids)) and not split_named(sets[0])


def _naming(rows: list[Row], chosen: str) -> str:
    """The column that names these classes, if they are codes. Another table may code them otherwise."""
    codes = column(rows, chosen)
    if chosen not in _IDENTITY_COLUMNS and "".join(codes).isdecimal():
        for name in (n for n in rows[0][1] if n in ID_COLUMNS and n not in _IDENTITY_COLUMNS):
            words = column(rows, name)
            are_as_full = words.count("") == codes.count("")
            if are_as_full and not "".join(words).isdecimal() and group_alike(codes, words):
                return name
    return chosen


def identity_column(rows: list[Row]) -> Choice:
    chosen, doubt = first_of(rows, ID_COLUMNS)
    if chosen is None:
        return None, None
    if rounded := next(filter(_ROUNDED.fullmatch, column(rows, chosen)), None):
        return chosen, f"a spreadsheet has rounded the {chosen} {rounded}; save that column as text"
    is_row_number = _numbers_the_rows(rows, chosen)
    for rival in rows[0][1]:
        if _may_be_meant(rows, rival, chosen, is_row_number):
            shown = ", ".join(sorted(set(column(rows, chosen)))[:3])
            cure = "name that one identity, and remove the other"
            return chosen, f"either {rival} or {chosen} (such as {shown}) could be meant; {cure}"
    if chosen in _IDENTITY_COLUMNS and _numbers_recur_across_sets(rows, chosen):
        cure = "number them apart, or rename the column dataset if they are the same"
        return chosen, f"one {chosen} comes in several data sets; {cure}"
    if chosen in _CLASS_COLUMNS and len(rows) > 4 and len(kinds := set(column(rows, chosen))) == 1:
        doubt = (
            f"every row has the {chosen} {kinds.pop()}; give the identities in a column named id"
        )
    return _naming(rows, chosen), doubt


def split_column(rows: list[Row]) -> Choice:
    """`split`, or any column of split words. One that only looks like it is doubted, lest tests train."""
    if "split" in (header := rows[0][1]):
        return "split", None
    fitting, doubt = [], None
    for name in (name for name in header if name not in ID_COLUMNS + CAMERA_COLUMNS):
        values = {cells[name] for _, cells in rows}
        splits = set(map(split_named, values)) if len(values) <= 20 else {None}
        are_words = len(splits - {None}) >= (1 if name in _SPLIT_COLUMNS else 2)
        are_codes = len(values) > 1 and all(map(_CODE.fullmatch, values))
        is_coded = are_codes and _CODED_SPLIT.match(name)
        if are_words and None not in splits:
            fitting.append(name)
        elif are_words or is_coded:
            cure = "give a column split with words such as train and test, or rename this one"
            doubt = f"the column {name} seems to tell training images from others; {cure}"
    named = [name for name in fitting if name in _SPLIT_COLUMNS]
    return first_of(rows, named or fitting) if fitting else (None, doubt)
