"""Reads the ten expression sets as AGRA's authors lay them out, and RAF-DB as it is issued."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cdkernels._console import say
from cdkernels._errors import InputError
from cdkernels._files import read_text
from cdkernels.data.faces.classes import plain_class
from cdkernels.data.image_set import EXPRESSIONS, Domain, ImageSet, as_files
from cdkernels.data.readers.listing import contents, is_image, list_lines, listed_file


@dataclass(frozen=True)
class Layout:
    """Paths are relative to the set's folder. {list} is the split's list, and {label} the class.

    A list is a text file whose rows start with the image's name, or a folder. Boxes and landmarks
    are the index of their first field in a row, or a folder of one .txt file per image.
    """

    name: str
    lists: tuple[str, str]  # train, test
    images: str
    boxes: int | str | None
    landmarks: int | str | None
    labels: str  # what is stored for each of EXPRESSIONS; a class folder goes by its name
    label_field: int = -1
    members: str | None = None  # where a list is a folder: the files that each make a sample
    split_by_prefix: bool = False
    has_other_labels: bool = False
    suffixes: tuple[str, str, str] = ("", "", "")  # in the names of images, boxes and landmarks
    attributes: int = 0  # the fields after the landmarks in their file

    @property
    def least_fields(self) -> int:
        return 17 if isinstance(self.landmarks, int) else 6 if isinstance(self.boxes, int) else 2


_IN_ORDER, _FER = "0 1 2 3 4 5 6", "5 2 1 3 4 0 6"
_PAIR, _MARKS = ("list/train_list.txt", "list/val_list.txt"), "annos/landmark_5"
_RAF, _ONE, _JAFFE = "EmoLabel/list_patition_label.txt", "list/list.txt", "list/list_putao.txt"
_EXPW = "list/Landmarks_5/{}_list_5landmarks.txt"
_SFEW = "{list}/Annotations/Bboxs/{label}"

# fmt: off
_LAYOUTS = (
    Layout("RAF", (_RAF, _RAF), "Image/original", "Annotation/boundingbox", "Annotation/Landmarks_5",
           "1 2 3 4 5 6 7", 1, split_by_prefix=True),
    Layout("RAF-original", (_RAF, _RAF), "Image/original", "Annotation/boundingbox", "Annotation/manual",
           "1 2 3 4 5 6 7", 1, split_by_prefix=True, suffixes=("", "_boundingbox", "_manu_attri"),
           attributes=3),
    Layout("RAF-aligned", (_RAF, _RAF), "Image/aligned", None, None,
           "1 2 3 4 5 6 7", 1, split_by_prefix=True, suffixes=("_aligned", "", "")),
    Layout("Asian", _PAIR, "images", 1, _MARKS, "3 6 5 1 4 9 0", has_other_labels=True),
    Layout("CK+", ("Train/CK+_Train_crop", "Val/CK+_Val_crop"), "{list}/{label}", None,
           "{list}/landmark_5/{label}|landmark_5/{label}",
           "", members="{list}/{label}"),
    Layout("JAFFE", (_JAFFE, _JAFFE), "images", "annos/bbox", _MARKS, _IN_ORDER, 1),
    Layout("SFEW", ("Train", "Val"), "{list}/imgs/{label}", _SFEW,
           "{list}/Annotations/Landmarks_5/{label}",
           "", members=_SFEW),
    Layout("FER2013-lists", _PAIR, "images", None, _MARKS, _FER),
    Layout("ExpW", (_EXPW.format("train"), _EXPW.format("val")), "data/image/origin", 2, 7, _FER, 6),
    Layout("MMI", (_ONE, _ONE), "images", "annos/bbox", _MARKS, _FER, 1),
    Layout("Oulu", (_ONE, _ONE), "images", None, f"{_MARKS}/VL_Acropped/Strong", _IN_ORDER, 1),
    Layout("Western", ("list/train_random.txt", "list/val_random.txt"), "images", 1,
           "annos/5_landmarks", "2 5 4 1 3 6 0"),
)
# fmt: on
LAYOUTS = {layout.name.lower(): layout for layout in _LAYOUTS}


def lists_in(root: Path, layout: Layout) -> list[Path]:
    names = ((layout.members or "{list}").format(list=name, label="") for name in layout.lists)
    return [root / name for name in names if (root / name).exists()]


def fitting_layouts(root: Path) -> list[str]:
    """Some sets share their list names. Their rows, folders or name tell them apart."""

    def fields_fit(layout: Layout) -> bool:
        first_row = next(list_lines(lists_in(root, layout)[0]), ("", ""))[1]
        return len(first_row.split()) >= layout.least_fields

    def has_folders(layout: Layout) -> bool:
        parts = layout.images, layout.boxes, layout.landmarks
        return all((root / part).is_dir() for part in parts if isinstance(part, str))

    def is_named(layout: Layout) -> bool:
        return layout.name.lower().split("-")[0] in root.resolve().name.lower()

    candidates = [layout for layout in _LAYOUTS if lists_in(root, layout)]
    if not (root / "images").is_dir():  # any tree may have a list/train_list.txt
        candidates = [layout for layout in candidates if layout.images != "images"]
    for test in (fields_fit, has_folders, is_named):
        if len(candidates) > 1:
            candidates = list(filter(test, candidates)) or candidates
    if all(layout.lists[0] == _RAF for layout in candidates):  # its editions, the richest first
        with_images = [layout for layout in candidates if (root / layout.images).is_dir()]
        is_as_issued = any(root.glob("Annotation/boundingbox/*_boundingbox.txt"))
        fitting = [own for own in with_images if any(own.suffixes) or not is_as_issued]
        candidates = (fitting or candidates)[:1]
    return [layout.name.lower() for layout in candidates]


def _numbers(place: object, fields: Sequence[str], count: int) -> list[int]:
    try:
        if len(fields) == count:
            return [math.trunc(float(field)) for field in fields]
    except (ValueError, OverflowError):
        pass
    raise InputError(f"{place}: expected {count} numbers, got {' '.join(fields)!r}")


def _class_of(folder: str) -> int:
    """Its place among EXPRESSIONS, or after them."""
    name = plain_class(folder)
    return EXPRESSIONS.index(name) if name in EXPRESSIONS else len(EXPRESSIONS)


def _rows(root: Path, layout: Layout, listing: str) -> Iterator[tuple[str, list[str]]]:
    if layout.members is None:
        yield from ((place, line.split()) for place, line in list_lines(root / listing))
        return
    top = root / layout.images.format(list=listing, label="")
    for label in sorted(contents(top)[1] if top.is_dir() else (), key=_class_of):
        names = images = contents(top / label)[0]
        if layout.members == layout.boxes:  # the authors leave out an image that has no box
            boxes = root / layout.members.format(list=listing, label=label)
            names = sorted(file.stem for file in boxes.glob("[!.]*.txt"))
        if len(names) < len(images):
            say(f"{top / label}: leaving out {len(images) - len(names)} images that have no box")
        yield from ((str(top / label), [name, label]) for name in names)


def _read_split(root: Path, layout: Layout, split: str, listing: str) -> ImageSet:
    labels, skipped = layout.labels.split(), 0
    files, ids, boxes, landmarks = [], [], [], []

    def folder(template: str) -> Path:
        options = [root / t.format(list=listing, label=label) for t in template.split("|")]
        return next((option for option in options if option.is_dir()), options[0])

    def annotation(source: int | str, count: int, suffix: str, ignored: int = 0) -> list[int]:
        if isinstance(source, int):
            return _numbers(place, fields[source : source + count], count)
        file = listed_file(place, folder(source), f"{stem}{suffix}.txt")
        values = (text := read_text(Path(file))).split()
        if [len(line.split()) for line in text.strip().splitlines()] == [5, 5]:
            raise InputError(
                f"{file}: expected each landmark's x before its y, got two rows of five"
            )
        return _numbers(file, values[:count] if len(values) == count + ignored else values, count)

    for place, fields in _rows(root, layout, listing):
        if len(fields) < layout.least_fields:
            raise InputError(f"{place}: expected {layout.least_fields} fields, got {len(fields)}")
        name, label = fields[0], fields[layout.label_field]
        if layout.split_by_prefix and not name.startswith(split):
            if not name.startswith(("train", "test")):
                raise InputError(f"{place}: expected a name that starts with train or test")
            continue
        if not (layout.members or label in labels or (layout.has_other_labels and label.isdigit())):
            raise InputError(f"{place}: expected a label among {sorted(labels)}, got {label!r}")
        index = _class_of(label) if layout.members else [*labels, label].index(label)
        if index == len(EXPRESSIONS):
            skipped += 1
            continue
        if not is_image(name):
            name += ".png" if (folder(layout.images) / f"{name}.png").exists() else ".jpg"
        (stem, extension), (of_image, of_box, of_marks) = name.rsplit(".", 1), layout.suffixes
        files.append(listed_file(place, folder(layout.images), f"{stem}{of_image}.{extension}"))
        ids.append(index)
        if layout.boxes is not None:
            boxes.append(annotation(layout.boxes, 4, of_box))
        if layout.landmarks is not None:
            landmarks.append(annotation(layout.landmarks, 10, of_marks, layout.attributes))
    if skipped:
        say(f"{root / listing}: leaving out {skipped} images of classes other than AGRA's seven")
    points = None if layout.landmarks is None else np.reshape(landmarks, (-1, 5, 2))
    corners = np.reshape(boxes, (-1, 4)) if boxes else np.full((len(files), 4), np.nan)
    return ImageSet(as_files(files), np.array(ids, np.int64), None, corners, points)


def read_face_set(root: Path, layout: Layout) -> Domain:
    if len(set(layout.lists)) == 1 and not layout.split_by_prefix:
        whole = _read_split(root, layout, "train", layout.lists[0])
        return Domain(root, {"train": whole, "test": whole}, EXPRESSIONS)
    splits = {
        split: _read_split(root, layout, split, listing)
        for split, listing in zip(("train", "test"), layout.lists, strict=True)
        if (root / listing).exists()
    }
    return Domain(root, splits, EXPRESSIONS)
