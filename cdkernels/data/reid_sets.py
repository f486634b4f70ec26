"""Reads Market-1501, DukeMTMC, PersonX, MSMT17 and Unreal in their own layouts."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from cdkernels._errors import InputError
from cdkernels.data.image_set import Domain, ImageSet, as_files, from_files, numbered
from cdkernels.data.listing import contents, list_lines, listed_file

THREE_FOLDERS = {"train": "bounding_box_train", "query": "query", "gallery": "bounding_box_test"}
MSMT_LISTS = {"train": "train", "val": "train", "query": "query", "gallery": "gallery"}
UNREAL_LIST = "list_unreal_train.txt"

_ID_AND_CAMERA = re.compile(r"(-1|\d+)_c(\d+)", re.IGNORECASE)
_MSMT_LINE = re.compile(r"((?:.*[/\\])?(\d+)_\d+_(\d+)_.*?\.[A-Za-z]+)(?:\s+-?\d+)?")


def read_three_folders(root: Path) -> Domain:
    """Junk (id -1) is dropped, distractors (id 0) stay, and cameras are numbered from 0."""
    rows: dict[str, list[tuple[str, int, int]]] = {}
    for split, folder in THREE_FOLDERS.items():
        for name in contents(root / folder)[0] if (root / folder).is_dir() else ():
            if not (found := _ID_AND_CAMERA.match(name)):
                raise InputError(
                    f"{root / folder / name}: expected a name such as 0002_c1s1_0451.jpg"
                )
            if found[1] != "-1":
                row = f"{root}/{folder}/{name}", int(found[1]), int(found[2])
                rows.setdefault(split, []).append(row)
    cameras = np.unique([row[2] for part in rows.values() for row in part])
    splits = {split: from_files(part) for split, part in rows.items()}
    return Domain(
        root,
        {
            s: replace(part, cameras=cameras.searchsorted(np.asarray(part.cameras)))
            for s, part in splits.items()
        },
    )


def read_msmt(root: Path) -> Domain:
    """The train and val lists together are the training set."""
    rows: dict[str, list[tuple[str, int, int]]] = {}
    for name, split in MSMT_LISTS.items():
        side, file = "train" if split == "train" else "test", root / f"list_{name}.txt"
        if not file.exists() and not (name == "val" and "train" in rows):
            continue
        second_edition = root / f"mask_{side}_v2"
        folder = str(second_edition if second_edition.is_dir() else root / side)
        for place, line in list_lines(file):
            if not (found := _MSMT_LINE.fullmatch(line)):
                raise InputError(
                    f"{place}: expected a line such as 0000/0000_000_01_0303morning.jpg 0"
                )
            row = listed_file(place, folder, found[1]), int(found[2]), int(found[3])
            rows.setdefault(split, []).append(row)
    return Domain(root, {split: from_files(part) for split, part in rows.items()})


def read_unreal(root: Path) -> Domain:
    files, ids, cameras = [], [], []
    for place, line in list_lines(root / UNREAL_LIST):
        if len(fields := line.rsplit(None, 2)) != 3:
            raise InputError(f"{place}: expected a path, an id and a camera, got {line!r}")
        files.append(listed_file(place, root, fields[0]))
        ids.append(fields[1])
        cameras.append(fields[2])
    names, codes = np.unique(ids, return_inverse=True)  # in string order, even if they are digits
    images = ImageSet(as_files(files), codes, numbered({"train": cameras})[0]["train"])
    return Domain(root, {"train": images}, tuple(names.tolist()))
