"""Reads a folder per identity or class, or a flat folder, alone or under train/, query/ and so on."""

from pathlib import Path

from cdkernels._errors import InputError
from cdkernels.data.image_set import SPLITS, Domain, ImageSet, as_files, numbered
from cdkernels.data.listing import contents, images_below


def _files_and_ids(folder: Path) -> tuple[list[str], list[str]]:
    """A flat folder has no ids."""
    loose, folders = contents(folder)
    nested = [(file, name) for name in folders for file in images_below(folder / name)]
    if loose and nested:
        raise InputError(
            f"{folder}: expected either images or a folder per identity or class, found both "
            f"{loose[0]} and {nested[0][1]}/"
        )
    files = [f"{folder}/{name}" for name in loose] + [file for file, _ in nested]
    return files, [name for _, name in nested]


def read_folders(root: Path) -> Domain:
    parts = {name.lower(): root / name for name in contents(root)[1] if name.lower() in SPLITS}
    others = [name for name in contents(root)[1] if name.lower() not in SPLITS]
    if parts and (stray := next((name for name in others if images_below(root / name)), None)):
        raise InputError(
            f"{root}: {stray}/ lies beside {next(iter(parts))}/, but is not one of {', '.join(SPLITS)}"
        )
    listed = {split: _files_and_ids(part) for split, part in (parts or {"train": root}).items()}
    if not any(files for files, _ in listed.values()):
        raise InputError(f"{root}: holds no images")
    ids, names = numbered({split: texts for split, (_, texts) in listed.items() if texts})
    splits = {s: ImageSet(as_files(files), ids.get(s)) for s, (files, _) in listed.items()}
    return Domain(root, splits, names)
