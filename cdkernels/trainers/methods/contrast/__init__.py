"""Re-identification without any labels, by Cluster Contrast (Dai et al., ACCV 2022)."""

from functools import partial

import numpy as np
from torch import Tensor, nn

from cdkernels.data.image_set import Domain
from cdkernels.data.loading.loader import BatchPlan, ImageLoader, augmented
from cdkernels.data.loading.samplers import identity_batches
from cdkernels.inference.evaluation import Scores
from cdkernels.inference.extraction import extract
from cdkernels.models.catalogue import contrast_network
from cdkernels.nn.cluster_memory import ClusterMemory
from cdkernels.trainers.loop import Run
from cdkernels.trainers.methods.contrast.settings import ContrastSettings
from cdkernels.trainers.registry import Method
from cdkernels.trainers.settings import Data
from cdkernels.trainers.shared.clustering import cameras_of, cluster, unit_means
from cdkernels.trainers.shared.reid import ReidStage, final_scores, retrieval_test_of
from cdkernels.trainers.stage import Batch, Epoch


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
    return final_scores(run, run.fit(stage))


METHOD = Method(ContrastSettings, train)
