"""Unsupervised domain adaptation with IDM."""

from pathlib import Path
from typing import Any

from torch import nn

import cdkernels
from cdkernels._console import say
from cdkernels.data import read_domain
from cdkernels.data.image_set import Domain, renumbered
from cdkernels.models.catalogue import create
from cdkernels.trainers import processes
from cdkernels.trainers.features import Deployed, Feed, RetrievalTest
from cdkernels.trainers.folder import Record
from cdkernels.trainers.idm.network import infer_architecture as infer_architecture
from cdkernels.trainers.idm.network import rebuild as rebuild
from cdkernels.trainers.idm.network import split_domains, trunk_weights
from cdkernels.trainers.idm.settings import IdmSettings
from cdkernels.trainers.idm.stages import Adaptation, Task, WarmUp
from cdkernels.trainers.plots import plot_history
from cdkernels.trainers.run import Run

PANELS = {
    "Target retrieval": ["mAP", "rank1"],
    "Losses": ["ce", "triplet", "xbm", "bridge_prob", "bridge_feat", "diversity"],
    "Pseudo-labels": ["clusters", "outliers"],
    "Mixing weight of the source": ["lam_mean", "lam_std"],
}


def adapt(
    settings: IdmSettings, source: Domain, target: Domain, out: Path, resume: bool = False
) -> list[Record]:
    source_images, source_classes = renumbered(source.split("train", labelled=True))
    source_feed, target_feed = Feed(source_images, settings), Feed(target.split("train"), settings)
    test = RetrievalTest(target, settings) if target.has_labelled("query", "gallery") else None
    if test is None:
        say(f"{target.path} has no labelled query and gallery, so it cannot be scored")
    arguments: dict[str, Any] = {
        "arch": settings.arch,
        # Every target image could become its own cluster.
        "num_classes": source_classes + len(target_feed.images),
        "idm": settings.arm == "idm",
        "height": settings.height,
        "width": settings.width,
        "num_features": settings.features,
        "dropout": settings.dropout,
        "group_size": settings.group_rows,
        "layer": settings.layer,
    }
    # A wrong network should fail before the folder is made, and before any warm-up.
    weights = trunk_weights(settings.weights, settings.arch)
    split_domains(
        create(**arguments, weights=weights), settings.stage if arguments["idm"] else None
    )

    run = Run(out, settings, resume)
    run.reseed("network")
    network = run.place(create(**arguments, weights=weights))
    task = Task(run, settings, network, arguments, source_feed, source_classes, target_feed, test)
    if settings.warmup_iters:
        run.fit(WarmUp(task))
    run.fit(Adaptation(task))
    processes.on_first(plot_history, out / "history.png", run.history, PANELS)
    if test is not None:
        processes.on_first(
            test.plot, out / "neighbours.png", *test.features(network.eval(), run.place)
        )
    return run.history


def train(settings: IdmSettings, out: Path, resume: bool) -> dict[str, float]:
    source, target = (
        read_domain(Path(settings.data_dir, name)) for name in (settings.source, settings.target)
    )
    history = adapt(settings, source, target, out, resume)
    scored = [record for record in history if record["stage"] == settings.arm and "mAP" in record]
    if not scored:
        return {}
    best = max(scored, key=lambda record: record["mAP"])
    say(f"best epoch, picked with the target's test labels: {best['epoch']}, mAP {best['mAP']:.1%}")
    return {key: scored[-1][key] for key in ("mAP", "rank1", "rank5", "rank10")}


def deploy(network: nn.Module, architecture: dict[str, Any], domain: str) -> nn.Module:
    cdkernels.convert_bn_idm(network, use_target=domain == "target")
    return network


def evaluate(model: Deployed, domain: Domain, rerank: bool, plot: Path | None) -> dict[str, float]:
    test = RetrievalTest(domain, model.settings)
    features = test.features(model.network, model.place)
    if plot:
        test.plot(plot, *features)
    return test.score(*features, rerank)
