"""What the methods that cluster their target share: settings, checks and each epoch's pseudo-labels."""

import sys
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from cdkernels import _distributed
from cdkernels._console import say
from cdkernels._errors import InputError
from cdkernels.data.cameras import cameras_to_guess, guessed_cameras, has_cameras
from cdkernels.data.image_set import Domain
from cdkernels.data.survey import Survey
from cdkernels.retrieval.automatic import centred, cluster_counts, suited_neighbours, widest_radius
from cdkernels.retrieval.index import neighbourhoods
from cdkernels.retrieval.knn.neighbours import ENGINES
from cdkernels.retrieval.knn.rows import as_unit_rows
from cdkernels.retrieval.knn.sharing import WorkSplit
from cdkernels.retrieval.variants import VARIANTS, for_clustering
from cdkernels.trainers.options import option
from cdkernels.trainers.settings import Data, Settings
from cdkernels.trainers.shared.reid import ReidSettings
from cdkernels.trainers.stage import CannotGoOn

JACCARD_HELP = "whose Jaccard distance: IDM's, SpCL's, or the camera-aware one"


AUTO_CLUSTERING = {"eps": "auto", "centre": True, "step_size": 0, "lr": 3.5e-4}
_WITHOUT_CAMERAS = {"jaccard": ("idm", "spcl")}


@dataclass(frozen=True, kw_only=True)
class ClusteringSettings(ReidSettings):
    from_data: ClassVar[set[str]] = Settings.from_data | {"jaccard", "guess_cameras", "k1"}

    jaccard: str = option("idm", JACCARD_HELP, choices=VARIANTS)
    guess_cameras: int = option(
        0, "groups of similar backgrounds that stand in for the cameras; 0 guesses none", least=0
    )
    centre: bool = option(False, "subtract each camera's mean feature before clustering")
    k1: int = option(
        20,
        "neighbours of the Jaccard distance, unless it is camera-aware",
        least=1,
        only_with=_WITHOUT_CAMERAS,
    )
    k2: int = option(
        6,
        "neighbours averaged by it, unless it is camera-aware",
        least=1,
        only_with=_WITHOUT_CAMERAS,
    )
    eps: float | str = option(
        0.5, "DBSCAN's radius; auto chooses it anew for each clustering", least=0, known=("auto",)
    )
    min_samples: int = option(4, "DBSCAN's least neighbourhood", least=1)
    engine: str = option("native", "the neighbour search", choices=ENGINES)

    @classmethod
    def suited_to(cls, data: Data, survey: Survey, given: dict[str, Any]) -> dict[str, Any]:
        images = data["target"][0].split("train")
        guessed = given.get("guess_cameras", 0 if "jaccard" in given else cameras_to_guess(images))
        return super().suited_to(data, survey, given) | {
            "jaccard": "camera" if guessed or has_cameras(images.cameras) else "spcl",
            "guess_cameras": guessed,
            "k1": suited_neighbours(len(images)),
        }

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_instances()
        if not isinstance(self.eps, str) and not 0 < self.eps < 1:
            raise InputError(f"`eps`: expected auto or a value between 0 and 1, got {self.eps}")


def cameras_of(target: Domain, settings: ClusteringSettings) -> np.ndarray | None:
    images = target.split("train")
    if settings.guess_cameras:
        say(
            f"guessing {settings.guess_cameras} cameras from the images' backgrounds (`guess_cameras`)"
        )
        return _distributed.on_rank_zero(
            guessed_cameras, images, settings.guess_cameras, settings.workers
        )
    if settings.jaccard == "camera" and images.cameras is None:
        raise InputError(
            f"`jaccard` camera needs each training image's camera, and {target.path} gives none; "
            "a manifest with a camera column does"
        )
    return images.cameras


def _check_fixed_radius(labels: np.ndarray, eps: float, in_a_batch: int) -> None:
    count, outliers = int(labels.max()) + 1, int((labels < 0).sum())
    if count < 2:
        advice = "raise" if 2 * outliers > len(labels) else "lower"
        raise InputError(
            f"found {count} clusters and {outliers} outliers among {len(labels)} target images with "
            f"eps {eps}, and training needs two clusters: {advice} `eps`, or lower `k1`"
        )
    if count < in_a_batch:
        say(f"only {count} clusters, so a batch repeats some; a lower `eps` or `k1` gives more")


def cluster(
    features: Tensor, cameras: np.ndarray | None, settings: ClusteringSettings, epoch: int
) -> tuple[np.ndarray, dict[str, float]]:
    """Each image's cluster, or -1, and the counts for the log. The processes share the search."""
    rows = as_unit_rows(features)
    rows = centred(rows, cameras) if settings.centre else rows
    k2_by_camera = (3, 3) if epoch == 0 else (2, 4)  # CA-Jaccard's warm-up
    definition = for_clustering(
        settings.jaccard, len(rows), settings.k1, settings.k2, cameras, k2_by_camera=k2_by_camera
    )
    split = WorkSplit(_distributed.group())
    found = neighbourhoods(rows, definition, settings.engine, split, sys.stderr.isatty())
    in_a_batch = max(2, settings.batch_size // (settings.num_instances or settings.batch_size))
    if not isinstance(settings.eps, str):
        (labels,) = found.clusters([settings.eps], settings.min_samples)
        _check_fixed_radius(labels, settings.eps, in_a_batch)
        return labels, cluster_counts(labels)
    eps, labels = widest_radius(found, settings.min_samples, in_a_batch)
    if labels.max() + 1 < in_a_batch:
        cures = "`batch_size`" if settings.jaccard == "camera" else "`batch_size` or `k1`"
        raise CannotGoOn(
            f"no radius gives the {in_a_batch} clusters that fill a batch; the best gives "
            f"{labels.max() + 1}. More images, or a lower {cures}, may do"
        )
    return labels, {"eps": eps, **cluster_counts(labels)}


def unit_means(features: Tensor, labels: np.ndarray) -> Tensor:
    """A row for each label from 0 on. They are summed on the host, where the order is fixed."""
    sums = torch.zeros(labels.max() + 2, features.shape[1])
    return normalize(sums.index_add_(0, torch.from_numpy(labels) + 1, features.cpu())[1:])
