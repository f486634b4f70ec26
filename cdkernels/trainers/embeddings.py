"""Named features: made from images, or written to files and read back to be searched."""

import csv
import io
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cdkernels._console import warn
from cdkernels._errors import InputError
from cdkernels._files import (
    as_text_cell,
    atomic_file,
    from_text_cell,
    open_matrix,
    write_csv,
    write_text,
)
from cdkernels.data.named import NamedImages, named_images
from cdkernels.trainers.deployed import Deployed


@dataclass(frozen=True)
class Embeddings:
    names: list[str]
    values: Any  # [N, D]
    images: Callable[[], NamedImages] | None = None  # where they can still be found


def apply_to(model: Deployed, images: Any, output: str, split: str | None = None) -> Embeddings:
    named = named_images(images, split)
    model.method.remark_on(named.origin, named.parts)
    parts = [model.apply(part, output) for part in named.parts]
    values = torch.cat(parts) if len(parts) > 1 else parts[0]
    return Embeddings(named.names, values.numpy(), lambda: named)


def files_of(path: Path) -> tuple[Path, Path, Path]:
    """The features, each row's name, and the images and model that they came from."""
    return path, path.with_suffix(".names.csv"), path.with_suffix(".origin.json")


def write(
    path: Path, embedded: Embeddings, model: Deployed, images: Path, split: str | None
) -> None:
    _, listing, origin = files_of(path)
    with atomic_file(path) as file:
        np.save(file, embedded.values)
    write_csv(listing, ["row", "path"], enumerate(map(as_text_cell, embedded.names)))
    facts = {"images": str(images.resolve()), "split": split, "model": model.digest}
    write_text(origin, json.dumps(facts, indent=2) + "\n")


def _read_names(listing: Path, count: int) -> list[str]:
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
    return [from_text_cell(row["path"]) for row in rows]


def _read(path: Path, model: Deployed) -> Embeddings:
    _, listing, origin = files_of(path)
    values = open_matrix(path)
    names = _read_names(listing, len(values))
    if not origin.exists():  # version 0.1 wrote none
        return Embeddings(names, values)
    try:
        facts = json.loads(origin.read_bytes())
        images, split, digest = facts["images"], facts["split"], facts["model"]
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"{origin}: not as embed wrote it ({error!r})") from error
    if digest != model.digest:
        warn(f"{path} was embedded by another model or for another domain, so matches may be wrong")
    return Embeddings(names, values, lambda: named_images(images, split))


def features_of(model: Deployed, given: Any, split: str | None = None) -> Embeddings:
    """Of images, or of what `embed` returned or wrote."""
    if isinstance(given, str | os.PathLike) and Path(given).suffix.lower() == ".npy":
        if split is not None:
            raise InputError(f"{given} holds features, which have no splits")
        return _read(Path(given), model)
    if (
        isinstance(given, tuple | list)
        and len(given) == 2
        and isinstance(given[1], np.ndarray | torch.Tensor)
    ):
        names, values = given
        if values.ndim != 2 or len(names) != len(values):
            raise InputError(
                f"expected a row of features for each of {len(names)} names, got shape {list(values.shape)}"
            )
        return Embeddings(list(names), values)
    return apply_to(model, given, "features", split)
