"""What the methods that cluster their target share: settings, checks and each epoch's pseudo-labels."""

import sys
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from cdkernels import _distributed
from cdkernels._console import say
from cdkernels._errors import InputError
from cdkernels.data.image_set import Domain
from cdkernels.models.backbones import BACKBONES
from cdkernels.retrieval.jaccard import pseudo_labels
from cdkernels.retrieval.knn.neighbours import ENGINES
from cdkernels.retrieval.variants import VARIANTS
from cdkernels.trainers.options import option
from cdkernels.trainers.settings import Settings

JACCARD_HELP = "whose Jaccard distance: IDM's, SpCL's, or the camera-aware one"


@dataclass(frozen=True, kw_only=True)
class ClusteringSettings(Settings):
    arch: str = option("small", f"small, {BACKBONES}", aliases=("-a",))
    preprocessing: str = option(
        "warp",
        "warp jitters small images; pad-crop flips, crops and erases as the paper does",
        choices=("warp", "pad-crop"),
    )
    num_instances: int = option(4, "images per identity in a batch; 0 shuffles", least=0)
    jaccard: str = option("idm", JACCARD_HELP, choices=VARIANTS)
    k1: int = option(20, "neighbours of the Jaccard distance, unless it is camera-aware", least=1)
    k2: int = option(6, "neighbours averaged by it, unless it is camera-aware", least=1)
    eps: float = option(0.5, "DBSCAN's radius", least=0)
    min_samples: int = option(4, "DBSCAN's least neighbourhood", least=1)
    engine: str = option("native", "the neighbour search", choices=ENGINES)
    step_size: int = option(6, "epochs between tenfold drops of the learning rate", least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_instances and self.batch_size % self.num_instances:
            raise InputError(
                f"`batch_size` {self.batch_size} is not a multiple of `num_instances` "
                f"{self.num_instances}"
            )
        if not 0 < self.eps < 1:
            raise InputError(f"`eps`: expected a value between 0 and 1, got {self.eps}")


def check_cameras(target: Domain, settings: ClusteringSettings) -> None:
    if settings.jaccard == "camera" and target.split("train").cameras is None:
        raise InputError(
            f"`jaccard` camera needs each training image's camera, and {target.path} gives none; "
            "a manifest with a camera column does"
        )


def cluster(
    features: Tensor, cameras: np.ndarray | None, settings: ClusteringSettings, epoch: int
) -> tuple[np.ndarray, dict[str, float]]:
    """Each image's cluster, or -1, and the counts for the log. The processes share the search."""
    k2_intra, k2_inter = (3, 3) if epoch == 0 else (2, 4)  # CA-Jaccard's warm-up
    labels = pseudo_labels(
        features,
        settings.k1,
        settings.k2,
        settings.eps,
        settings.min_samples,
        engine=settings.engine,
        progress=sys.stderr.isatty(),
        variant=settings.jaccard,
        cameras=cameras,
        k2_intra=k2_intra,
        k2_inter=k2_inter,
        group=_distributed.group(),
    ).numpy()
    count, outliers = int(labels.max()) + 1, int((labels < 0).sum())
    if count < 2:
        advice = "raise" if 2 * outliers > len(labels) else "lower"
        raise InputError(
            f"found {count} clusters and {outliers} outliers among {len(labels)} target images with "
            f"eps {settings.eps}, and training needs two clusters: {advice} `eps`, or lower `k1`"
        )
    if count * settings.num_instances < settings.batch_size and settings.num_instances:
        say(f"only {count} clusters, so a batch repeats some; a lower `eps` or `k1` gives more")
    return labels, {"clusters": count, "outliers": outliers}


def unit_means(features: Tensor, labels: np.ndarray) -> Tensor:
    """A row for each label from 0 on. They are summed on the host, where the order is fixed."""
    sums = torch.zeros(labels.max() + 2, features.shape[1])
    return normalize(sums.index_add_(0, torch.from_numpy(labels) + 1, features.cpu())[1:])
