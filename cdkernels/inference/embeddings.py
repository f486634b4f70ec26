"""Named features: made from images, or written to files and read back to be searched."""

import csv
import functools
import io
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
import torch

from cdkernels._errors import InputError
from cdkernels._files import (
    as_text_cell,
    atomic_files,
    csv_text,
    from_text_cell,
    is_matrix_file,
    open_matrix,
    user_path,
)
from cdkernels.data.named import NamedImages, named_images
from cdkernels.data.readers.layouts import split_layout, with_layout
from cdkernels.inference.model import LoadedModel


class ChangedError(InputError):
    """The images behind a file of features are no longer those that were embedded."""


def _no_images() -> NamedImages:
    raise InputError("the features do not say where their images are; embed them again")


@dataclass(frozen=True)
class Embeddings:
    names: list[str]
    values: Any  # [N, D]
    images: Callable[[], NamedImages] = _no_images  # finds the images that were embedded
    boxes: Sequence[str] = ()  # as text, if any row has one


def apply_to(model: LoadedModel, images: Any, output: str, split: str | None = None) -> Embeddings:
    named = named_images(images, split)
    model.remark_on(named.origin, named.parts)
    parts = [model.apply(part, output) for part in named.parts]
    values = torch.cat(parts) if len(parts) > 1 else parts[0]
    return Embeddings(named.names, values.numpy(), lambda: named, named.box_cells())


def classify(
    model: LoadedModel, images: Any, split: str | None
) -> tuple[Embeddings, list[str], np.ndarray]:
    """The logits, each image's likeliest class, and that class's probability."""
    if (classes := model.classes) is None:
        raise InputError("this is a re-identification model and has no classes; use embed")
    scored = apply_to(model, images, "logits", split)
    probabilities, best = torch.from_numpy(scored.values).softmax(1).max(1)
    return scored, [classes[index] for index in best.tolist()], probabilities.numpy()


def files_of(path: Path) -> tuple[Path, Path, Path]:
    """The features, each row's name, and the images and model that they came from."""
    return path, path.with_suffix(".names.csv"), path.with_suffix(".origin.json")


def write(
    path: Path, embedded: Embeddings, model: LoadedModel, images: Path, split: str | None
) -> None:
    layout, place = split_layout(images)
    # A manifest that is a link names its images from where the link is.
    source = str(with_layout(layout, place.parent.resolve() / place.name))
    origin = _Origin(source, split, model.digest, embedded.images().digests())
    columns = {"row": range(len(embedded.names)), "path": map(as_text_cell, embedded.names)}
    columns |= {"bbox": embedded.boxes} if embedded.boxes else {}
    names = csv_text(list(columns), zip(*columns.values(), strict=True))
    _, listing, origin_file = files_of(path)
    with atomic_files([path, origin_file, listing]) as (values, notes, rows):
        np.save(values, embedded.values)
        notes.write(json.dumps(origin._asdict()).encode() + b"\n")
        rows.write(names.encode(errors="surrogateescape"))


def _read_names(listing: Path, count: int) -> tuple[list[str], list[str]]:
    """With the boxes, if there are any."""
    if not listing.exists():
        raise InputError(f"{listing} is missing; embed writes it to name the rows")
    text = listing.read_bytes().decode("utf-8-sig", errors="surrogateescape")
    try:
        rows = list(csv.DictReader(io.StringIO(text, newline=""), strict=True))
    except csv.Error as error:
        raise InputError(f"{listing}: not valid CSV ({error})") from error
    if [row.get("row") for row in rows] != list(map(str, range(count))) or not all(
        r.get("path") for r in rows
    ):
        raise InputError(
            f"{listing}: expected the rows 0 to {count - 1} and their paths, as embed wrote them"
        )
    return [from_text_cell(r["path"]) for r in rows], [r["bbox"] for r in rows if "bbox" in r]


class _Origin(NamedTuple):
    images: str
    split: str | None
    model: str
    digests: list[str] | None = None  # of each image; version 0.2 wrote none


def _read_origin(origin: Path) -> _Origin | None:
    if not origin.exists():  # version 0.1 wrote none
        return None
    try:
        return _Origin(**json.loads(origin.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{origin}: not as embed wrote it ({error!r})") from error


def _check_unchanged(images: NamedImages, origin: _Origin | None) -> NamedImages:
    if origin is not None and origin.digests is not None:
        for name, now, then in zip(images.names, images.digests(), origin.digests, strict=False):
            if now != then:
                raise ChangedError(f"{name} in {images.origin} has changed since it was embedded")
    return images


def _as_stored(images: NamedImages, names: list[str]) -> NamedImages:
    """Version 0.2 embedded a set such as JAFFE twice, since its one list is both of its splits."""
    twice = NamedImages(images.origin, images.names * 2, images.parts * 2)
    return twice if names == twice.names else images


def source_of(path: Path) -> str | None:
    """The data that `embed` noted as the origin of a file of features."""
    origin = _read_origin(files_of(path)[2])
    return origin and origin.images


def _read(path: Path, model: LoadedModel) -> Embeddings:
    _, listing, origin_file = files_of(path)
    values = open_matrix(path)
    names, boxes = _read_names(listing, len(values))
    if (origin := _read_origin(origin_file)) is None:
        return Embeddings(names, values, boxes=boxes)
    if model.has_changed:
        raise InputError(
            f"{path} was embedded by another model, since this one's weights have changed; give what its "
            "embed returns as the gallery"
        )
    if origin.model != model.digest:
        raise InputError(
            f"{path} was embedded by another model, for another domain or at another size, so its "
            "similarities would mean nothing; embed those images again"
        )

    @functools.cache
    def images() -> NamedImages:
        found = _as_stored(named_images(origin.images, origin.split), names)
        if len(found.names) != len(names) or not all(map(_is_same_path, found.names, names)):
            raise ChangedError(f"{found.origin} has changed since it was embedded")
        return _check_unchanged(found, origin)

    return Embeddings(names, values, images, boxes)


def _is_same_path(first: str, second: str) -> bool:
    """Either may be relative to a folder that the other names."""
    ends = (reversed(PurePath(path).parts) for path in (first, second))
    return all(a == b for a, b in zip(*ends, strict=False))


def images_behind(path: Path, count: int, data: str | None, split: str | None) -> NamedImages:
    """The images of a file of features, row for row. What `embed` wrote beside it must agree."""
    _, listing, origin_file = files_of(path)
    if (origin := _read_origin(origin_file)) and split is None:
        split = origin.split
    if not (data := data or (origin.images if origin else None)):
        raise InputError(f"nothing says which images {path} was made from; name them with `data`")
    noted = _read_names(listing, count)[0] if listing.exists() else []
    images = _as_stored(named_images(data, split), noted)
    if len(images.names) != count:
        raise InputError(
            f"{path} has {count} rows, but {data} has {len(images.names)} images; if one part of it "
            "was embedded, name that with `split`"
        )
    for row, (name, other) in enumerate(zip(noted, images.names, strict=False)):
        if not _is_same_path(name, other):
            raise InputError(
                f"row {row} of {path} is {name}, but {data} has {other} there; embed it, so that "
                "the order is the same"
            )
    return _check_unchanged(images, origin)


def features_of(model: LoadedModel, given: Any, split: str | None = None) -> Embeddings:
    """Of images, or of what `embed` returned or wrote."""
    if isinstance(given, str | os.PathLike) and is_matrix_file(path := user_path(given)):
        if split is not None:
            raise InputError(f"{given} holds features, which have no splits")
        return _read(path, model)
    if (
        isinstance(given, tuple | list)
        and len(given) == 2
        and isinstance(given[1], np.ndarray | torch.Tensor)
        and not str(given[1].dtype).endswith("uint8")  # those are pixels
    ):
        names, values = given
        if values.ndim != 2 or len(names) != len(values):
            raise InputError(
                f"expected a row of features for each of {len(names)} names, got shape {list(values.shape)}"
            )
        return Embeddings(list(names), values)
    return apply_to(model, given, "features", split)
