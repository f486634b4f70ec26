"""The paper's pipelines. A stage that several of them need is trained once, or read from the run."""

import copy
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cdkernels import _distributed
from cdkernels._console import say
from cdkernels.inference.checkpoints import load_checkpoint
from cdkernels.inference.extraction import extract
from cdkernels.models.dgd import DgdNetwork, new_classifier
from cdkernels.models.weights.files import CHECKPOINT
from cdkernels.nn.dropout import DomainGuidedDropout
from cdkernels.nn.impact import ImpactAccumulator
from cdkernels.plots.impact import plot_score_correlation, plot_sorted_scores
from cdkernels.trainers.first_weights import first_network
from cdkernels.trainers.loop import Run
from cdkernels.trainers.methods.dgd.joint import JointSet, Member
from cdkernels.trainers.methods.dgd.schedule import schedule
from cdkernels.trainers.methods.dgd.settings import PIPELINES, STARTS_FROM, DgdSettings
from cdkernels.trainers.methods.dgd.stages import Classification, HeadRefit


def network_arguments(settings: DgdSettings, classes: int) -> dict[str, Any]:
    sizes = {"num_classes": classes, "height": settings.height, "width": settings.width}
    options = {"unit_features": settings.unit_features, **settings.trunk_options}
    return {"arch": settings.arch, **sizes, **options}


def new_network(settings: DgdSettings, classes: int, origin: str) -> DgdNetwork:
    arguments = network_arguments(settings, classes)
    return first_network(
        lambda weights: DgdNetwork(**arguments, weights=weights), origin, settings.arch
    )


def _pipeline_of_checkpoint(folder: Path) -> str:
    """A stage that trains on one domain is named PIPELINE-DOMAIN."""
    if not (folder / CHECKPOINT).exists():
        return ""
    return load_checkpoint(folder)["history"][-1]["stage"].partition("-")[0]


class Pipelines:
    def __init__(self, data: JointSet, run: Run) -> None:
        self.data, self.run, self.settings = data, run, data.settings
        self.chosen = [name for name in PIPELINES if {name, "all"} & set(self.settings.pipeline)]
        # The run's own checkpoint and pictures are those of its best model. Once it has a checkpoint it
        # keeps that model, since features may have been made with it.
        trained = {name.removeprefix("ft-") for name in self.chosen}
        best = next(p for p in ("jstl+dgd", "jstl+dropout", "jstl", "individually") if p in trained)
        kept = _distributed.on_rank_zero(_pipeline_of_checkpoint, run.folder)
        self.main = kept if kept in trained else best
        # A domain gets a model of its own if that can be scored, or if none can.
        self.singled_out = [member for member in data.members if member.test] or data.members
        left_out = [m.name for m in data.members if not m.test and self.singled_out[0].test]
        if left_out and not all(name.startswith("jstl") for name in self.chosen):
            say(f"no model of its own is trained for {', '.join(left_out)}, which cannot be scored")
        self.results: dict[str, dict[str, dict[str, float]]] = {}  # [pipeline][domain][measure]
        self.last_stage: dict[str, Classification] = {}
        self.joint = functools.cache(self._fit)  # a pipeline's network for all domains
        self.scores: Callable[[str], Tensor] = functools.cache(self._scores)

    def planned_steps(self) -> int:
        """Of the stages that train a whole network. Refitting a classifier takes little time."""
        joint = {name.removeprefix("ft-") for name in self.chosen} - {"individually"}
        stages = [(kind, self.data.classes) for kind in {"jstl", *joint}] if joint else []
        for kind in (name for name in self.chosen if not name.startswith("jstl")):
            stages += [(kind, member.classes) for member in self.singled_out]
        return sum(schedule(kind, classes, self.settings).steps for kind, classes in stages)

    def train(self, pipeline: str) -> None:
        if pipeline.startswith("jstl"):
            self.joint(pipeline)
            return
        for member in self.singled_out:
            self._fit(pipeline, member)

    def _guided_dropout(self, pipeline: str) -> DomainGuidedDropout:
        s, is_fine_tuning = self.settings, pipeline == "ft-jstl+dgd"
        scores = self.scores("jstl+dgd" if is_fine_tuning and not s.reuse_scores else "jstl")
        mode = "stochastic" if is_fine_tuning else "deterministic"
        return DomainGuidedDropout(
            scores, mode, s.temperature, normalize=True, convention=s.convention
        )

    def _fit(self, pipeline: str, only: Member | None = None) -> DgdNetwork:
        """Trains a pipeline's last stage, on all domains or on one, and first those that it needs."""
        s, members = self.settings, [only] if only else self.data.members
        name = f"{pipeline}-{only.name}" if only else pipeline
        classes = sum(member.classes for member in members)
        guided = self._guided_dropout(pipeline) if pipeline.endswith("+dgd") else None
        earlier = self.joint(STARTS_FROM[pipeline]) if pipeline in STARTS_FROM else None
        origin = "none" if self.run.has_checkpoint(name) else s.weights
        self.run.reseed(f"{name}/network")
        network = new_network(s, classes, origin) if earlier is None else copy.deepcopy(earlier)
        if pipeline.startswith("ft-"):
            network.fc8 = new_classifier(classes)
        network.dropout = guided or nn.Dropout(0.5)
        network.set_group_sizes(s.group_rows, s.embedding_group_rows)

        stage = Classification(
            name, pipeline, self.run.place(network), members, self.data, self.run
        )
        stage.is_shown = pipeline in (self.main, STARTS_FROM.get(self.main))
        stage.architecture = {"create": network_arguments(s, classes), "guided": None}
        if guided is not None:
            masks = {"mode": guided.mode, "convention": s.convention}
            stage.architecture["guided"] = {"domains": len(guided.scores), **masks}
        for key, value in self.run.fit(stage)[-1].items():
            if "/" in key:  # a record names a score DOMAIN/MEASURE
                domain, measure = key.rsplit("/", 1)
                self.results.setdefault(pipeline, {}).setdefault(domain, {})[measure] = value
        self.last_stage[pipeline] = stage
        if pipeline == self.main:
            self.run.final_stages.add(name)
        return network

    def _scores(self, pipeline: str) -> Tensor:
        """Each domain's impact scores on its validation images, for a joint pipeline's network."""
        network, data = self.joint(pipeline).eval(), self.data
        scores = ImpactAccumulator(len(data.members), method=self.settings.score_method)
        for member in data.members:
            classifier, first_label = network.fc8, 0
            if self.settings.score_head == "refit":
                name = f"head-{pipeline}-{member.name}"
                self.run.reseed(f"{name}/network")
                refit = HeadRefit(name, network, member, data, self.run)
                self.run.fit(refit)
                classifier, first_label = refit.classifier, member.first_label
            g = extract(data.loader, network, DgdNetwork.embed, member.validation_rows).relu()
            labels = torch.from_numpy(data.labels[member.validation_rows] - first_label)
            scores.update(g, classifier.weight, classifier.bias, labels.to(g.device), member.index)
        table = scores.scores()
        if pipeline == "jstl":
            drawn = table.cpu().numpy(), [member.name for member in data.members]
            self.run.draw("impact_scores.png", plot_sorted_scores, *drawn)
            self.run.draw("score_correlation.png", plot_score_correlation, *drawn)
        return table
