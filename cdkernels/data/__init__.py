"""Internal. Data sets on disk, samplers, and the store and preparations that make batches."""

from dataclasses import replace
from pathlib import Path

from cdkernels._console import say
from cdkernels._errors import InputError
from cdkernels.data.image_set import Domain, ImageSet, as_files
from cdkernels.data.readers.layouts import check_exists, is_benchmark, read_layout, split_layout
from cdkernels.data.readers.listing import images_below, is_image
from cdkernels.data.readers.patterns import is_pattern
from cdkernels.data.readers.reid_sets import cameras_in_names
from cdkernels.data.summary import what_is_left_out


def _read(given: str | Path, layout: str | None) -> Domain:
    named, path = split_layout(given)
    check_exists(path)
    domain = read_layout(named or layout, path)
    if not any(map(len, domain.splits.values())):
        raise InputError(f"{path}: holds no images in the layout {domain.layout}")
    return domain


def _with_stand_ins(domain: Domain) -> Domain:
    """Beside queries, test is the gallery. val stands in for test."""
    splits = domain.splits
    if "query" in splits and "gallery" not in splits:
        splits = {"gallery" if name == "test" else name: part for name, part in splits.items()}
    if "test" not in splits:
        splits = {"test" if name == "val" else name: part for name, part in splits.items()}
    return replace(domain, splits=splits)


def read_domain(given: str | Path, layout: str | None = None) -> Domain:
    """A data set at PATH or LAYOUT:PATH."""
    return _with_stand_ins(_read(given, layout))


def read_images(given: str | Path, split: str | None = None) -> dict[str, ImageSet]:
    """The images to run a model on: one file, all below a plain folder, or a data set's splits."""
    layout, path = split_layout(given)
    check_exists(path)
    if path.is_file() and is_image(path.name):
        return {"images": ImageSet(as_files([path]))}
    if split is not None or layout or is_pattern(path) or is_benchmark(path):
        if (domain := _with_stand_ins(stored := _read(given, None))).left_out:
            say(f"{path}: {what_is_left_out(domain)}")
        if split is not None:
            return {split: (stored if split in stored.splits else domain).split(split)}
        # A set such as JAFFE trains and tests on one list, which is then given once.
        names = {id(part): name for name, part in domain.splits.items() if part}
        return {name: domain.split(name) for name in names.values()}
    if not (files := images_below(path)):
        raise InputError(f"{path}: holds no images")
    return {"images": ImageSet(as_files(files), cameras=cameras_in_names(files))}
