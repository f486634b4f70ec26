"""Cross-domain classification of faces with AGRA."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from cdkernels._console import say
from cdkernels._errors import InputError
from cdkernels.data.image_set import Domain, ImageSet
from cdkernels.models.agra import AgraNetwork
from cdkernels.models.backbones import is_backbone
from cdkernels.trainers.agra.classes import (
    as_its_source_numbered,
    check_order,
    class_names,
    class_scores,
    plot_confusion,
    relabelled,
)
from cdkernels.trainers.agra.network import OneDomain, first_network, infer_architecture
from cdkernels.trainers.agra.settings import AgraSettings
from cdkernels.trainers.agra.stages import SourceTraining, Task, Transfer
from cdkernels.trainers.features import Feed
from cdkernels.trainers.method import Architecture, Data, Foreign, Method, Scores, Signature
from cdkernels.trainers.plots import try_drawing
from cdkernels.trainers.run import Run, seed_part

if TYPE_CHECKING:
    from cdkernels.trainers.deployed import Deployed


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
        create["size"] = settings.height
    return {"create": create, "classes": classes}


class Agra(Method[AgraSettings]):
    settings = AgraSettings

    def train(self, settings: AgraSettings, data: Data, open_run: Callable[[], Run]) -> Scores:
        (source,), (target,) = data["source"], data["target"]
        classes = class_names(source, settings.class_num)
        for domain in (source, target):
            check_order(domain, classes)
        description = _description(settings, classes)
        seed_part(settings, "network")
        network = first_network(description, settings.weights)
        if settings.weights == "none" and settings.arch != "small":
            say("starting from random weights; the authors start from a trained trunk (`weights`)")
        if settings.group_rows:
            network.set_group_size(settings.group_rows)

        def test_feed(domain: Domain) -> Feed | None:
            is_scored = domain.has_labelled("test")
            return (
                Feed(relabelled(domain, "test", classes), settings, "scoring")
                if is_scored
                else None
            )

        for domain in (source, target) if settings.local else ():
            self.remark_on(domain.path, list(domain.splits.values()))
        source_feed = target_feed = Feed(relabelled(source, "train", classes), settings)
        if settings.arm != "source-only":
            target_feed = Feed(target.split("train"), settings)
        feeds = source_feed, target_feed, test_feed(source), (target_test := test_feed(target))
        if target_test is None:
            say(f"{target.path} has no labelled test split, so it cannot be scored")

        run = open_run()
        task = Task(run, settings, run.place(network), description, *feeds)
        if settings.source_epochs:
            run.fit(SourceTraining(task))
        records = run.fit(stage := Transfer(task))
        if target_test is None:
            return {}
        if scored := [record for record in records if "accuracy" in record]:
            best = max(scored, key=lambda record: record["accuracy"])
            say(
                f"best epoch, picked with the target's test labels: {best['epoch']}, "
                f"accuracy {best['accuracy']:.1%}"
            )
        predicted = task.predict(target_test, "target" if stage.adapts else "source")
        return class_scores(target_test.ids, predicted, classes)

    def rebuild(self, architecture: Architecture) -> nn.Module:
        return AgraNetwork(**architecture["create"])

    def deploy(self, network: nn.Module, architecture: Architecture, domain: str) -> nn.Module:
        """A network that was never adapted takes every face for a source one."""
        return OneDomain(network, domain if architecture["adapted"] else "source")

    def signature(self, settings: AgraSettings, architecture: Architecture) -> Signature:
        def example(rows: int) -> tuple[Tensor, ...]:
            images = torch.rand(rows, 3, settings.height, settings.width)
            return images, torch.randint(settings.map_side, (rows, 5, 2))

        return Signature(
            ("images", "landmarks"), ("features", "logits"), example, architecture["classes"]
        )

    def evaluate(
        self, model: "Deployed", data: Domain, *, rerank: bool | str, plot: Path | None
    ) -> Scores:
        """Scores the test split, or every image of a set that has no splits."""
        classes = model.signature.classes
        assert classes is not None
        if rerank:
            raise InputError(
                "`rerank` is for re-identification models, and this one is a classifier"
            )
        check_order(data, classes)
        data = as_its_source_numbered(data, classes, getattr(model.settings, "source", ""))
        split = "train" if list(data.splits) == ["train"] else "test"
        images = relabelled(data, split, classes)
        if split == "train":
            say(f"{data.path} has no test split, so all its {len(images)} images are scored")
        self.remark_on(data.path, [images])
        assert images.ids is not None
        outcome = images.ids, model.apply(images, "logits").argmax(1).numpy(), classes
        if plot:
            try_drawing(plot, plot_confusion, *outcome)
        return class_scores(*outcome)

    def recognise(self, weights: dict[str, Tensor]) -> Foreign | None:
        if (architecture := infer_architecture(weights)) is None:
            return None
        return Foreign(
            {"recipe": "paper", "arch": architecture["create"]["arch"]}, architecture, weights
        )

    def export_weights(self, network: nn.Module) -> dict[str, Tensor]:
        return network.get_submodule("network").state_dict()

    def remark_on(self, origin: object, parts: Sequence[ImageSet]) -> None:
        if any(part.landmarks is None for part in parts):
            say(f"{origin} has no landmarks, so five fixed points stand in for them")

    def report(self, scores: Scores) -> str:
        recalls = "  ".join(
            f"{name} {recall:.1%}" for name, recall in scores["class_recall"].items()
        )
        return (
            f"accuracy {scores['accuracy']:.1%}\n"
            f"mean recall of the classes present {scores['balanced_accuracy']:.1%}\n"
            f"recall by class: {recalls}"
        )
