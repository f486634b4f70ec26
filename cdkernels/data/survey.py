"""Looks at some images, so that defaults can suit them."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from cdkernels.data.image_set import Domain, ImageSet, spread_rows

SAMPLED_IMAGES = 48  # of each set
SMALL_SIDE = 32
INPUT_PIXELS, SIDE_STEP = 128 * 64, 32
FEW_LABELS = 20
_LINKED = re.compile(r"/row(\d+)[-.][^/]*$")  # as `cluster` names the files in its folders


@dataclass(frozen=True)
class Survey:
    count: int
    side: float  # the median of the longer sides, in the set where that is largest
    aspect: float  # the median of height over width

    @classmethod
    def of(cls, parts: Sequence[ImageSet]) -> Self:
        sizes = []
        for part in parts:
            rows = spread_rows(len(part), SAMPLED_IMAGES)
            sizes.append(np.array([part.subject(row).size for row in rows]))
        widths, heights = np.concatenate(sizes).T
        side = max(float(np.median(own.max(1))) for own in sizes)
        return cls(sum(map(len, parts)), side, float(np.median(heights / widths)))

    @property
    def is_small(self) -> bool:
        return self.side <= SMALL_SIDE

    def input_size(self, height: int | None, width: int | None) -> dict[str, int]:
        """A size of the images' own shape. A side that is given decides the other."""
        shape = min(max(self.aspect, 1 / 4), 4)
        exact = height or (width * shape if width else math.sqrt(INPUT_PIXELS * shape))
        sides = [SIDE_STEP * max(1, round(side / SIDE_STEP)) for side in (exact, exact / shape)]
        return {"height": height or sides[0], "width": width or sides[1]}


def labels_are_classes(domain: Domain) -> bool:
    """Classes come again in the test split, where identities are new. Without one, they are few."""
    train = domain.split("train", labelled=True)
    if "query" in domain.splits:
        return False
    labels = np.unique(np.asarray(train.ids))
    if domain.has_labelled(domain.test_name):
        return bool(np.isin(np.asarray(domain.splits[domain.test_name].ids), labels).mean() > 0.5)
    linked = {found[1] for row in range(len(train)) if (found := _LINKED.search(train.name(row)))}
    are_clusters = len(linked) == len(train) or (domain.id_names is None and -1 in labels)
    return train.cameras is None and len(labels) <= FEW_LABELS and not are_clusters
