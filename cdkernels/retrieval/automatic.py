"""Prepares features for clustering, and chooses DBSCAN's radius, both without labels."""

import numpy as np
import torch

from cdkernels.retrieval.index import Neighbourhoods
from cdkernels.retrieval.knn.rows import Rows

USUAL_RADII = (0.3, 0.35, 0.4, 0.45, 0.5, 0.55, 0.6, 0.65, 0.7)
FURTHER_RADII = (0.1, 0.15, 0.2, 0.25, 0.75, 0.8, 0.85, 0.9)
KEPT_SHARE = 0.8  # of the best score that any radius gives
# A camera that saw few images may have seen one identity, which its mean would erase. So each
# camera's mean is pulled toward the common one, by the weight of this many images.
PRIOR_IMAGES = 10


def suited_neighbours(images: int) -> int:
    """`k1`. In a small set, the usual 30 neighbours would span several identities."""
    return min(max(images // 15, 6), 30)


def centred(features: Rows, cameras: np.ndarray | None) -> Rows:
    """Rows of unit length, less what all images of their camera share. The sums are the host's."""
    rows = torch.empty(len(features), features.width)
    for part in features.blocks():
        rows[part] = features[part]
    groups = np.zeros(len(rows)) if cameras is None else cameras
    codes = torch.from_numpy(np.unique(groups, return_inverse=True)[1])
    counts = codes.bincount()[:, None]
    sums = rows.new_zeros(len(counts), rows.shape[1]).index_add_(0, codes, rows)
    means = (sums + PRIOR_IMAGES * sums.sum(0) / len(rows)) / (counts + PRIOR_IMAGES)
    for block, own in zip(rows.split(4096), codes.split(4096), strict=True):
        rest = block - means[own]
        # A row that is all but the mean has no direction left, and stays as it was.
        has_direction = rest.norm(dim=1, keepdim=True) > 1e-4
        block.copy_(torch.nn.functional.normalize(rest.where(has_direction, block)))
    return Rows(rows.to(features.device))


def _score(labels: np.ndarray) -> float:
    """How many clusters of equal size would have this entropy, times the share of pairs without an outlier.

    A bare count would favour fragments among many outliers, and crumbs beside one huge cluster.
    """
    clustered = labels[labels >= 0]
    shares = np.unique(clustered, return_counts=True)[1] / len(clustered)
    return float(np.exp(-shares @ np.log(shares))) * (len(clustered) / len(labels)) ** 2


def widest_radius(
    found: Neighbourhoods, min_samples: int, least_clusters: int = 2
) -> tuple[float, np.ndarray]:
    """The widest radius whose score is near the best, and its labels.

    The radius with the best score parts each identity's views, and training would then push those
    views apart. Merging too much does less harm. If no radius gives `least_clusters`, the result is
    among those that come nearest.
    """
    labels: dict[float, np.ndarray] = {}
    for radii in (USUAL_RADII, FURTHER_RADII):
        labels |= zip(radii, found.clusters(radii, min_samples), strict=True)
        counts = {radius: own.max() + 1 for radius, own in labels.items()}
        if (most := max(counts.values())) >= least_clusters:
            break
    enough = min(least_clusters, most)
    scores = {radius: _score(own) for radius, own in labels.items() if counts[radius] >= enough}
    least_score = KEPT_SHARE * max(scores.values())
    radius = max(radius for radius, score in scores.items() if score >= least_score)
    return radius, labels[radius]


def cluster_counts(labels: np.ndarray) -> dict[str, float]:
    sizes = np.bincount(labels[labels >= 0])
    outliers, largest = int((labels < 0).sum()), int(sizes.max(initial=0))
    return {"clusters": len(sizes), "outliers": outliers, "largest_cluster": largest}
