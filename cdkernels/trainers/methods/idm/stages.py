"""IDM's two stages: an optional warm-up on the source, then adaptation to the target."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cdkernels._console import warn
from cdkernels._errors import InputError
from cdkernels.data.image_set import identities_to_train
from cdkernels.data.loading.loader import BatchPlan, ImageLoader, augmented
from cdkernels.data.loading.samplers import identity_batches, shuffled_batches
from cdkernels.inference.extraction import extract
from cdkernels.models.catalogue import create
from cdkernels.nn.bridge import CrossEntropyLabelSmooth
from cdkernels.nn.xbm import XBM
from cdkernels.trainers.loop import Run
from cdkernels.trainers.methods.idm.objective import step_losses
from cdkernels.trainers.methods.idm.settings import IdmSettings
from cdkernels.trainers.runs.log import Record
from cdkernels.trainers.settings import Data
from cdkernels.trainers.shared.clustering import cameras_of, cluster, unit_means
from cdkernels.trainers.shared.reid import ReidStage, retrieval_test_of
from cdkernels.trainers.shared.schedules import rise_and_fall
from cdkernels.trainers.stage import Batch, Epoch

COLLAPSED = 0.02  # a mean mixing weight this near to 0 or 1


class Task:
    """The network and the data that both stages work on."""

    def __init__(self, settings: IdmSettings, data: Data, run: Run) -> None:
        self.settings, self.run = settings, run
        (source,), (target,) = data["source"], data["target"]
        source_images, self.source_classes = identities_to_train(source)
        target_images = target.split("train")
        self.adapts = settings.arm != "source-only"
        self.target_cameras = cameras_of(target, settings) if self.adapts else None
        arguments: dict[str, Any] = settings.network_options | {
            # Every target image could become its own cluster.
            "num_classes": self.source_classes + len(target_images),
            "idm": settings.arm == "idm",
            "num_features": settings.features,
            "dropout": settings.dropout,
            "layer": settings.layer,
            "channel_dim": settings.channel_dim,
            # A run from format 1 built its timm model at the model's own input size.
            "fit_size": run.stored_architecture().get("create", {}).get("fit_size", True),
        }
        self.create_arguments = arguments
        self.network = run.new_network(lambda weights: create(**arguments, weights=weights))
        # A wrong stage should fail before the images are read.
        if arguments["idm"] and not settings.layer:
            self.network.check_stage(settings.stage)
        self.source = ImageLoader(source_images, settings.loading)
        self.target = ImageLoader(target_images, settings.loading)
        self.test = retrieval_test_of(target, settings)


class _IdmStage(ReidStage):
    settings: IdmSettings
    batches = 2
    panels = (
        ("Target retrieval", ("mAP", "rank1")),
        ("Losses", ("loss", "ce", "triplet", "xbm", "bridge_prob", "bridge_feat", "diversity")),
        ("Pseudo-labels", ("clusters", "outliers", "largest_cluster")),
        ("Mixing weight of the source", ("lam_mean", "lam_std")),
    )

    def __init__(self, task: Task) -> None:
        super().__init__(task.run, task.settings, task.network, task.test)
        self.task = task


class WarmUp(_IdmStage):
    """Classification on the source. It stands in for ImageNet weights in the small recipe."""

    name, rate_setting = "warm-up", "warmup_lr"

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.epochs, self.steps = 1, task.settings.warmup_iters
        self.architecture = {"create": task.create_arguments, "dsbn": False}
        self.optimizer = torch.optim.AdamW(
            self.network.parameters(), task.settings.warmup_lr, weight_decay=0.05, fused=True
        )

    def begin_epoch(self, epoch: int, rng: np.random.Generator) -> Epoch:
        source, size = self.task.source, 2 * self.settings.batch_size
        rows = shuffled_batches(np.arange(len(source.ids)), self.steps, size, rng)
        return Epoch(augmented(BatchPlan(source, rows, rng, parts=2)), [source.ids[rows]])

    def losses(self, forward: nn.Module, batch: Batch, step: int) -> dict[str, Tensor]:
        images, labels = batch
        classes = self.task.source_classes
        logits = forward(images)[0][:, :classes]
        return {"loss": CrossEntropyLabelSmooth(classes)(logits, labels)}

    def rate_factor(self, step: int, group: dict[str, Any]) -> float:
        return rise_and_fall(step / self.steps)


class Adaptation(_IdmStage):
    """Each epoch clusters the target, then trains on source and target batches together.

    The source-only arm takes the same steps, with a second source batch in the target's place.
    """

    is_main = True
    auxiliary: XBM | None

    def __init__(self, task: Task) -> None:
        settings = task.settings
        self.name, self.num_classes = settings.arm, task.source_classes
        mix_at = settings.stage if settings.arm == "idm" else None
        if task.adapts:
            task.network.split_domains(mix_at)
        super().__init__(task)
        self.architecture = {"create": task.create_arguments, "dsbn": task.adapts, "mix_at": mix_at}
        if settings.use_xbm:
            size = int(settings.ratio * (len(task.source.images) + len(task.target.images)))
            if size < 2 * settings.batch_size:
                raise InputError(
                    f"`ratio` {settings.ratio}: a memory of {size} rows holds no batch"
                )
            self.auxiliary = XBM(size, self.network.pooled_width).to(task.run.device)

    @torch.no_grad()
    def _centre_classifier(self, first: int, features: Tensor, labels: np.ndarray) -> None:
        """Points classifier row first + c at the mean feature of label c. Label -1 has no row."""
        means = unit_means(features, labels)
        self.network.get_parameter("classifier.weight")[first : first + len(means)] = means

    def prepare(self) -> None:
        self._centre_classifier(0, extract(self.task.source, self.network), self.task.source.ids)

    def _cluster_target(self, epoch: int) -> tuple[np.ndarray, dict[str, float]]:
        target, first = self.task.target, self.task.source_classes
        features = extract(target, self.network)
        clusters, facts = cluster(features, self.task.target_cameras, self.settings, epoch)
        self.num_classes = first + int(facts["clusters"])
        self._centre_classifier(first, features, clusters)
        if self.settings.drop_stale_targets and self.auxiliary is not None:
            self.auxiliary.drop_labels(first)
        return np.where(clusters < 0, -1, first + clusters), facts

    def remark_on(self, records: list[Record]) -> None:
        weights = [record.get("lam_mean", 0.5) for record in records]
        *had_collapsed, has_collapsed = (min(w, 1 - w) < COLLAPSED for w in weights)
        if has_collapsed and not any(had_collapsed):
            warn(
                f"the source's mixing weight has collapsed to {weights[-1]:.3f}, so the mixed rows copy "
                "one domain; a lower `mu2` or a higher `mu3` keeps it away from 0 and 1"
            )

    def begin_epoch(self, epoch: int, rng: np.random.Generator) -> Epoch:
        source = second = self.task.source, self.task.source.ids, self.task.source.images.cameras
        facts: dict[str, float] = {}
        if self.task.adapts:
            clusters, facts = self._cluster_target(epoch)
            second = self.task.target, clusters, self.task.target_cameras
        shape = self.steps, self.settings.batch_size, self.settings.num_instances
        plans, labels = [], []
        for loader, ids, cameras in (source, second):
            rows = identity_batches(ids, cameras, *shape, rng)
            plans.append(BatchPlan(loader, rows, rng))
            labels.append(ids[rows])
        return Epoch(augmented(*plans), [np.concatenate(labels, axis=1)], facts)

    def losses(self, forward: nn.Module, batch: Batch, step: int) -> dict[str, Tensor]:
        (images, labels), s = batch, self.settings
        mu = s.mu1, s.mu2, s.mu3
        return step_losses(forward(images), labels, self.num_classes, s.margin, mu, self.auxiliary)
