"""Unsupervised domain adaptation with IDM."""

from pathlib import Path
from typing import Any

from torch import nn

from cdkernels.data import read_domain
from cdkernels.data.image_set import Domain, renumbered
from cdkernels.models.catalogue import create
from cdkernels.trainers.features import Feed, Place, RetrievalTest
from cdkernels.trainers.idm.network import rebuild
from cdkernels.trainers.idm.settings import IdmSettings
from cdkernels.trainers.idm.stages import Adaptation, Task, WarmUp
from cdkernels.trainers.plots import plot_history
from cdkernels.trainers.run import Record, Run, say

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
    }
    if settings.arm == "idm":  # a wrong --arch or --stage should fail before any training
        rebuild({"create": arguments, "dsbn": True, "mix_at": settings.stage})

    run = Run(out, settings, resume)
    run.reseed("network")
    network = run.place(create(**arguments))
    task = Task(run, settings, network, arguments, source_feed, source_classes, target_feed, test)
    if settings.warmup_iters:
        run.fit(WarmUp(task))
    run.fit(Adaptation(task))
    plot_history(out / "history.png", run.history, PANELS)
    return run.history


def train(settings: IdmSettings, out: Path, resume: bool) -> dict[str, float]:
    source, target = read_domain(settings.source), read_domain(settings.target)
    history = adapt(settings, source, target, out, resume)
    scored = [record for record in history if record["stage"] == settings.arm and "mAP" in record]
    if not scored:
        return {}
    best = max(scored, key=lambda record: record["mAP"])
    say(f"best epoch, picked with the target's test labels: {best['epoch']}, mAP {best['mAP']:.1%}")
    return {key: scored[-1][key] for key in ("mAP", "rank1", "rank5", "rank10")}


def evaluate(
    network: nn.Module, place: Place, settings: IdmSettings, domain: Domain, rerank: bool
) -> dict[str, float]:
    test = RetrievalTest(domain, settings)
    return test.score(*test.features(network, place), rerank)
