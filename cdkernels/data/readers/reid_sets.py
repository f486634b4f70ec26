"""Reads the re-identification benchmarks, and ids and cameras from their kind of file names."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from cdkernels._console import warn
from cdkernels._errors import InputError
from cdkernels.data.image_set import Domain, ImageSet, as_files, from_files
from cdkernels.data.labels import group_alike, numbered, split_named
from cdkernels.data.readers import evidence
from cdkernels.data.readers.listing import contents, images_below, list_lines, listed_file

MSMT_LISTS = {"train": "train", "val": "train", "query": "query", "gallery": "gallery"}
UNREAL_LIST = "list_unreal_train.txt"

# Market-1501's ID_cCAMERA, DukeMTMC's tracklets without the _, or MSMT17's ID_INDEX_CAMERA_DAYtime.
# A date is no id, and a hash no camera.
_ID_AND_CAMERA = re.compile(
    r"(?!20\d\d[01]\d[0-3]\d_)(-1|\d{1,18})"
    r"(?:_c(?![\da-f]*[a-e])|c(?=\d+f\d+x)|_\d+_(?=\d+_\d{4}(?:morning|noon|afternoon)))(\d{1,18})",
    re.IGNORECASE,
)
_MSMT_LINE = re.compile(r"((?:.*[/\\])?(\d+)_\d+_(\d+)_.*?\.[A-Za-z]+)(?:\s+-?\d+)?")
_MSMT_EXAMPLE = "0000/0000_000_01_0303morning.jpg 0"


def _match(file: str) -> re.Match[str] | None:
    return _ID_AND_CAMERA.match(file, file.rfind("/") + 1)


def _ids_and_cameras(files: Iterable[str]) -> np.ndarray:
    numbers = (int(text) for found in map(_match, files) if found for text in found.groups())
    return np.fromiter(numbers, np.int64).reshape(-1, 2).T


def cameras_in_names(files: list[str]) -> np.ndarray | None:
    return _ids_and_cameras(files)[1] if all(map(_match, files)) else None


def labelled_by_names(domain: Domain) -> Domain:
    """Junk (id -1) is dropped, distractors (id 0) stay, and cameras are numbered from 0."""
    files = [file for part in domain.splits.values() for file in part.images]
    if odd := next((file for file in files if not _match(file)), None):
        name = Path(odd).name
        reason = f"expected names such as 0002_c1s1_0451.jpg, and {name} is of another kind"
        return replace(domain, doubt=evidence.with_cures(reason, domain.path, files))
    parts = {}
    for split, part in domain.splits.items():
        ids, cameras = _ids_and_cameras(part.images)
        if (is_kept := ids != -1).any():
            parts[split] = ImageSet(part.images, ids, cameras).take(is_kept)
    if files and not parts:
        return replace(domain, doubt="every name has the id -1")
    known = np.unique(np.concatenate([[], *(np.asarray(part.cameras) for part in parts.values())]))
    for split, part in parts.items():
        parts[split] = replace(part, cameras=known.searchsorted(np.asarray(part.cameras)))
    return Domain(domain.path, parts)


def by_names_if_evident(domain: Domain, given: Path) -> Domain:
    """Takes ids and cameras from a benchmark's kind of names, unless the folders contradict them."""
    files = [file for part in domain.splits.values() for file in part.images]
    if 2 * sum(bool(_match(file)) for file in files[:: len(files) // 99 + 1]) < min(len(files), 99):
        return replace(domain, doubt=domain.doubt or evidence.against_folders(domain, given))
    cure = f"write folders:{domain.path} to read one folder per identity"
    if (named := labelled_by_names(domain)).doubt:
        return replace(domain, doubt=f"{named.doubt}. Or {cure}")
    in_folders = evidence.labelled_files(domain)
    if group_alike(domain.ids.tolist(), _ids_and_cameras(in_folders)[0].tolist()):
        doubt = None if in_folders else evidence.against_names(named)
        return replace(named, layout="market-names", doubt=doubt)
    reason = "the files' names give other ids than their folders"
    return replace(domain, doubt=f"{reason}; {cure}, or the layout market-names:{domain.path}")


def read_named_files(root: Path, folders: dict[str, str]) -> Domain:
    """From a folder for each split, under its name in the benchmark or else a plain one."""
    splits, plainly_named = {}, {split_named(name): name for name in contents(root)[1]}
    for split, name in folders.items():
        folder = root / (name if (root / name).is_dir() else plainly_named.get(split, name))
        if folder.is_dir():
            splits[split] = ImageSet(as_files(images_below(folder)))
    return labelled_by_names(Domain(root, splits))


def is_msmt(root: Path) -> bool:
    """Other sets have such lists too, but beside other folders."""
    folders = contents(root)[1]
    has_list = any((root / f"list_{name}.txt").exists() for name in ("train", "query"))
    has_its_folders = not folders or any(
        name.endswith(("train", "test", "_v2")) for name in folders
    )
    return "mask_train_v2" in folders or (has_list and has_its_folders)


def read_msmt(root: Path) -> Domain:
    """The train and val lists together are the training set."""
    if not any((root / f"list_{name}.txt").exists() for name in MSMT_LISTS):
        warn(
            f"{root}: only its training images are read, since it lacks list_query.txt and "
            "list_gallery.txt, which tell the queries from the gallery"
        )
        train = "mask_train_v2" if (root / "mask_train_v2").is_dir() else "train"
        return read_named_files(root, {"train": train})
    rows: dict[str, list[tuple[str, int, int]]] = {}
    for name, split in MSMT_LISTS.items():
        side, file = "train" if split == "train" else "test", root / f"list_{name}.txt"
        if not file.exists() and not (name == "val" and "train" in rows):
            continue
        second_edition = root / f"mask_{side}_v2"
        folder = str(second_edition if second_edition.is_dir() else root / side)
        for place, line in list_lines(file):
            if not (found := _MSMT_LINE.fullmatch(line)):
                raise InputError(f"{place}: expected a line such as {_MSMT_EXAMPLE}")
            row = listed_file(place, folder, found[1]), int(found[2]), int(found[3])
            rows.setdefault(split, []).append(row)
    return Domain(root, {split: from_files(part) for split, part in rows.items()})


def read_unreal(root: Path) -> Domain:
    rows = []
    for place, line in list_lines(root / UNREAL_LIST):
        if len(fields := line.rsplit(None, 2)) != 3:
            raise InputError(f"{place}: expected a path, an id and a camera, got {line!r}")
        rows.append([listed_file(place, root, fields[0]), *fields[1:]])
    files, ids, cameras = ([row[column] for row in rows] for column in range(3))
    names, codes = np.unique(ids, return_inverse=True)  # in string order, even if they are digits
    images = ImageSet(as_files(files), codes, numbered({"train": cameras})[0]["train"])
    return Domain(root, {"train": images}, tuple(names.tolist()))
