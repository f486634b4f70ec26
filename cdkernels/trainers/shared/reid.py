"""What the re-identification methods share: their settings, stage, test and final scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from cdkernels._console import say
from cdkernels._errors import InputError
from cdkernels.data.image_set import Domain
from cdkernels.data.summary import why_unscorable
from cdkernels.inference.evaluation import NoMatchError, RetrievalTest, Scores
from cdkernels.models.backbones import BACKBONES
from cdkernels.models.reid import ReidNetwork
from cdkernels.plots.figures import plot_history
from cdkernels.trainers.loop import Run
from cdkernels.trainers.options import option
from cdkernels.trainers.runs.log import Record
from cdkernels.trainers.runs.reports import mention_best_epoch
from cdkernels.trainers.settings import Settings
from cdkernels.trainers.shared.schedules import rise_hold_and_fall
from cdkernels.trainers.stage import CapturedTrunk, Stage


@dataclass(frozen=True, kw_only=True)
class ReidSettings(Settings):
    arch: str = option("small", f"small, {BACKBONES}", aliases=("-a",))
    preprocessing: str = option(
        "warp",
        "warp jitters small images; pad-crop flips, shifts and erases as the papers do; photograph "
        "does that with a shift in proportion to the size",
        choices=("warp", "pad-crop", "photograph"),
    )
    num_instances: int = option(4, "images per identity in a batch; 0 shuffles", least=0)
    step_size: int = option(
        6,
        "epochs between tenfold drops of the learning rate; with 0 it warms up, holds, and falls to 0",
        least=0,
    )

    @property
    def network_options(self) -> dict[str, Any]:
        sizes = {"height": self.height, "width": self.width, "group_size": self.group_rows}
        return {"arch": self.arch, **sizes, **self.trunk_options}

    def check_instances(self) -> None:
        if self.num_instances and self.batch_size % self.num_instances:
            raise InputError(
                f"`batch_size` {self.batch_size} is not a multiple of `num_instances` "
                f"{self.num_instances}"
            )


def retrieval_test_of(target: Domain, settings: Settings) -> RetrievalTest | None:
    has_test = "query" not in target.splits and target.has_labelled(target.test_name)
    if not (has_test or target.has_labelled("query", "gallery")):
        say(f"{target.path} has no labelled query and gallery, so it cannot be scored")
    elif has_test or not why_unscorable(target):  # that reason was said when it was read
        try:
            return RetrievalTest(target, settings.loading)
        except NoMatchError as error:
            say(f"{error}, so it cannot be scored")
    return None


def final_scores(run: Run, records: list[Record]) -> Scores:
    """The retrieval scores of the last epoch that has any, or else those that the stage began with."""
    records = records or run.history or [dict(run.start_scores, epoch=0)]
    mention_best_epoch(records, "mAP")
    last = next((record for record in reversed(records) if "mAP" in record), {})
    names = "mAP", "rank1", "rank5", "rank10", "mINP"  # format 2 has no mINP
    return {name: last[name] for name in names if name in last}


class ReidStage(Stage):
    """A stage that trains a `ReidNetwork` with Adam, and scores it on one test."""

    network: ReidNetwork
    panels: Sequence[tuple[str, Sequence[str]]]  # of history.png: titles and their logged values

    def __init__(
        self, run: Run, settings: ReidSettings, network: ReidNetwork, test: RetrievalTest | None
    ):
        self.run, self.network, self._test, self.settings = run, network, test, settings
        self.epochs, self.steps = settings.epochs, settings.iters
        trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.Adam(
            trained, settings.lr, weight_decay=settings.weight_decay, fused=True
        )

    def rate_factor(self, step: int, group: dict[str, Any]) -> float:
        if self.settings.step_size:
            return 0.1 ** (step // self.steps // self.settings.step_size)
        return rise_hold_and_fall(step / (self.epochs * self.steps))

    def trunk(self) -> CapturedTrunk:
        segments = [getattr(self.network, name) for name in self.network.stage_names]
        return CapturedTrunk(
            segments, self.network.trunk_output, self.batches * self.settings.batch_size
        )

    def unused_parameters(self) -> list[nn.Parameter]:
        return self.network.unused_parameters()

    def evaluate(self, draw: bool) -> dict[str, float]:
        if self._test is None:
            return {}
        features = self._test.features(self.network)
        if draw:
            self.run.draw("neighbours.png", self._test.plot, *features)
        return self._test.score(*features)

    def draw_history(self, history: list[Record]) -> None:
        self.run.draw("history.png", plot_history, history, dict(self.panels))
