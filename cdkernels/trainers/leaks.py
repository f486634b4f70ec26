"""Keeps the images that a run is scored on out of its training."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cdkernels._console import say, warn
from cdkernels.data.image_set import Domain, without_junk

# A benchmark's own lists stay as they are, so that its scores compare with published ones.
USERS_LAYOUTS = ("folders", "market-names", "manifest", "pattern", "npz")


def tested_digests(domains: Sequence[Domain]) -> set[str]:
    """Of the queries and test images. A gallery may rightly be the training set, as a catalogue is."""
    if not any(domain.layout in USERS_LAYOUTS for domain in domains):
        return set()  # no set would lose an image, so none need be read
    return {
        digest
        for domain in domains
        for name in filter(domain.has_labelled, ("query", domain.test_name))
        for digest in without_junk(domain.splits[name]).subject_digests()
    }


def without_tested(domain: Domain, tested: set[str], began_with: str | None) -> Domain:
    """A resumed run keeps the training images that it `began_with`, which is their digest."""
    if not (tested and domain.layout in USERS_LAYOUTS and (train := domain.splits.get("train"))):
        return domain
    are_tested = np.array([digest in tested for digest in train.subject_digests()])
    if not are_tested.any():
        return domain
    example, kept = train.name(int(are_tested.argmax())), train.take(~are_tested)
    found = (
        f"{domain.path}: {are_tested.sum()} training images, such as {example}, are test images too"
    )
    # Where that is most of them, the set is its own test by design, and too little would be left.
    if 2 * len(kept) < len(train) or (began_with is not None and began_with != kept.digest()):
        warn(f"{found}, so the scores do not show how the model does on new images")
        return domain
    say(f"{found}, and are not trained on")
    return replace(domain, splits=domain.splits | {"train": kept})
