"""Every stage of Domain Guided Dropout is a classification, of one domain or of all."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from cdkernels.data.loading.loader import BatchPlan, augmented
from cdkernels.data.loading.samplers import shuffled_batches
from cdkernels.models.dgd import DgdNetwork, new_classifier
from cdkernels.nn.gather import GatherRows
from cdkernels.plots.figures import plot_history
from cdkernels.trainers.loop import Run
from cdkernels.trainers.methods.dgd.joint import JointSet, Member
from cdkernels.trainers.methods.dgd.schedule import make_optimizer, schedule
from cdkernels.trainers.runs.log import Record
from cdkernels.trainers.stage import Batch, CapturedTrunk, Epoch, Stage


class Classification(Stage):
    """Trains a network on some domains, pooled and shuffled, and scores it on each of them."""

    is_shown = False  # whether the run's pictures show this stage

    def __init__(
        self,
        name: str,
        kind: str,
        network: nn.Module,
        members: Sequence[Member],
        data: JointSet,
        run: Run,
    ) -> None:
        self.name, self.network, self.members = name, network, members
        self.data, self.run, self.settings = data, run, data.settings
        self.architecture: dict[str, Any] = {}
        self.schedule = schedule(kind, sum(member.classes for member in members), self.settings)
        self.epochs = -(-self.schedule.steps // self.settings.iters)
        self.steps = -(-self.schedule.steps // self.epochs)
        self.optimizer = make_optimizer(network, self.settings)

    def trunk(self) -> CapturedTrunk | None:
        if not isinstance(self.network, DgdNetwork):
            return None
        return CapturedTrunk([self.network.trunk], self.network.trunk, self.settings.batch_size)

    def begin_epoch(self, epoch: int, rng: np.random.Generator) -> Epoch:
        pool = np.concatenate([member.train_rows for member in self.members])
        rows = shuffled_batches(pool, self.steps, self.settings.batch_size, rng)
        labels = self.data.labels[rows] - self.members[0].first_label
        return Epoch(
            augmented(BatchPlan(self.data.loader, rows, rng)), [labels, self.data.domains[rows]]
        )

    def _logits(self, forward: nn.Module, images: Tensor, domains: Tensor) -> Tensor:
        return forward(images, domains)

    def losses(self, forward: nn.Module, batch: Batch, step: int) -> dict[str, Tensor]:
        images, labels, domains = batch
        logits, smoothing = self._logits(forward, images, domains), self.settings.label_smoothing
        return {"loss": cross_entropy(logits.float(), labels, label_smoothing=smoothing)}

    def rate_factor(self, step: int, group: dict[str, Any]) -> float:
        return self.schedule.factor(step / (self.epochs * self.steps))

    def evaluate(self, draw: bool) -> dict[str, float]:
        scores: dict[str, float] = {}
        for member in self.members:
            if (test := member.test) is None:
                continue
            masked_for = member.index if self.settings.masked_features else None
            features = test.features(
                self.network, call=lambda network, x, d=masked_for: network(x, d)
            )
            if draw and self.is_shown and not scores:
                self.run.draw("neighbours.png", test.plot, *features)
            own = test.score(*features, single_shot=True)
            scores |= {f"{member.name}/{measure}": value for measure, value in own.items()}
        return scores

    def draw_history(self, history: list[Record]) -> None:
        if self.is_shown:
            shown = [record for record in history if record["stage"] in ("jstl", self.name)]
            panels = {"Loss": ["loss"], "mAP": [f"{m.name}/mAP" for m in self.data.members]}
            self.run.draw("history.png", plot_history, shown, panels)


class HeadRefit(Classification):
    """A fresh classifier for one domain on a frozen network, whose loss the scores then measure."""

    batches = 0  # the run's plan leaves it out

    def __init__(
        self, name: str, frozen: DgdNetwork, member: Member, data: JointSet, run: Run
    ) -> None:
        self.frozen, self.classifier = frozen.eval(), new_classifier(member.classes)
        head = run.place(nn.Sequential(GatherRows(), nn.Dropout(0.5), self.classifier))
        super().__init__(name, "head", head, [member], data, run)

    def _logits(self, forward: nn.Module, images: Tensor, domains: Tensor) -> Tensor:
        with torch.no_grad():
            g = self.frozen.embed(images).relu()
        return forward(g)

    def evaluate(self, draw: bool) -> dict[str, float]:
        return {}
