"""AGRA's two stages: training on the source, then transfer to the target."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from cdkernels import _distributed
from cdkernels._errors import NotFiniteError
from cdkernels.data.loading.loader import BatchPlan, ImageLoader, augmented
from cdkernels.data.loading.samplers import shuffled_batches
from cdkernels.inference.evaluation import class_scores
from cdkernels.inference.extraction import extract
from cdkernels.models.agra import AgraNetwork
from cdkernels.nn.adversarial import (
    DomainDiscriminator,
    RandomProjection,
    cdan_loss,
    dann_loss,
    hafn_loss,
    prediction_entropy,
    reversal_strength,
    safn_loss,
)
from cdkernels.nn.banks import initialize_bank
from cdkernels.nn.gather import GatherRows
from cdkernels.plots.figures import plot_confusion, plot_history
from cdkernels.trainers.loop import Run
from cdkernels.trainers.methods.agra.settings import AgraSettings
from cdkernels.trainers.runs.log import Record
from cdkernels.trainers.shared.schedules import rise_and_fall
from cdkernels.trainers.stage import Batch, CapturedTrunk, Epoch, Stage

# The authors' base rate in the source stage, and the epochs after which it drops tenfold.
_SOURCE_RATES: dict[str, tuple[float, tuple[int, ...]]] = {
    "mobilenet": (1e-3, (20, 40, 60)),
    "vgg": (1e-3, (30, 60, 70)),
}
_RESNET_RATE = 1e-4, (20, 40)

PANELS = {
    "Accuracy": ["accuracy", "balanced_accuracy", "source_accuracy"],
    "Losses": ["ce", "local_ce", "adversarial", "afn"],
}


@dataclass
class Task:
    """What both stages work on. In the source-only arm the source stands in for the target."""

    run: Run
    settings: AgraSettings
    network: AgraNetwork
    description: dict[str, Any]
    source: ImageLoader
    target: ImageLoader
    source_test: ImageLoader | None
    target_test: ImageLoader | None

    def epoch_steps(self, iters: int, domains: int) -> int:
        most_images = max(len(loader.images) for loader in (self.source, self.target)[:domains])
        return iters or max(1, most_images // self.settings.batch_size)

    def planned_batches(self) -> int:
        s, domains = self.settings, 1 if self.settings.arm == "source-only" else 2
        on_source = s.source_epochs * self.epoch_steps(s.source_iters, 1)
        return on_source + domains * s.epochs * self.epoch_steps(s.iters, domains)

    def predict(self, loader: ImageLoader, domain: str) -> np.ndarray:
        logits = extract(loader, self.network, lambda network, *inputs: network(*inputs, domain)[1])
        return logits.argmax(1).cpu().numpy()


class Adversary(nn.Module):
    def __init__(self, width: int, classes: int, settings: AgraSettings) -> None:
        super().__init__()
        self.method, self.ramp_steps = settings.adversary, settings.ramp_steps
        self.projection = RandomProjection([width, classes]) if settings.random_layer else None
        joint_width = 1024 if self.projection else width * classes
        sizes = (width, 128) if self.method == "dann" else (joint_width, 512)
        self.discriminator = DomainDiscriminator(*sizes, dropout=settings.dropout)

    def forward(self, features: Tensor, logits: Tensor, step: int) -> Tensor:
        # The authors call the discriminator twice a step, so its reversal ramps twice as fast.
        slow, fast = (reversal_strength(t, max_iter=self.ramp_steps) for t in (step, 2 * step + 1))

        def judge(x: Tensor) -> Tensor:
            return self.discriminator(x, fast)

        if self.method == "dann":
            return dann_loss(features, judge)
        p = logits.float().softmax(1)
        entropy = prediction_entropy(p) if self.method == "cdan-e" else None
        return cdan_loss(
            features, p, judge, entropy=entropy, entropy_strength=slow, projection=self.projection
        )


class _AgraStage(Stage):
    network: AgraNetwork
    auxiliary: Adversary | None

    def __init__(self, task: Task, loaders: list[ImageLoader], iters: int, adapts: bool) -> None:
        self.task, self.network, self.settings = task, task.network, task.settings
        self.loaders, self.adapts, self.batches = loaders, adapts, len(loaders)
        self.steps = task.epoch_steps(iters, len(loaders))
        self.architecture = task.description | {"adapted": adapts}

    def trunk(self) -> CapturedTrunk:
        segments = [getattr(self.network, name) for name in self.network.stage_names]
        images = len(self.loaders) * self.settings.batch_size
        return CapturedTrunk(segments, nn.Sequential(*segments), images)

    def unused_parameters(self) -> list[nn.Parameter]:
        return self.network.unused_parameters()

    def _make_optimizer(self, lr: float, weight_decay: float) -> None:
        s = self.settings
        groups: list[dict[str, Any]] = [
            {"params": list(module.parameters()), "lr": lr * multiple}
            for module, multiple in self.network.rate_groups(s.head_lr_factor)
        ]
        if self.auxiliary is not None:
            groups.append({"params": self.auxiliary.parameters(), "lr": s.lr_ad, "adversary": True})
        if s.optimizer == "sgd":
            self.optimizer = torch.optim.SGD(groups, lr, s.momentum, weight_decay=2 * weight_decay)
        else:
            self.optimizer = torch.optim.Adam(
                groups, lr, (s.momentum, 0.999), weight_decay=weight_decay, fused=True
            )

    @torch.no_grad()
    def _sweep(self, rng: np.random.Generator) -> None:
        """Sets both banks from one augmented pass over each training set."""
        network, s = self.network.eval(), self.settings
        gather = GatherRows(_distributed.has_process_group())
        for loader, bank, domain in (
            (self.task.source, network.SourceMean, "source"),
            (self.task.target, network.TargetMean, "target" if self.adapts else "source"),
        ):
            count = len(loader.images)
            steps = max(1, count // s.batch_size)
            rows = shuffled_batches(np.arange(count), steps, s.batch_size, rng)
            parts = []
            for inputs in augmented(BatchPlan(loader, rows, rng)):
                f = network.features(*inputs)
                parts.append(gather(network.head(f, domain)[0] if s.compat else f))
            if not all(part.isfinite().all() for part in parts):
                raise NotFiniteError("the network's features are not finite")
            options = {
                "seed": int(rng.integers(2**31)),
                "recurrence_batch": s.batch_size if s.compat else None,
            }
            _distributed.on_rank_zero(initialize_bank, bank, torch.cat(parts), **options)
            bank.init(*_distributed.on_rank_zero(_statistics, bank))

    def begin_epoch(self, epoch: int, rng: np.random.Generator) -> Epoch:
        s = self.settings
        is_clustered_anew = s.bank == "cluster" and (epoch + 1) % 10 == 0
        if s.local and (epoch == 0 or is_clustered_anew):
            self._sweep(rng)
        plans = [
            shuffled_batches(np.arange(len(f.images)), self.steps, s.batch_size, rng)
            for f in self.loaders
        ]
        draws = [
            BatchPlan(loader, rows, rng) for loader, rows in zip(self.loaders, plans, strict=True)
        ]
        return Epoch(augmented(*draws), [self.task.source.ids[plans[0]]])

    def losses(self, forward: nn.Module, batch: Batch, step: int) -> dict[str, Tensor]:
        (images, landmarks, labels), s = batch, self.settings
        features, logits, local_logits = forward(
            images, landmarks, "both" if self.adapts else "source"
        )
        terms = {"ce": cross_entropy(logits[: len(labels)].float(), labels)}
        if local_logits is not None:
            terms["local_ce"] = cross_entropy(local_logits[: len(labels)].float(), labels)
        if s.afn and s.afn_method == "hafn":
            terms["afn"] = hafn_loss(features, s.afn_weight, s.radius)
        elif s.afn:
            terms["afn"] = safn_loss(features, s.afn_weight, s.delta_radius)
        if self.auxiliary is not None:
            terms["adversarial"] = self.auxiliary(features, logits, step)
        return {"loss": torch.stack(list(terms.values())).sum(), **terms}

    def evaluate(self, draw: bool) -> dict[str, float]:
        task, scores = self.task, {}
        if task.source_test is not None:
            is_right = task.predict(task.source_test, "source") == task.source_test.ids
            scores["source_accuracy"] = float(is_right.mean())
        if task.target_test is not None:
            predicted = task.predict(task.target_test, "target" if self.adapts else "source")
            outcome = task.target_test.ids, predicted, task.description["classes"]
            if draw:
                task.run.draw("confusion.png", plot_confusion, *outcome)
            target = class_scores(*outcome)
            scores |= {name: target[name] for name in ("accuracy", "recall", "balanced_accuracy")}
        return scores

    def draw_history(self, history: list[Record]) -> None:
        self.task.run.draw("history.png", plot_history, history, PANELS)


def _statistics(bank: nn.Module) -> list[Tensor]:
    return [value.cpu() for name, value in bank.state_dict().items() if name.startswith("running_")]


class SourceTraining(_AgraStage):
    name, rate_setting = "source", "source_lr"

    def __init__(self, task: Task) -> None:
        s = task.settings
        super().__init__(task, [task.source], s.source_iters, adapts=False)
        self.epochs = s.source_epochs
        rate, self.drops = _SOURCE_RATES.get(s.arch, _RESNET_RATE)
        self._make_optimizer(s.source_lr or rate, s.source_weight_decay)

    def rate_factor(self, step: int, group: dict[str, Any]) -> float:
        if self.settings.source_schedule == "one-cycle":
            return rise_and_fall(step / (self.epochs * self.steps))
        return 0.1 ** sum(step // self.steps >= drop for drop in self.drops)


class Transfer(_AgraStage):
    """The source-only arm takes the same steps without the target's batch."""

    is_main = True

    def __init__(self, task: Task) -> None:
        s, adapts = task.settings, task.settings.arm != "source-only"
        super().__init__(task, [task.source, task.target][: 1 + adapts], s.iters, adapts)
        self.name, self.epochs = s.arm, s.epochs
        if adapts and s.adversarial:
            task.run.reseed("discriminator")
            self.auxiliary = task.run.place(
                Adversary(task.network.width, task.network.fc.out_features, s)
            )
        self._make_optimizer(s.lr, s.weight_decay)

    @torch.no_grad()
    def _tie_domains(self) -> None:
        """Makes the target's side of the graph the mirror image of the source's.

        No class loss reaches the target's rows of the adjacency. Left to the adversarial loss, they
        can learn to replace a face by its source prototype, which fools any discriminator.
        """
        if self.settings.tie_domains and self.adapts and self.network.local:
            adjacency = self.network.GCN.InterAdjMatrix
            adjacency[6:] = adjacency[:6].roll(6, 1)
            self.network.TargetBN.weight.copy_(self.network.SourceBN.weight)
            self.network.TargetBN.bias.copy_(self.network.SourceBN.bias)

    def begin_epoch(self, epoch: int, rng: np.random.Generator) -> Epoch:
        plan = super().begin_epoch(epoch, rng)
        self._tie_domains()  # the first step has no step before it
        return plan

    def after_step(self) -> None:
        self._tie_domains()

    def rate_factor(self, step: int, group: dict[str, Any]) -> float:
        """The discriminator's rate also drops half way to the network's drop."""
        last = self.settings.step_size
        drops = [last / 2, last] if group.get("adversary") else [last]
        return 0.1 ** sum(step // self.steps >= drop for drop in drops)
