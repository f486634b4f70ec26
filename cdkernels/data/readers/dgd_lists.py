"""Reads the folders of the Domain Guided Dropout authors, with meta.json and split.json."""

import itertools
import json
from pathlib import Path

from cdkernels._errors import InputError
from cdkernels.data.image_set import Domain, from_files

Row = tuple[Path, int, int]


def _read_lists(file: Path, *keys: str) -> list[list]:
    try:
        contents = json.loads(file.read_bytes())
        return [list(contents[key]) for key in keys]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{file}: expected JSON with the lists {', '.join(keys)} ({error!r})"
        ) from error


def is_formatted(folder: Path) -> bool:
    meta, split = folder / "meta.json", folder / "split.json"
    return (
        meta.is_file()
        and split.is_file()
        and (b"identities" in meta.read_bytes() or b"trainval" in split.read_bytes())
    )


def read_formatted(folder: Path) -> Domain:
    """A probe identity's first half of views are its queries, and the rest go to the gallery."""
    (identities,) = _read_lists(folder / "meta.json", "identities")
    train, probes, gallery = _read_lists(
        folder / "split.json", "trainval", "test_probe", "test_gallery"
    )
    for identity in (*train, *probes, *gallery):
        if not isinstance(identity, int) or not 0 <= identity < len(identities):
            raise InputError(
                f"{folder}: split.json names identity {identity!r}, which meta.json lacks"
            )
    if missing := set(probes) - set(gallery):
        raise InputError(f"{folder}: probe identity {min(missing)} is not in test_gallery")

    rows: dict[str, list[Row]] = {"train": [], "query": [], "gallery": []}
    for part, members in (("train", train), ("gallery", gallery)):
        for identity in sorted(members):
            views = identities[identity]
            queries = len(views) // 2 if part == "gallery" and identity in probes else 0
            for view, names in enumerate(views):
                split = "query" if view < queries else part
                rows[split] += [(folder / name, identity, view) for name in names]
    for file, _, _ in itertools.chain(*rows.values()):
        if not file.is_file():
            raise InputError(f"{file}: listed in meta.json, but there is no such file")
    return Domain(folder, {split: from_files(part) for split, part in rows.items()})
