"""Unsupervised domain adaptation with IDM."""

from typing import Any

from cdkernels.data.image_set import renumbered
from cdkernels.data.loading.loader import ImageLoader
from cdkernels.inference.evaluation import Scores
from cdkernels.models.catalogue import create
from cdkernels.trainers.first_weights import first_network
from cdkernels.trainers.loop import Run
from cdkernels.trainers.methods.idm.settings import IdmSettings
from cdkernels.trainers.methods.idm.stages import Adaptation, Task, WarmUp
from cdkernels.trainers.registry import Method
from cdkernels.trainers.settings import Data
from cdkernels.trainers.shared.clustering import cameras_of
from cdkernels.trainers.shared.reid import final_scores, retrieval_test_of


def _network_arguments(settings: IdmSettings, classes: int) -> dict[str, Any]:
    return settings.network_options | {
        "num_classes": classes,
        "idm": settings.arm == "idm",
        "num_features": settings.features,
        "dropout": settings.dropout,
        "layer": settings.layer,
        "channel_dim": settings.channel_dim,
    }


def train(settings: IdmSettings, data: Data, run: Run) -> Scores:
    (source,), (target,) = data["source"], data["target"]
    source_images, source_classes = renumbered(source.split("train", labelled=True))
    target_images = target.split("train")
    cameras = None if settings.arm == "source-only" else cameras_of(target, settings)
    # Every target image could become its own cluster.
    arguments = _network_arguments(settings, source_classes + len(target_images))
    # A run from format 1 built its timm model at the model's own input size.
    arguments["fit_size"] = run.stored_architecture().get("create", {}).get("fit_size", True)
    run.reseed("network")
    network = first_network(
        lambda weights: create(**arguments, weights=weights), run.first_weights(), settings.arch
    )
    # A wrong stage should fail before the images are read.
    if arguments["idm"] and not settings.layer:
        network.check_stage(settings.stage)
    source_loader = ImageLoader(source_images, settings.loading)
    target_loader = ImageLoader(target_images, settings.loading)
    test = retrieval_test_of(target, settings)

    run.open(2 * (settings.warmup_iters + settings.epochs * settings.iters))
    network = run.place(network)
    task = Task(
        run,
        settings,
        network,
        arguments,
        source_loader,
        source_classes,
        target_loader,
        cameras,
        test,
    )
    if settings.warmup_iters:
        run.fit(WarmUp(task))
    return final_scores(run.fit(Adaptation(task)))


METHOD = Method(IdmSettings, train)
