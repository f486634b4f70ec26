"""Cross-domain classification of faces with AGRA."""

from pathlib import Path
from typing import Any

from cdkernels._console import say, warn
from cdkernels._errors import InputError
from cdkernels.data.faces.classes import class_names, plain_class, relabelled
from cdkernels.data.faces.geometry import check_landmarks
from cdkernels.data.image_set import Domain
from cdkernels.data.loading.loader import ImageLoader
from cdkernels.inference.evaluation import Scores, class_scores
from cdkernels.inference.networks import Architecture
from cdkernels.models.agra import AgraNetwork
from cdkernels.models.agra.foreign_keys import load_face_trunk
from cdkernels.models.agra.trunks import TRUNKS
from cdkernels.models.backbones import is_backbone
from cdkernels.models.weights import load_weights
from cdkernels.models.weights.files import CHECKPOINT, read_weight_file, weights_in
from cdkernels.models.weights.pretrained import trunk_weights
from cdkernels.trainers.loop import Run
from cdkernels.trainers.methods.agra.settings import AgraSettings
from cdkernels.trainers.methods.agra.stages import SourceTraining, Task, Transfer
from cdkernels.trainers.registry import Method
from cdkernels.trainers.runs.reports import mention_best_epoch
from cdkernels.trainers.settings import Data


def _description(settings: AgraSettings, classes: list[str]) -> Architecture:
    graph = settings.arm != "no-graph"
    create = {
        "arch": settings.arch,
        "num_classes": len(classes),
        "local": settings.local,
        "bank": settings.bank,
        "raw_lookup": not settings.compat,
        "scalar_update": settings.compat,
        "intra": settings.intra and graph,
        "inter": settings.inter and graph,
        "adjacency": settings.adjacency,
        "dropout": settings.dropout,
    }
    if is_backbone(settings.arch):
        create |= {"size": settings.height, **settings.trunk_options}
    return {"create": create, "classes": classes}


def _first_network(architecture: dict[str, Any], weights: str) -> AgraNetwork:
    """The network to start from. A file holds a whole AGRA network, or a trunk."""
    arguments = architecture["create"]
    if weights == "none":
        return AgraNetwork(**arguments)
    arch = arguments["arch"]
    is_own_file = arch in TRUNKS and weights != "imagenet" and not weights.startswith("timm/")
    contents = read_weight_file(Path(weights)) if is_own_file else {}
    state = weights_in(contents) if is_own_file else trunk_weights(weights, arch)
    assert state is not None
    if "fc.weight" in state and "output_layer.0.weight" in state:
        network, classes = AgraNetwork(**arguments), architecture["classes"]
        earlier = contents["architecture"]["classes"] if "format_version" in contents else classes
        if list(map(plain_class, earlier)) != list(map(plain_class, classes)):
            say(
                f"{weights} has other classes ({', '.join(earlier)}), so the classifiers start anew"
            )
            by_class = "fc.", "loc_fc.", "SourceMean.", "TargetMean."
            anew = {k: v for k, v in network.state_dict().items() if k.startswith(by_class)}
            state = {**state, **anew}
        load_weights(network, state, weights)
    elif is_own_file:
        load_face_trunk(network := AgraNetwork(**arguments), state, weights)
    else:
        network = AgraNetwork(**arguments, weights=state)
    return network


def train(settings: AgraSettings, data: Data, run: Run) -> Scores:
    (source,), (target,) = data["source"], data["target"]
    classes = class_names(source, settings.class_num)
    description = _description(settings, classes)
    run.reseed("network")
    network = _first_network(description, run.first_weights())
    if settings.weights == "none" and settings.arch != "small":
        say("starting from random weights; the authors start from a trained trunk (`weights`)")
    if settings.group_rows:
        network.set_group_size(settings.group_rows)

    def test_loader(domain: Domain) -> ImageLoader | None:
        if not domain.has_labelled(domain.test_name):
            return None
        try:
            images = relabelled(domain, domain.test_name, classes)
        except InputError as error:
            if domain.test_name == "test" and not (run.folder / CHECKPOINT).exists():
                raise
            warn(f"this run goes on without those scores: {error}")  # its training never used them
            return None
        return ImageLoader(images, settings.loading, augment=False)

    for domain in (source, target) if settings.local else ():
        check_landmarks(domain.path, list(domain.splits.values()))
    source_loader = target_loader = ImageLoader(
        relabelled(source, "train", classes), settings.loading
    )
    if settings.arm != "source-only":
        target_loader = ImageLoader(target.split("train"), settings.loading)
    fewest = min(len(source_loader.images), len(target_loader.images))
    swept = max(1, fewest // settings.batch_size) * settings.batch_size
    if settings.local and settings.bank == "cluster" and swept < len(classes):
        raise InputError(
            f"{fewest} training images are too few for a `bank` of one cluster for each of the "
            f"{len(classes)} classes, {classes[0]} to {classes[-1]}"
        )
    target_test = test_loader(target)
    untrained = set(() if target_test is None else target_test.ids) - set(source_loader.ids)
    if names := ", ".join(name for index, name in enumerate(classes) if index in untrained):
        warn(f"{source.path} has no training image of {names}, on which {target.path} is scored")
    loaders = source_loader, target_loader, test_loader(source), target_test
    if target_test is None:
        say(f"{target.path} has no labelled test split, so it cannot be scored")

    task = Task(run, settings, run.place(network), description, *loaders)
    run.open(task.planned_batches())
    if settings.source_epochs:
        run.fit(SourceTraining(task))
    records = run.fit(stage := Transfer(task))
    if target_test is None:
        return {}
    mention_best_epoch(records, "accuracy")
    predicted = task.predict(target_test, "target" if stage.adapts else "source")
    return class_scores(target_test.ids, predicted, classes)


METHOD = Method(AgraSettings, train)
