"""Cross-domain classification of faces with AGRA."""

from pathlib import Path
from typing import Any

import numpy as np

from cdkernels._console import say
from cdkernels._errors import InputError
from cdkernels.data import read_domain
from cdkernels.data.image_set import Domain, ImageSet
from cdkernels.trainers import processes
from cdkernels.trainers.agra.classes import class_names, class_scores, plot_confusion, relabelled
from cdkernels.trainers.agra.network import deploy as deploy
from cdkernels.trainers.agra.network import infer_architecture as infer_architecture
from cdkernels.trainers.agra.network import rebuild as rebuild
from cdkernels.trainers.agra.network import start_from
from cdkernels.trainers.agra.settings import AgraSettings as AgraSettings
from cdkernels.trainers.agra.stages import SourceTraining, Task, Transfer
from cdkernels.trainers.features import Deployed, Feed
from cdkernels.trainers.plots import plot_history
from cdkernels.trainers.run import Run, seed_part

PANELS = {
    "Accuracy": ["accuracy", "recall", "source_accuracy"],
    "Losses": ["ce", "local_ce", "adversarial", "afn"],
}


def note_fixed_points(path: Path, *parts: ImageSet) -> None:
    if any(part.landmarks is None for part in parts):
        say(f"{path} has no landmarks, so five fixed points stand in for them")


def _report(
    truth: np.ndarray, predicted: np.ndarray, classes: list[str], plot: Path | None
) -> dict[str, Any]:
    if plot:
        plot_confusion(plot, truth, predicted, classes)
    scores = class_scores(truth, predicted, classes)
    recalls = "  ".join(f"{name} {recall:.1%}" for name, recall in scores["class_recall"].items())
    return scores | {"report": f"accuracy {scores['accuracy']:.1%}\nrecall by class: {recalls}"}


def _description(settings: AgraSettings, classes: list[str]) -> dict[str, Any]:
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
    return {"create": create, "classes": classes}


def train(settings: AgraSettings, out: Path, resume: bool) -> dict[str, Any]:
    source, target = read_domain(settings.source), read_domain(settings.target)
    classes = class_names(source, settings.class_num)
    for domain in (source, target) if settings.local else ():
        note_fixed_points(domain.path, *domain.splits.values())
    source_feed = Feed(relabelled(source, "train", classes), settings)
    target_feed = (
        source_feed if settings.arm == "source-only" else Feed(target.split("train"), settings)
    )
    source_test, target_test = (
        Feed(relabelled(domain, "test", classes), settings) if domain.has_labelled("test") else None
        for domain in (source, target)
    )
    if target_test is None:
        say(f"{target.path} has no labelled test split, so it cannot be scored")
    description = _description(settings, classes)
    seed_part(settings.seed, "network")
    network = rebuild(description)
    if settings.weights != "none":
        start_from(network, Path(settings.weights))
    elif settings.recipe == "paper":
        say(
            "starting from random weights; the authors start from a face-recognition trunk (--weights)"
        )
    if settings.group_rows:
        network.set_group_size(settings.group_rows)

    run = Run(out, settings, resume)
    task = Task(
        run,
        settings,
        run.place(network),
        description,
        source_feed,
        target_feed,
        source_test,
        target_test,
    )
    if settings.source_epochs:
        run.fit(SourceTraining(task))
    records = run.fit(stage := Transfer(task))
    processes.on_first(plot_history, out / "history.png", run.history, PANELS)
    if target_test is None:
        return {}
    best = max(records, key=lambda record: record.get("accuracy", -1))
    say(
        f"best epoch, picked with the target's test labels: {best['epoch']}, "
        f"accuracy {best['accuracy']:.1%}"
    )
    predicted = task.predict(target_test, "target" if stage.adapts else "source")
    return processes.on_first(_report, target_test.ids, predicted, classes, out / "confusion.png")


def evaluate(model: Deployed, domain: Domain, rerank: bool, plot: Path | None) -> dict[str, Any]:
    """Scores the test split, or every image of a set that has no splits."""
    assert model.classes is not None
    if rerank:
        raise InputError("--rerank is for re-identification models, and this one is a classifier")
    split = "train" if list(domain.splits) == ["train"] else "test"
    feed = Feed(relabelled(domain, split, model.classes), model.settings)
    if split == "train":
        say(f"{domain.path} has no test split, so all its {len(feed.images)} images are scored")
    note_fixed_points(domain.path, feed.images)
    predicted = feed.apply(lambda *inputs: model.network(*inputs)[1].argmax(1), model.place)
    return _report(feed.ids, predicted.cpu().numpy(), model.classes, plot)
