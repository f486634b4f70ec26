"""Finds the evidence that a tree is not one folder per identity, and suggests a pattern for it."""

import collections
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from cdkernels.data.image_set import Domain
from cdkernels.data.labels import plain_word
from cdkernels.data.readers.folders import split_folders
from cdkernels.data.readers.listing import contents, examples, is_image
from cdkernels.data.readers.manifest import ID_COLUMNS

_CAMERA = re.compile(
    r"(?i:(?<![a-z])(?:camera|cam|cctv|view|channel))(?:[ _-]?\d\w*|[_-][a-z]+|[ _-]?[A-Za-z])$"
)
# Classes are named so too, so this counts only above folders that are numbered.
_RECORDING = re.compile(r"(?i)^(c|seq|sequence|video|scene|mot\d\d)[ _-]?\d+$")
_NUMBERED = re.compile(r"\d+$")
_DATE = re.compile(r"(?i)^((19|20)\d\d|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)")
_OTHER_LABELS = "gives its images other labels"
_ARE_WITHIN = "the folders within its folders look like the identities"
_SPLIT = re.compile(
    r"(?:(?<![A-Za-z])|(?=[A-Z]))((?i:train(?:ing)?|val(?:id|idation)?|test(?:ing)?|query|gallery))(?![a-z])"
)
_PERSON = re.compile(r"(?i)(person|p?id|subject|individual)[ _-]?\d+$")


def _are(kind: re.Pattern[str], names: Collection[str]) -> bool:
    """Whether half of the names, and two different ones, are of this kind."""
    found = [match[0].lower() for name in names if (match := kind.search(name))]
    return len(set(found)) > 1 and 2 * len(found) >= len(names)


def _in_folder_names(paths: list[list[str]]) -> str | None:
    """Each path starts with the folder that would be its identity."""
    tops, inner = (
        {path[0] for path in paths},
        {(path[0], path[1]) for path in paths if len(path) > 2},
    )
    below = {name for _, name in inner}
    for kind, what in ((_CAMERA, "cameras"), (_SPLIT, "splits")):
        if _are(kind, tops):
            return f"its folders are named like {what}"
    are_occasions = _are(_CAMERA, below) or _are(_DATE, below)
    if are_occasions or _are(_PERSON, tops):
        return None
    if _are(_RECORDING, tops) and _are(_NUMBERED, below):
        return "its folders are named like cameras"
    repeat_and_outnumber = len(inner) >= 1.5 * len(below) and len(below) >= max(6, 2 * len(tops))
    return _ARE_WITHIN if repeat_and_outnumber or _are(_PERSON, below) else None


def _listed_labels(file: Path) -> Iterator[tuple[str, str]]:
    """(an image's name without its suffix, its label) from a table's id column, or from bare lines."""
    with file.open(encoding="utf-8-sig", errors="replace") as text:
        lines = [line.strip() for line in itertools.islice(text, 5000)]
    rows = [
        [
            cell.strip('" ')
            for cell in re.split("[,;\t]" if re.search("[,;\t]", line) else " +", line)
        ]
        for line in lines
    ]
    header = list(map(plain_word, rows[0])) if rows else []
    if not rows or header[0] == "row" or "probability" in header:  # cluster and predict write these
        return
    column = next((header.index(name) for name in (*ID_COLUMNS, "name") if name in header), None)
    if column is None and len(header) in (2, 3) and any(map(is_image, rows[0])):
        column = int(is_image(rows[0][0]))  # a third cell is a camera, and more would be a box
    for row in rows:
        if column is not None and column < len(row):
            name = next(filter(is_image, row), row[0]).replace("\\", "/").removeprefix("./")
            yield _stem(name), row[column]


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if is_image(name) else name


def _lists_beside(root: Path, files: list[str]) -> list[Path]:
    """Those in the root, and in its folders that hold no images."""
    tops = {file.removeprefix(f"{root}/").partition("/")[0] for file in files}
    folders = [root, *(root / name for name in contents(root)[1] if name not in tops)]
    found = (file for folder in folders for file in sorted(folder.glob("*.*")))
    return [
        file for file in found if file.suffix.lower() in (".csv", ".tsv", ".txt") and file.is_file()
    ]


def _in_lists(root: Path, files: list[str], ids: list[int]) -> str | None:
    listings = _lists_beside(root, files)[:20]
    files = list(map(_stem, files)) if listings else files
    for listing in listings:
        labels, pairs = dict(_listed_labels(listing)), set()
        names = collections.Counter(file.rpartition("/")[2] for file in files if labels)
        for file, identity in zip(files, ids, strict=True) if labels else ():
            own, name = file.removeprefix(f"{root}/"), file.rpartition("/")[2]
            if (
                label := labels.get(own)
                or labels.get(file)
                or (names[name] == 1 and labels.get(name))
            ):
                pairs.add((identity, label))
        numbers_rows = len(set(labels.values())) == len(labels)
        if not (
            numbers_rows or len(pairs) == len(dict(pairs)) == len({label for _, label in pairs})
        ):
            return f"{listing.name} {_OTHER_LABELS}"
    return None


def _shared_start(names: set[str]) -> str:
    """Up to a separator if it has one, and never into a number."""
    pairs = itertools.takewhile(
        lambda pair: pair[0] == pair[1], zip(min(names), max(names), strict=False)
    )
    return re.sub(r"(?<=[ _-])[^ _-]*$|\d+$", "", "".join(letter for letter, _ in pairs))


def _field(names: set[str]) -> str:
    """What stands for one level of folders in a pattern."""
    if len(names) == 1:
        return min(names)
    if _are(_CAMERA, names) or _are(_RECORDING, names):
        return _shared_start(names) + "{camera}"
    return (
        _SPLIT.sub("{split}", max(names, key=lambda name: bool(_SPLIT.search(name))), 1)
        if _are(_SPLIT, names)
        else "*"
    )


def with_cures(reason: str, root: Path, files: list[str]) -> str:
    paths = [file.removeprefix(f"{root}/").split("/") for file in files]
    depth = collections.Counter(map(len, paths)).most_common(1)[0][0]
    *folders, names = zip(*(path for path in paths if len(path) == depth), strict=True)
    fields = [_field(set(level)) for level in folders]
    free = [place for place, field in enumerate(fields) if field == "*"]
    if places := free[reason == _ARE_WITHIN :]:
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


def against_folders(domain: Domain) -> str | None:
    """For a set that `read_folders` has read."""
    root, parts = domain.path, [part for part in domain.splits.values() if part.ids is not None]
    files = [file for part in parts for file in part.images]
    ids = [identity for part in parts for identity in np.asarray(part.ids).tolist()]
    start = int(bool(split_folders(root)))
    trees = (
        [file.removeprefix(f"{root}/").split("/")[start:] for file in part.images] for part in parts
    )
    reason = next(filter(None, map(_in_folder_names, trees)), None) or _in_lists(root, files, ids)
    if reason is None and len(set(ids)) == 1:
        reason = "it would have a single identity"
    way_out = f"To read one folder per identity all the same, write folders:{root}"
    return reason and f"{with_cures(reason, root, files)}. {way_out}"
