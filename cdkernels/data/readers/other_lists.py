"""Compares a tree's ids with the labels in the lists that lie beside its images, in any usual form."""

import collections
import contextlib
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar
from xml.etree import ElementTree

import yaml

from cdkernels.data.labels import group_alike, plain_word, split_named
from cdkernels.data.readers.columns import ID_COLUMNS, UNLISTED_ID
from cdkernels.data.readers.listing import contents, is_image
from cdkernels.data.survey import SMALL_SIDE

OTHER_LABELS = "gives its images other labels"
_LABEL_KEYS = (*ID_COLUMNS, "name")
_NO_LABEL = re.compile(r"(?i)(fold|cam|camera)[ _-]?\d+$")
_NAMED_LIST = re.compile(
    r"(?i)((train|val|test|query|gallery)([_-]?list)?\.|.*(label|annot|identit))"
)
_LIST_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".json", ".jsonl", ".xml", ".yaml", ".yml")
# A list is only sampled, so that a large one does not hold up the reading.
_MOST_LISTS, _MOST_LINES, _MOST_ENTRIES, _MOST_CHARACTERS = 20, 5000, 400_000, 64 << 20
_NO_LIST = ValueError, SyntaxError, LookupError, TypeError, AttributeError, RecursionError
_T = TypeVar("_T")


def _as_objects(element: ElementTree.Element) -> dict[str, Any]:
    """Attributes and children that hold only text are fields. The other children are listed."""
    fields = {child.tag: (child.text or "").strip() for child in element if not len(child)}
    inner = [_as_objects(child) for child in element if len(child) or child.attrib]
    return element.attrib | fields | {"": inner}


def _parsed(file: Path) -> Any:
    """A list's contents, in the types of JSON. A table's rows are objects if it has a header."""
    suffix = file.suffix.lower()
    with file.open(encoding="utf-8-sig", errors="replace") as text:
        if suffix == ".json":
            return json.loads(text.read(_MOST_CHARACTERS))
        if suffix == ".xml":
            return _as_objects(ElementTree.fromstring(text.read(_MOST_CHARACTERS)))
        lines = [line for line in itertools.islice(text, _MOST_LINES) if line.strip()]
    if suffix in (".yaml", ".yml"):
        return yaml.load("".join(lines), yaml.BaseLoader)  # it makes only text, lists and mappings
    if suffix == ".jsonl":
        return list(map(json.loads, lines))
    cells = (
        re.split("[,;\t]" if re.search("[,;\t]", line) else " +", line.strip()) for line in lines
    )
    rows = [[cell.strip('" ') for cell in row] for row in cells]
    while rows and (rows[0][0] == "#" or len(rows[0]) == 1 < len(rows[-1])):
        del rows[0]  # a comment, or the count of the rows
    if not rows or any(map(is_image, rows[0])):
        return rows
    if list(map(len, rows)) == [1]:
        return {"label": rows[0][0]}
    if len(rows) > 1 and len(rows[0]) == 2 and rows[0][1].isdigit():  # no header, and no suffixes
        return {row[0]: row[-1] for row in rows}
    is_ours = rows[0][0] == "row" or "probability" in rows[0]  # cluster and predict write these
    return [] if is_ours else [dict(zip(rows[0], row, strict=False)) for row in rows[1:]]


def _with_coco_images(node: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """COCO's annotations name their images by number."""
    names = {image["id"]: image["file_name"] for image in node["images"]}
    for note in node["annotations"]:
        yield {"file": names[note["image_id"]], "class": note.get("category_id")} | note


def _images_among(values: Iterable[object]) -> list[str]:
    return [value for value in values if isinstance(value, str) and is_image(value)]


def _from_columns(node: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """For a list of images beside an equally long one of labels."""
    for files in node.values():
        if isinstance(files, list) and len(_images_among(files)) == len(node["labels"]):
            yield from (
                {"file": f, "label": k} for f, k in zip(files, node["labels"], strict=False)
            )


def _may_label(key: str) -> bool:
    word = plain_word(key)
    is_other_id = word.endswith("id") and bool(UNLISTED_ID.match(word))  # such as whale_id
    return word in _LABEL_KEYS or word in ("target", "category", "species") or is_other_id


def _cells_beside(image: str, cells: list[Any]) -> Iterator[tuple[str, str, object]]:
    """For a row without a header. Two large numbers in a row are the image's size, and no label."""
    are_large = (str(cell).isdecimal() and int(cell) >= SMALL_SIDE for cell in cells)
    if (True, True) in itertools.pairwise(are_large):
        return
    if len(cells) < 3:  # of three, which may be angles, none is taken for the label
        yield from _entries(cells.pop(0), image)
    for place, cell in enumerate(cells):
        if isinstance(cell, str | int):
            yield f"cell {place}", image, cell


def _entries(node: Any, key: str = "") -> Iterator[tuple[str, str, object]]:
    """(a column or "", what may name an image, its label), wherever they stand in a parsed list."""
    yield "", "", ""  # every node counts towards the limit, since YAML's aliases can repeat them
    if isinstance(node, dict) and {"images", "annotations"} <= node.keys():
        node = list(_with_coco_images(node))
    elif isinstance(node, dict) and isinstance(node.get("labels"), list):
        node = list(_from_columns(node)) or node
    if isinstance(node, dict):
        named = [k for k in node if _may_label(k) and isinstance(node[k], str | int)]
        labels = [node[k] for k in named if plain_word(k) in _LABEL_KEYS]
        for name, value in node.items():
            if name in named:
                image, *_ = _images_among([key, *node.values()]) or node.values()
                yield plain_word(name), str(image), value
            else:  # the images that an object lists have its label
                own = labels[0] if labels and isinstance(value, list) else name
                yield from _entries(value, str(own))
    elif isinstance(node, str | int):  # {IMAGE: LABEL}
        yield "", key, node
    elif isinstance(node, list) and 2 <= len(node) <= 4 and len(images := _images_among(node)) == 1:
        others = [cell for cell in node if cell != images[0]]  # more cells would be a box
        yield from _cells_beside(images[0], others)
    elif isinstance(node, list):
        for item in node:
            if isinstance(item, list | dict):
                yield from _entries(item, key)
            elif isinstance(item, str) and key and not split_named(key):
                yield "", item, key  # {LABEL: [IMAGE, ...]}


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if is_image(name) else name


def _row_named_by(file: Path, row_of: dict[str, int]) -> int | None:
    """That of the image whose name the file has, as a.json or a.jpg.json has a.jpg's."""
    return row_of.get(_stem(f"{file.parent}/{file.stem}"))


def _labels_in(file: Path, row_of: dict[str, int]) -> Iterator[tuple[str, int, object]]:
    """(a column or "", an image's row, its label)."""
    own_row = _row_named_by(file, row_of)
    with contextlib.suppress(*_NO_LIST, yaml.YAMLError):
        for column, image, label in itertools.islice(_entries(_parsed(file)), _MOST_ENTRIES):
            name = _stem(image.replace("\\", "/").removeprefix("./"))
            ends = (name[slash.end() :] for slash in re.finditer("/(?=.*/)", name))
            keys = f"{file.parent}/{name}", name, *ends  # its start may be another machine's
            row = next((row_of[key] for key in keys if key in row_of), None)
            row = own_row if column and own_row is not None else row
            is_label = label != "" and not (split_named(str(label)) or _NO_LABEL.match(str(label)))
            if row is not None and is_label:
                yield column, row, label


def _disagree(lists: list[Path], row_of: dict[str, int], ids: list[int]) -> bool:
    """The likeliest column that may be the label decides."""
    columns: dict[str, dict[int, object]] = collections.defaultdict(dict)
    for file in lists:
        for column, row, label in _labels_in(file, row_of):
            columns[column][row] = label
    agrees, has_more_kinds = {}, False
    for column, labels in columns.items():
        kinds, in_folders = len(set(labels.values())), [ids[row] for row in labels]
        # Row numbers and checksums have nearly one value for each image, and a kind of object one for all.
        if 2 <= kinds <= 0.9 * len(labels):
            agrees[column] = group_alike(in_folders, labels.values())
            has_more_kinds |= kinds > len(set(in_folders))
    if likeliest := next((column for column in _LABEL_KEYS if column in agrees), None):
        return not agrees[likeliest]
    # Any other column may name a device or a photographer, of whom there are fewer than identities.
    return not any(agrees.values()) and ("" in agrees or has_more_kinds)


def _sample(items: list[_T]) -> list[_T]:
    """The first hundred, in which labels repeat, and a hundred from the rest."""
    return items[:100] + items[100 :: len(items) // 100 + 1]


def _lists_beside(root: Path, files: list[str]) -> list[Path]:
    """Those in the root, in its other folders, among the images, and named ones further down."""
    tops = {file.removeprefix(f"{root}/").partition("/")[0] for file in files}
    others = [root / name for name in contents(root)[1] if name not in tops]
    deeper = {other / name for other in others for name in contents(other)[1]}
    above_images = {folder for file in _sample(files) for folder in Path(file).parents}
    found = (
        folder / name
        for folder in [
            root,
            *others,
            *sorted(above_images - {root, *root.parents}),
            *sorted(deeper),
        ]
        for name in sorted(os.listdir(folder))  # noqa: PTH208 (a Path for every image is slow)
        if name.lower().endswith(_LIST_SUFFIXES) and not name.startswith(".")
        if folder not in deeper or _NAMED_LIST.match(name)
    )
    return [file for file in found if file.is_file()]


def against_ids(root: Path, files: list[str], ids: list[int]) -> str | None:
    """Names a list that groups these images in another way."""
    found = _lists_beside(root, files) if files else []
    stems = [_stem(file.removeprefix(f"{root}/")) for file in files] if found else []
    # A list may name an image by its whole path, its path within the root, or a name of its own.
    names = [stem.rpartition("/")[2] for stem in stems]
    uses = collections.Counter(names)
    row_of = {name: row for row, name in enumerate(names) if uses[name] == 1}
    row_of |= {key: row for row, stem in enumerate(stems) for key in (stem, f"{root}/{stem}")}
    # Files that are each about one image are read together, as one list.
    sidecars = [file for file in found if _row_named_by(file, row_of) is not None]
    alone = [[file] for file in found if _row_named_by(file, row_of) is None]
    for lists in [*alone[:_MOST_LISTS], _sample(sidecars)]:
        for file in lists:
            if file.suffix.lower() in (".json", ".xml") and file.stat().st_size > _MOST_CHARACTERS:
                return f"{file.name} is too large to tell whether it {OTHER_LABELS}"
        if _disagree(lists, row_of, ids):
            others = ", with the files like it," * (len(lists) > 1)
            return f"{lists[0].relative_to(root)}{others} {OTHER_LABELS}"
    return None
