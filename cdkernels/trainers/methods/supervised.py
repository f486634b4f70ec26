"""The supervised baseline: smoothed cross-entropy, and for identities the triplet loss too."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from cdkernels._console import say
from cdkernels._errors import InputError
from cdkernels.data.faces.classes import class_names, relabelled
from cdkernels.data.image_set import Domain, identities_to_train
from cdkernels.data.loading.loader import BatchPlan, ImageLoader, augmented
from cdkernels.data.loading.samplers import identity_batches
from cdkernels.data.survey import Survey, labels_are_classes
from cdkernels.inference.evaluation import Scores, class_scores
from cdkernels.inference.extraction import extract
from cdkernels.models.catalogue import supervised_network
from cdkernels.nn.bridge import CrossEntropyLabelSmooth
from cdkernels.nn.triplet import TripletLoss
from cdkernels.plots.figures import plot_confusion
from cdkernels.trainers.loop import Run
from cdkernels.trainers.options import option
from cdkernels.trainers.registry import Method
from cdkernels.trainers.settings import PHOTOGRAPHS, Data, auto_length
from cdkernels.trainers.shared.reid import ReidSettings, ReidStage, final_scores, retrieval_test_of
from cdkernels.trainers.stage import Batch, Epoch


@dataclass(frozen=True, kw_only=True)
class SupervisedSettings(ReidSettings):
    method: ClassVar[str] = "supervised"
    recipes: ClassVar[dict[str, dict[str, Any]]] = {
        "auto": PHOTOGRAPHS | {"lr": 7e-4, "step_size": 0, "eval_step": 4},
        "small": {"batch_size": 64, "lr": 3e-3, "step_size": 0},
        # The sizes and the length of Luo et al. (CVPR Workshops 2019) on Market-1501.
        "paper": PHOTOGRAPHS
        | {"arch": "resnet50", "last_stride": 1, "height": 256, "width": 128, "batch_size": 64}
        | {"epochs": 120, "iters": 200, "lr": 3.5e-4, "step_size": 0, "eval_step": 10},
    }

    data: str = option("", "labelled images", is_data=True)
    task: str = option(
        "auto",
        "a model of identities finds new ones, and a model of classes names those that it was shown",
        choices=("auto", "identities", "classes"),
    )
    margin: float = option(0.3, "of the triplet loss", least=0)

    @classmethod
    def suited_to(cls, data: Data, survey: Survey, given: dict[str, Any]) -> dict[str, Any]:
        return super().suited_to(data, survey, given) | auto_length(survey.count, 14, epochs=8)


class Supervised(ReidStage):
    name, is_main = "supervised", True
    panels = (("Scores", ("mAP", "rank1", "accuracy")), ("Losses", ("ce", "triplet")))
    settings: SupervisedSettings

    def __init__(
        self, run: Run, settings: SupervisedSettings, domain: Domain, classes: list[str]
    ) -> None:
        """Without `classes`, the labels are identities."""
        self.classes = classes
        if classes:
            images, count = relabelled(domain, "train", classes), len(classes)
            if len(np.unique(np.asarray(images.ids))) < 2:
                raise InputError(f"{domain.path}: expected at least two classes to train on")
        else:
            settings.check_instances()
            images, count = identities_to_train(domain)
        self.architecture = {"create": settings.network_options | {"num_classes": count}}
        self.architecture |= {"classes": classes} if classes else {}
        network = run.new_network(partial(supervised_network, self.architecture))
        self.loader, self.class_test = ImageLoader(images, settings.loading), None
        if classes and domain.has_labelled(domain.test_name):
            tested = relabelled(domain, domain.test_name, classes)
            self.class_test = ImageLoader(tested, settings.loading, augment=False)
        test = None if classes else retrieval_test_of(domain, settings)
        super().__init__(run, settings, network, test)

    def begin_epoch(self, epoch: int, rng: np.random.Generator) -> Epoch:
        ids, instances = self.loader.ids, 0 if self.classes else self.settings.num_instances
        shape = self.steps, self.settings.batch_size, instances
        rows = identity_batches(ids, self.loader.images.cameras, *shape, rng)
        return Epoch(augmented(BatchPlan(self.loader, rows, rng)), [ids[rows]])

    def losses(self, forward: nn.Module, batch: Batch, step: int) -> dict[str, Tensor]:
        images, labels = batch
        logits, pooled = forward(images)
        ce = CrossEntropyLabelSmooth(logits.shape[1])(logits, labels)
        if self.classes:
            return {"loss": ce, "ce": ce}
        triplet = TripletLoss(self.settings.margin)(pooled, labels)
        return {"loss": ce + triplet, "ce": ce, "triplet": triplet}

    def classify(self, test: ImageLoader, draw: bool) -> Scores:
        logits = extract(test, self.network, lambda network, images: network(images)[1])
        outcome = test.ids, logits.argmax(1).cpu().numpy(), self.classes
        if draw:
            self.run.draw("confusion.png", plot_confusion, *outcome)
        return class_scores(*outcome, as_agra=False)

    def evaluate(self, draw: bool) -> dict[str, float]:
        if self.class_test is None:
            return super().evaluate(draw)
        scores = self.classify(self.class_test, draw)
        return {name: scores[name] for name in ("accuracy", "balanced_accuracy")}


def train(settings: SupervisedSettings, data: Data, run: Run) -> Scores:
    (domain,) = data["data"]
    has_classes = (
        labels_are_classes(domain) if settings.task == "auto" else settings.task == "classes"
    )
    say(f"the labels are taken as {'classes' if has_classes else 'identities'} (`task`)")
    classes = class_names(domain, 0, only_trained=True) if has_classes else []
    stage = Supervised(run, settings, domain, classes)
    run.open()
    records = run.fit(stage)
    if stage.class_test is None:
        return final_scores(run, records)
    return stage.classify(stage.class_test, draw=False)


METHOD = Method(SupervisedSettings, train)
