"""Finds the evidence that a tree is not one folder per identity, and suggests a pattern for it."""

import collections
import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator
from os.path import commonprefix
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from cdkernels.data.image_set import Domain
from cdkernels.data.labels import group_alike, plain_word, split_named
from cdkernels.data.readers.folders import split_folders
from cdkernels.data.readers.listing import contents, examples, is_image
from cdkernels.data.readers.manifest import ID_COLUMNS

_CAMERA = re.compile(
    r"(?i:(?<![a-z])(?:camera|cam|cctv|view|channel))(?:[ _-]?\d\w*|[_-][a-z]+|[ _-]?[A-Za-z])$"
)
# Classes are named so too, so this counts only above folders that are numbered.
_RECORDING = re.compile(r"(?i)^(c|seq|sequence|video|scene|mot\d\d)[ _-]?\d+$")
_NUMBERED = re.compile(r"\d+$")
_BARE_NUMBER, _PADDED_NUMBER = re.compile(r"^\d+$"), re.compile(r"^0\d\d+$")
_DATE = re.compile(r"(?i)^((19|20)\d\d|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)")
_DAY = re.compile(r"^20\d\d[-_.]\d\d[-_.]\d\d")
_OTHER_LABELS = "gives its images other labels"
_ARE_WITHIN = "the folders within its folders look like the identities"
_ARE_INNERMOST = "its innermost folders look like the identities"
_SPLIT = re.compile(
    r"(?:(?<![A-Za-z])|(?=[A-Z]))((?i:train(?:ing)?|val(?:id|idation)?|test(?:ing)?|query|gallery))(?![a-z])"
)
_PERSON = re.compile(r"(?i)(person|p?id|subject|individual)[ _-]?\d+$")
_LABEL_KEYS = (*ID_COLUMNS, "name")
_LIST_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".xml")
# A list is only sampled, so that a large one does not hold up the reading.
_MOST_LISTS, _MOST_LINES, _MOST_ENTRIES, _MOST_CHARACTERS = 20, 5000, 200_000, 64 << 20


def _are(kind: re.Pattern[str], names: Collection[str]) -> bool:
    """Whether half of the names, and two different ones, are of this kind."""
    found = [match[0].lower() for name in names if (match := kind.search(name))]
    return len(set(found)) > 1 and 2 * len(found) >= len(names)


def _in_folder_names(paths: list[list[str]]) -> str | None:
    """Each path starts with the folder that would be its identity."""
    tops = {path[0] for path in paths}
    inner = {(path[0], path[1]) for path in paths if len(path) > 2}
    below = {name for _, name in inner}
    for kind, what in ((_CAMERA, "cameras"), (_SPLIT, "splits")):
        if _are(kind, tops):
            return f"its folders are named like {what}"
    if _are(_PERSON, tops):
        return None
    innermost = {path[-2] for path in paths if len(path) > 3}
    are_places = len(tops) <= 3 or _are(_DAY, tops)
    if _are(_PERSON, innermost) or (are_places and _are(_PADDED_NUMBER, innermost)):
        return _ARE_INNERMOST
    if _are(_CAMERA, below) or _are(_DATE, below):  # these are a person's occasions
        return None
    if _are(_RECORDING, tops) and _are(_NUMBERED, below):
        return "its folders are named like cameras"
    # Identities outnumber the places that they were seen at, and come again at several of them.
    many = len(tops) + 1 if _are(_PADDED_NUMBER, below) else max(6, 2 * len(tops))
    repeat_and_outnumber = len(inner) >= 1.5 * len(below) and len(below) >= many
    are_numbers = are_places and len(below) > len(tops) and _are(_BARE_NUMBER, below)
    is_by_day = _are(_DAY, tops) and len(below) > 1
    are_within = repeat_and_outnumber or are_numbers or is_by_day or _are(_PERSON, below)
    return _ARE_WITHIN if are_within else None


def _as_objects(element: ElementTree.Element) -> dict[str, Any]:
    """Attributes and children that hold only text are fields. The other children are listed."""
    fields = {child.tag: (child.text or "").strip() for child in element if not len(child)}
    inner = [_as_objects(child) for child in element if len(child) or child.attrib]
    return element.attrib | fields | {"": inner}


def _parsed(file: Path) -> Any:
    """A list's contents, in the types of JSON. A table's rows are objects if it has a header."""
    with file.open(encoding="utf-8-sig", errors="replace") as text:
        if file.suffix.lower() == ".json":
            return json.loads(text.read(_MOST_CHARACTERS))
        if file.suffix.lower() == ".xml":
            return _as_objects(ElementTree.fromstring(text.read(_MOST_CHARACTERS)))
        lines = [line.strip() for line in itertools.islice(text, _MOST_LINES) if line.strip()]
    if file.suffix.lower() == ".jsonl":
        return list(map(json.loads, lines))
    cells = (re.split("[,;\t]" if re.search("[,;\t]", line) else " +", line) for line in lines)
    rows = [[cell.strip('" ') for cell in row] for row in cells]
    if not rows or any(map(is_image, rows[0])):
        return rows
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


def _entries(node: Any, key: str = "") -> Iterator[tuple[str, str, object]]:
    """(a column or "", what may name an image, its label), wherever they stand in a parsed list."""
    if isinstance(node, dict) and {"images", "annotations"} <= node.keys():
        node = list(_with_coco_images(node))
    elif isinstance(node, dict) and isinstance(node.get("labels"), list):
        node = list(_from_columns(node)) or node
    if isinstance(node, dict):
        named = [k for k in node if plain_word(k) in _LABEL_KEYS and isinstance(node[k], str | int)]
        for name, value in node.items():
            if name in named:
                image, *_ = _images_among([key, *node.values()]) or node.values()
                yield plain_word(name), str(image), value
            else:  # the images that an object lists have its label
                own = node[named[0]] if named and isinstance(value, list) else name
                yield from _entries(value, str(own))
    elif isinstance(node, str | int):  # {IMAGE: LABEL}
        yield "", key, node
    elif isinstance(node, list) and len(node) in (2, 3) and len(images := _images_among(node)) == 1:
        label = node[node[0] == images[0]]  # a third cell is a camera, and more would be a box
        yield from _entries(label, images[0])
    elif isinstance(node, list):
        for item in node:
            if isinstance(item, list | dict):
                yield from _entries(item, key)
            elif isinstance(item, str) and key and not split_named(key):
                yield "", item, key  # {LABEL: [IMAGE, ...]}


def _listed_labels(file: Path) -> list[dict[str, object]]:
    """For each column that may be the label, the likeliest first: its values by image, without suffix."""
    columns: dict[str, dict[str, object]] = {name: {} for name in (*_LABEL_KEYS, "")}
    try:
        for column, image, label in itertools.islice(_entries(_parsed(file)), _MOST_ENTRIES):
            if label != "":
                columns[column][_stem(image.replace("\\", "/").removeprefix("./"))] = label
    except (ValueError, SyntaxError, KeyError, TypeError, AttributeError, RecursionError):
        return []  # it is no such list
    return [labels for labels in columns.values() if labels]


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if is_image(name) else name


def _lists_beside(root: Path, files: list[str]) -> list[Path]:
    """Those in the root, and in its folders that hold no images."""
    tops = {file.removeprefix(f"{root}/").partition("/")[0] for file in files}
    folders = [root, *(root / name for name in contents(root)[1] if name not in tops)]
    found = (file for folder in folders for file in sorted(folder.glob("*.*")))
    return [file for file in found if file.suffix.lower() in _LIST_SUFFIXES and file.is_file()]


def _in_lists(root: Path, files: list[str], ids: list[int]) -> str | None:
    listings = _lists_beside(root, files)[:_MOST_LISTS] if files else []
    stems = [_stem(file.removeprefix(f"{root}/")) for file in files] if listings else []
    # A list may name an image by its whole path, its path within the root, or a name of its own.
    names = [stem.rpartition("/")[2] for stem in stems]
    uses = collections.Counter(names)
    row_of = {name: row for row, name in enumerate(names) if uses[name] == 1}
    row_of |= {key: row for row, stem in enumerate(stems) for key in (stem, f"{root}/{stem}")}
    for listing in listings:
        suffix = listing.suffix.lower()
        if suffix in (".json", ".xml") and listing.stat().st_size > _MOST_CHARACTERS:
            return f"{listing.name} is too large to tell whether it {_OTHER_LABELS}"
        fewest = 2 if suffix in (".json", ".jsonl", ".xml") else 1  # any list has a key above it
        for column in _listed_labels(listing):
            labels = {row_of[name]: label for name, label in column.items() if name in row_of}
            # Row numbers and checksums have nearly one value for each image, and are no labels.
            if fewest <= len(set(labels.values())) <= 0.9 * len(labels):
                if group_alike((ids[row] for row in labels), labels.values()):
                    break
                return f"{listing.name} {_OTHER_LABELS}"
    return None


def _field(names: set[str]) -> str:
    """What stands for one level of folders in a pattern."""
    if len(names) == 1:
        return min(names)
    if _are(_CAMERA, names) or _are(_RECORDING, names):
        # Their shared start, up to a separator if it has one, and never into a number.
        start = commonprefix(list(names))  # noqa: RUF071
        return re.sub(r"(?<=[ _-])[^ _-]*$|\d+$", "", start) + "{camera}"
    if _are(_SPLIT, names):
        return _SPLIT.sub("{split}", min(filter(_SPLIT.search, names)), 1)
    return "*"


def with_cures(reason: str, root: Path, files: list[str]) -> str:
    paths = [file.removeprefix(f"{root}/").split("/") for file in files]
    depth = collections.Counter(map(len, paths)).most_common(1)[0][0]
    *folders, names = zip(*(path for path in paths if len(path) == depth), strict=True)
    fields = [_field(set(level)) for level in folders]
    free = [place for place, field in enumerate(fields) if field == "*"]
    if places := free[{_ARE_WITHIN: 1, _ARE_INNERMOST: -1}.get(reason, 0) :]:
        fields[places[0]] = "{id}"
    found = f"{reason}{examples(['/'.join(path) for path in paths])}. Give a manifest"
    if reason.endswith(_OTHER_LABELS):
        return found
    pattern = "/".join([str(root), *fields, f"*{Path(names[0]).suffix}"])
    are_tracks = any(level[0].lower().startswith("track") for level in folders)
    caution = ". A tracker's numbers are no {id} if each camera has its own" * are_tracks
    return (
        f"{found}, or a pattern that says where {{id}}, {{camera}} and {{split}} stand, "
        f"such as '{pattern}'{caution}"
    )


def labelled_files(domain: Domain) -> list[str]:
    """In the order of `domain.ids`."""
    return [file for part in domain.splits.values() if part.ids is not None for file in part.images]


def against_folders(domain: Domain) -> str | None:
    """For a set that `read_folders` has read."""
    root, files, ids = domain.path, labelled_files(domain), domain.ids.tolist()
    parts = [part for part in domain.splits.values() if part.ids is not None]
    start = int(bool(split_folders(root)))
    trees = ([f.removeprefix(f"{root}/").split("/")[start:] for f in part.images] for part in parts)
    reason = next(filter(None, map(_in_folder_names, trees)), None) or _in_lists(root, files, ids)
    if reason is None and len(set(ids)) == 1:
        reason = "it would have a single identity"
    way_out = f"To read one folder per identity all the same, write folders:{root}"
    return reason and f"{with_cures(reason, root, files)}. {way_out}"


def against_names(domain: Domain) -> str | None:
    """For a set whose ids come from its files' names alone. A camera sees an identity more than once."""
    root, files, ids = domain.path, labelled_files(domain), domain.ids.tolist()
    cameras = (camera for part in domain.splits.values() for camera in np.asarray(part.cameras))
    reason = _in_lists(root, files, ids)
    if "query" not in domain.splits:  # whoever chose queries knew the identities
        if len(set(zip(ids, cameras, strict=True))) > 0.9 * len(files):
            reason = "the number that starts a name comes once per camera, as a frame's does"
        elif len(set(ids)) == 1:
            reason = "every name starts with the same number"
    shown = examples([file.removeprefix(f"{root}/") for file in files])
    way_out = f"To take that number for the identity all the same, write market-names:{root}"
    return reason and f"{reason}{shown}. Give a manifest, or a folder per identity. {way_out}"
