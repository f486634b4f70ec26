"""Unsupervised domain adaptation with IDM."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import cdkernels
from cdkernels.data.image_set import renumbered
from cdkernels.models.catalogue import create
from cdkernels.trainers.clustering import check_cameras
from cdkernels.trainers.features import Feed
from cdkernels.trainers.idm.network import infer_architecture, rebuild
from cdkernels.trainers.idm.settings import IdmSettings
from cdkernels.trainers.idm.stages import Adaptation, Task, WarmUp
from cdkernels.trainers.method import Architecture, Data, Foreign, Scores
from cdkernels.trainers.pretrained import trunk_weights
from cdkernels.trainers.reid import RetrievalMethod, final_scores, retrieval_weights, test_of
from cdkernels.trainers.run import Run


def _network_arguments(settings: IdmSettings, classes: int) -> dict[str, Any]:
    return {
        "arch": settings.arch,
        "num_classes": classes,
        "idm": settings.arm == "idm",
        "height": settings.height,
        "width": settings.width,
        "num_features": settings.features,
        "dropout": settings.dropout,
        "group_size": settings.group_rows,
        "layer": settings.layer,
        "channel_dim": settings.channel_dim,
        "fit_size": settings.fit_size,
    }


class Idm(RetrievalMethod[IdmSettings]):
    settings = IdmSettings

    def train(self, settings: IdmSettings, data: Data, open_run: Callable[[], Run]) -> Scores:
        (source,), (target,) = data["source"], data["target"]
        source_images, source_classes = renumbered(source.split("train", labelled=True))
        target_images = target.split("train")
        if settings.arm != "source-only":
            check_cameras(target, settings)
        # Every target image could become its own cluster.
        arguments = _network_arguments(settings, source_classes + len(target_images))
        weights = trunk_weights(settings.weights, settings.arch)
        # A wrong network should fail before the images are read, and before any warm-up.
        create(**arguments, weights=weights).split_domains(
            settings.stage if arguments["idm"] else None
        )
        source_feed, target_feed = Feed(source_images, settings), Feed(target_images, settings)
        test = test_of(target, settings)

        run = open_run()
        run.reseed("network")
        network = run.place(create(**arguments, weights=weights))
        task = Task(
            run, settings, network, arguments, source_feed, source_classes, target_feed, test
        )
        if settings.warmup_iters:
            run.fit(WarmUp(task))
        return final_scores(run.fit(Adaptation(task)))

    def rebuild(self, architecture: Architecture) -> nn.Module:
        return rebuild(architecture)

    def deploy(self, network: nn.Module, architecture: Architecture, domain: str) -> nn.Module:
        cdkernels.convert_bn_idm(network, use_target=domain == "target")
        return network

    def recognise(self, weights: dict[str, Tensor]) -> Foreign | None:
        if "gap.p" in weights or (architecture := infer_architecture(weights)) is None:
            return None
        # A model that was saved without its classifier is as good for retrieval.
        necks = [
            w for key, w in weights.items() if key.startswith("feat_bn.") and key.endswith("weight")
        ]
        no_classifier = {"classifier.weight": torch.empty(0, max(map(len, necks), default=0))}
        settings = {"recipe": "paper", "arch": architecture["create"]["arch"]}
        return Foreign(settings, architecture, no_classifier | weights)

    def export_weights(self, network: nn.Module) -> dict[str, Tensor]:
        return retrieval_weights(network)
