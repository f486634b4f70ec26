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
from cdkernels.data.readers.listing import examples, is_image
from cdkernels.data.readers.manifest import ID_COLUMNS

_CAMERA = re.compile(
    r"(?i:(?<![a-z])(?:camera|cam|view|channel))(?:[ _-]?\d+|[ _-][A-Za-z]|[A-Z])$"
)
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
    repeat_and_outnumber = len(inner) >= 1.5 * len(below) and len(below) >= max(6, 2 * len(tops))
    if repeat_and_outnumber or (_are(_PERSON, below) and not _are(_PERSON, tops)):
        return "the folders within its folders look like the identities"
    return None


def _listed_labels(file: Path) -> Iterator[tuple[str, str]]:
    """(an image's name, its label) from a table's id column, or from lines of a name and a label."""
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
    is_ours = header[:1] == ["row"] or "probability" in header  # what cluster and predict write
    column = next((header.index(name) for name in ID_COLUMNS if name in header), None)
    for row in rows if not is_ours else ():
        has_label = len(row) == 2 and is_image(rows[0][0]) if column is None else column < len(row)
        if has_label and (name := next(filter(is_image, row), None)):
            yield name.replace("\\", "/").removeprefix("./"), row[1 if column is None else column]


def _in_lists(root: Path, files: list[str], ids: list[int]) -> str | None:
    for listing in sorted(
        file for suffix in ("csv", "tsv", "txt") for file in root.glob(f"*.{suffix}")
    )[:20]:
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
            return f"{listing.name} gives its images other labels"
    return None


def _field(names: set[str]) -> str:
    """What stands for one level of folders in a pattern."""
    if len(names) == 1:
        return min(names)
    if _are(_CAMERA, names):
        return re.sub(r"\d.*", "", min(names)) + "{camera}"
    return (
        _SPLIT.sub("{split}", max(names, key=lambda name: bool(_SPLIT.search(name))), 1)
        if _are(_SPLIT, names)
        else "*"
    )


def with_cures(reason: str, root: Path, files: list[str]) -> str:
    paths = [file.removeprefix(f"{root}/").split("/") for file in files]
    depth = collections.Counter(map(len, paths)).most_common(1)[0][0]
    *folders, names = zip(*(path for path in paths if len(path) == depth), strict=True)
    pattern = "/".join([*(_field(set(level)) for level in folders), ""]).replace("*", "{id}", 1)
    return (
        f"{reason}{examples(['/'.join(path) for path in paths])}. Give a manifest, or a pattern that says "
        f"where {{id}}, {{camera}} and {{split}} stand, such as '{root}/{pattern}*{Path(names[0]).suffix}'"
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
