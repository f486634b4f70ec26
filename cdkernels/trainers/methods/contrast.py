"""Re-identification without any labels, by Cluster Contrast (Dai et al., ACCV 2022)."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from torch import Tensor, nn

from cdkernels.data.image_set import Domain
from cdkernels.data.loading.loader import BatchPlan, ImageLoader, augmented
from cdkernels.data.loading.samplers import identity_batches
from cdkernels.data.survey import Survey
from cdkernels.inference.evaluation import Scores
from cdkernels.inference.extraction import extract
from cdkernels.models.catalogue import contrast_network
from cdkernels.nn.cluster_memory import ClusterMemory
from cdkernels.retrieval.variants import VARIANTS
from cdkernels.trainers.loop import Run
from cdkernels.trainers.options import option
from cdkernels.trainers.registry import Method
from cdkernels.trainers.settings import PHOTOGRAPHS, Data, auto_length
from cdkernels.trainers.shared.clustering import (
    AUTO_CLUSTERING,
    JACCARD_HELP,
    ClusteringSettings,
    cameras_of,
    cluster,
    unit_means,
)
from cdkernels.trainers.shared.reid import ReidStage, final_scores, retrieval_test_of
from cdkernels.trainers.stage import Batch, Epoch


@dataclass(frozen=True, kw_only=True)
class ContrastSettings(ClusteringSettings):
    method: ClassVar[str] = "cluster-contrast"
    recipes: ClassVar[dict[str, dict[str, Any]]] = {
        "auto": PHOTOGRAPHS | AUTO_CLUSTERING | {"pooling": "average", "eval_step": 4},
        "small": {"batch_size": 64, "epochs": 12, "iters": 50, "step_size": 10},
        "paper": {
            "arch": "resnet50",
            "weights": "imagenet",
            "preprocessing": "pad-crop",
            "normalization": "standard",
            "height": 256,
            "width": 128,
            "batch_size": 256,
            "num_instances": 16,
            "group_size": 64,
            "epochs": 50,
            "iters": 200,
            "eval_step": 10,
            "lr": 3.5e-4,
            "step_size": 20,
            "k1": 30,
            "eps": 0.6,
        },
    }

    target: str = option(
        "", "images; no labels are needed", is_data=True, aliases=("-d", "--dataset")
    )
    jaccard: str = option("spcl", JACCARD_HELP, choices=VARIANTS)
    pooling: str = option(
        "gem",
        "of a ResNet's last map; the other networks keep their own. With `jaccard` camera it is "
        "average unless given, as CA-Jaccard's authors have it",
        choices=("gem", "average"),
        aliases=("--pooling-type",),
        spellings={"avg": "average"},
    )
    temp: float = option(0.05, "temperature of the contrastive loss", least=1e-6)
    momentum: float = option(0.1, "weight of a cluster's old row in an update", least=0, below=1.0)
    use_hard: bool = option(False, "update a cluster once per batch, by its hardest image")
    cam: bool = option(True, "draw a cluster's other images from other cameras, where it has any")

    @classmethod
    def suited_to(cls, data: Data, survey: Survey, given: dict[str, Any]) -> dict[str, Any]:
        return super().suited_to(data, survey, given) | auto_length(survey.count, 10, epochs=12)

    @classmethod
    def from_recipe(cls, **given: Any) -> Self:
        is_by_camera = cls.checked(given).get("jaccard") == "camera"
        return super().from_recipe(**({"pooling": "average"} if is_by_camera else {}) | given)


class Contrast(ReidStage):
    """Each epoch clusters the images and trains against a new memory, which no checkpoint needs."""

    name, is_main = "cluster-contrast", True
    panels = (
        ("Retrieval", ("mAP", "rank1")),
        ("Loss", ("loss",)),
        ("Pseudo-labels", ("clusters", "outliers", "largest_cluster")),
    )
    settings: ContrastSettings
    _memory: ClusterMemory

    def __init__(self, run: Run, settings: ContrastSettings, target: Domain) -> None:
        self.cameras = cameras_of(target, settings)
        self.architecture = {"create": settings.network_options, "pooling": settings.pooling}
        network = run.new_network(partial(contrast_network, self.architecture))
        self.loader = ImageLoader(target.split("train"), settings.loading)
        super().__init__(run, settings, network, retrieval_test_of(target, settings))

    def begin_epoch(self, epoch: int, rng: np.random.Generator) -> Epoch:
        settings, cameras = self.settings, self.cameras
        features = extract(self.loader, self.network)
        labels, facts = cluster(features, cameras, settings, epoch)
        centres = self.run.place(unit_means(features, labels))
        self._memory = ClusterMemory(
            centres.shape[1], len(centres), settings.temp, settings.momentum, settings.use_hard
        )
        self._memory.features = centres
        shape = self.steps, settings.batch_size, settings.num_instances
        rows = identity_batches(labels, cameras if settings.cam else None, *shape, rng)
        return Epoch(augmented(BatchPlan(self.loader, rows, rng)), [labels[rows]], facts)

    def losses(self, forward: nn.Module, batch: Batch, step: int) -> dict[str, Tensor]:
        """The features are gathered, so every process moves its memory alike."""
        images, labels = batch
        return {"loss": self._memory(forward(images), labels)}


def train(settings: ContrastSettings, data: Data, run: Run) -> Scores:
    (target,) = data["target"]
    stage = Contrast(run, settings, target)
    run.open()
    return final_scores(run.fit(stage))


METHOD = Method(ContrastSettings, train)
