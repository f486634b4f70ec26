"""Recognises how a data set is laid out, and reads it.

Where the evidence is clear, the set is read. Otherwise it is refused, or gets a `doubt` that stops
any use of its labels. `LAYOUT:PATH` overrules the evidence.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from cdkernels._console import say
from cdkernels._errors import InputError, suggestion
from cdkernels._files import user_path
from cdkernels.data.faces import numberings
from cdkernels.data.image_set import Domain, ImageSet, as_files, concatenate, fixed_part
from cdkernels.data.readers import face_sets, folders, reid_sets
from cdkernels.data.readers.archive import read_archive
from cdkernels.data.readers.dgd_lists import is_formatted, read_formatted
from cdkernels.data.readers.fer2013 import has_pixels_column, read_fer2013
from cdkernels.data.readers.listing import contents, holds_images, images_below
from cdkernels.data.readers.manifest import read_manifest
from cdkernels.data.readers.patterns import is_pattern, read_pattern
from cdkernels.data.readers.reid_sets import read_msmt, read_named_files


class Layout(NamedTuple):
    """`evidence` is None for one that must be named, or that `_recognised` finds from what it lists."""

    read: Callable[[Path], Domain]
    evidence: Callable[[Path], bool] | None = None
    is_file: bool = False


def _has(*names: str) -> Callable[[Path], bool]:
    return lambda root: any((root / name).exists() for name in names)


def _face_set(name: str) -> Layout:
    read = partial(face_sets.read_face_set, layout=face_sets.LAYOUTS[name])
    return Layout(read, lambda root: name in face_sets.fitting_layouts(root))


_MARKET = {"train": "bounding_box_train", "query": "query", "gallery": "bounding_box_test"}
_VERI = {"train": "image_train", "query": "image_query", "gallery": "image_test"}
# The first whose evidence holds is taken. Only expression sets can fit together, which is refused.
LAYOUTS: dict[str, Layout] = {
    "npz": Layout(read_archive, lambda file: file.suffix.lower() == ".npz", is_file=True),
    "fer2013-csv": Layout(read_fer2013, has_pixels_column, is_file=True),
    "manifest": Layout(read_manifest, lambda file: True, is_file=True),
    "dgd": Layout(read_formatted, is_formatted),
    "market": Layout(
        partial(read_named_files, folders=_MARKET), _has("bounding_box_train", "bounding_box_test")
    ),
    "veri": Layout(partial(read_named_files, folders=_VERI), _has("image_query")),
    "msmt17": Layout(read_msmt, reid_sets.is_msmt),
    "unreal": Layout(reid_sets.read_unreal, _has(reid_sets.UNREAL_LIST)),
    **{name: _face_set(name) for name in face_sets.LAYOUTS},
    "market-names": Layout(lambda root: reid_sets.labelled_by_names(folders.read_folders(root))),
    "folders": Layout(folders.read_folders),
}
NAMES = [*LAYOUTS, *numberings.ORDERS]

# The folders that benchmarks unpack into. Stray images beside them do not count.
_UNPACKED = (
    "Market-1501-v15.09.15",
    "DukeMTMC-reID",
    "PersonX",
    "MSMT17_V1",
    "MSMT17_V2",
    "basic",
    "AsianMovie_0725_0730",
)
_MOST_SETS_IN_A_FOLDER, _DEEPEST_SET = 64, 3
_FER_PLUS = re.compile(r"(?i)fer[\W_]?(2013)?[\W_]?(plus|\+(?![a-z]))")  # it has another order


def split_layout(given: str | Path) -> tuple[str | None, Path]:
    """The parts of `LAYOUT:PATH`. A path that exists wins."""
    name, colon, rest = str(given).partition(":")
    if colon and name.lower() in NAMES and not Path(given).exists():
        return name.lower(), user_path(rest)
    return None, user_path(given)


def with_layout(layout: str | None, path: Path) -> Path:
    return path if layout is None else Path(f"{layout}:{path}")


def check_exists(path: Path) -> None:
    if not fixed_part(path).exists():
        name, colon, _ = str(path).partition(":")
        hint = suggestion(name, NAMES, "the layout {}") if colon else ""
        raise InputError(f"{path}: no such file or folder{hint}")


def _evident(path: Path) -> str | None:
    is_file = not path.is_dir()
    fitting = [
        name
        for name, layout in LAYOUTS.items()
        if layout.is_file == is_file and layout.evidence and layout.evidence(path)
    ]
    if len(fitting) > 1 and fitting[0] in face_sets.LAYOUTS:
        cures = " or ".join(f"{name}:{path}" for name in fitting)
        raise InputError(f"{path}: its files fit two sets; write {cures}")
    return fitting[0] if fitting else None


def _sets_below(root: Path, depth: int = _DEEPEST_SET) -> list[Path]:
    """The whole data sets among a folder's descendants."""
    names, found = contents(root)[1], []
    for folder in (root / name for name in names if depth and len(names) <= _MOST_SETS_IN_A_FOLDER):
        is_set = _evident(folder) or folders.has_labelled_splits(folder)
        found += [folder] if is_set else _sets_below(folder, depth - 1)
    return found


def _lies_alone(folder: Path, root: Path) -> bool:
    """Whether it holds all of the root's images, but for a few loose ones such as a preview."""
    while folder != root:
        images, names = contents(folder.parent)
        others = (folder.parent / name for name in names if name != folder.name)
        if len(images) > 3 or any(map(holds_images, others)):
            return False
        folder = folder.parent
    return True


def _own_folder(path: Path) -> tuple[Path, list[Path]]:
    """The data set's own file or folder, where the user gave the one that it was unpacked in.

    A folder that holds more than one set stays as it is, and comes with the whole sets in it.
    """
    if not path.is_dir() or _evident(path) or folders.split_folders(path):
        return path, []
    sets = _sets_below(path)
    known = [path / name for name in _UNPACKED if (path / name).is_dir() and _evident(path / name)]
    if len(known) == 1 and sets in ([], known):
        return known[0], []
    if sets and (len(sets) > 1 or not _lies_alone(sets[0], path)):
        return path, sets
    return sets[0] if sets else folders.without_wrappers(path), []


def is_benchmark(path: Path) -> bool:
    """Whether it is a file, or one set that is more than folders of images."""
    try:
        return _evident(_own_folder(path)[0]) is not None
    except InputError as error:  # its files fit two sets, and every image is wanted
        say(f"taking every image whole, without boxes: {error}")
        return False


def _joined(path: Path, sets: list[Path]) -> Domain:
    """Several sets as one without labels. Each keeps its splits, and the images beside them train."""
    names = [folder.relative_to(path).as_posix() for folder in sets]
    starts = tuple(f"{path}/{name}/" for name in names)
    others = [file for file in images_below(path) if not file.startswith(starts)]
    parts = {"train": [ImageSet(as_files(others))]}
    for folder in sets:
        for split, part in _recognised(folder).splits.items():
            parts.setdefault(split, []).append(part)
    shown = ", ".join(names[:8])
    held = f"the data sets {shown}" if len(sets) > 1 else f"the data set {shown} and other images"
    cure = f"write folders:{path} to take each of its folders as an identity or class"
    doubt = f"it holds {held}; give one set's own folder, or {cure}"
    splits = {s: replace(concatenate(own), ids=None, cameras=None) for s, own in parts.items()}
    return Domain(path, splits, layout="several-sets", doubt=doubt)


def _read_as(name: str, path: Path) -> Domain:
    if LAYOUTS[name].is_file == path.is_dir():
        kind = "file" if path.is_dir() else "folder"
        raise InputError(f"{path}: the layout {name} is for a {kind}")
    return replace(LAYOUTS[name].read(path), layout=name)


def _recognised(path: Path, layout: str | None = None) -> Domain:
    if is_pattern(path) and not layout:
        return read_pattern(path)
    root, sets = _own_folder(path)
    if sets:
        return _joined(root, sets)
    if name := layout or _evident(root):
        return _read_as(name, root)
    return reid_sets.by_names_if_evident(_read_as("folders", root), path)


def read_layout(layout: str | None, path: Path) -> Domain:
    """None takes the layout that the evidence shows."""
    if layout in numberings.ORDERS:
        if (domain := _recognised(path)).layout in face_sets.LAYOUTS:
            say(
                f"{path}: its lists keep the order of {domain.layout}; for another, write a manifest"
            )
        return numberings.named(domain, str(layout))
    is_fer_plus = layout is None and _FER_PLUS.search(path.name)
    if (domain := _read_as_given(layout, path)).layout == "fer2013-csv" and not is_fer_plus:
        return replace(numberings.named(domain, "fer2013"), layout=domain.layout)
    return domain


def _read_as_given(layout: str | None, path: Path) -> Domain:
    """For any layout but an order of the expressions."""
    if layout in (None, "pattern", "several-sets"):
        domain = _recognised(path)
        order = numberings.evident_order(domain)
        return numberings.named(domain, order) if order else domain
    if layout not in LAYOUTS:
        raise InputError(f"{path}: this release has no layout {layout}")
    if layout == "folders":
        return _read_as(layout, path)
    if layout in face_sets.LAYOUTS:
        roots = (path, *(path / name for name in _UNPACKED))
        listed = (root for root in roots if face_sets.lists_in(root, face_sets.LAYOUTS[layout]))
        return _read_as(layout, next(listed, path))
    return _recognised(path, layout)
