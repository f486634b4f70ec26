"""Merges the domains' identities into one label space (JSTL)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cdkernels._errors import InputError
from cdkernels.data.image_set import Domain, concatenate, identities_to_train
from cdkernels.data.loading.loader import ImageLoader
from cdkernels.inference.evaluation import RetrievalTest
from cdkernels.trainers.methods.dgd.settings import DgdSettings
from cdkernels.trainers.shared.reid import retrieval_test_of


@dataclass(frozen=True)
class Member:
    """One domain's place in the joint set."""

    name: str
    index: int
    first_label: int
    classes: int
    train_rows: np.ndarray
    validation_rows: np.ndarray
    test: RetrievalTest | None


def validation_rows(ids: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A fifth of the images. With two images each, no identity gives both."""
    if (np.bincount(ids) == 2).all():
        pairs = ids.argsort(kind="stable").reshape(-1, 2)
        chosen = rng.permutation(pairs)[: 2 * (len(pairs) // 5)]
        return np.sort(chosen[np.arange(len(chosen)), rng.integers(2, size=len(chosen))])
    return np.sort(rng.permutation(len(ids))[: len(ids) // 5])


class JointSet:
    def __init__(self, domains: Sequence[Domain], settings: DgdSettings) -> None:
        self.settings = settings
        names = [domain.name for domain in domains]
        self.members: list[Member] = []
        parts, first_row, self.classes = [], 0, 0
        for index, domain in enumerate(domains):
            images, classes = identities_to_train(domain)
            assert images.ids is not None
            held_out = validation_rows(images.ids, np.random.default_rng([settings.seed, index]))
            if not len(held_out):
                raise InputError(
                    f"{domain.path}: {len(images)} training images leave no samples to score"
                )
            train = np.setdiff1d(np.arange(len(images)), held_out)
            name = domain.name if names.count(domain.name) == 1 else f"{domain.name}-{index}"
            while name in names[index + 1 :] or any(name == own.name for own in self.members):
                name += f"-{index}"
            test = retrieval_test_of(domain, settings)
            rows = first_row + train, first_row + held_out
            self.members.append(Member(name, index, self.classes, classes, *rows, test))
            parts.append(images)
            first_row, self.classes = first_row + len(images), self.classes + classes
        self.loader = ImageLoader(concatenate(parts), settings.loading)
        self.domains = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
        first_labels = np.array([member.first_label for member in self.members])
        self.labels = self.loader.ids + first_labels[self.domains]
