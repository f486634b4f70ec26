from typing import Any

import numpy as np
from torch import Tensor, nn

from cdkernels.data.loading.loader import BatchPlan, ImageLoader, augmented
from cdkernels.data.loading.samplers import identity_batches
from cdkernels.inference.evaluation import RetrievalTest
from cdkernels.inference.extraction import extract
from cdkernels.models.reid import ReidNetwork
from cdkernels.nn.cluster_memory import ClusterMemory
from cdkernels.trainers.loop import Run
from cdkernels.trainers.methods.contrast.settings import ContrastSettings
from cdkernels.trainers.shared.clustering import cluster, unit_means
from cdkernels.trainers.shared.reid import ReidStage
from cdkernels.trainers.stage import Batch, Epoch


class Contrast(ReidStage):
    """Each epoch clusters the images and trains against a new memory, which no checkpoint needs."""

    name, is_main = "cluster-contrast", True
    panels = (
        ("Retrieval", ("mAP", "rank1")),
        ("Loss", ("loss",)),
        ("Pseudo-labels", ("clusters", "outliers", "largest_cluster")),
    )
    _memory: ClusterMemory

    def __init__(
        self,
        run: Run,
        settings: ContrastSettings,
        network: ReidNetwork,
        architecture: dict[str, Any],
        loader: ImageLoader,
        cameras: np.ndarray | None,
        test: RetrievalTest | None,
    ) -> None:
        super().__init__(run, settings, network, test)
        self.settings, self.architecture = settings, architecture
        self.loader, self.cameras = loader, cameras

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
