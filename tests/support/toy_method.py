"""The least that a method must supply: a linear embedding, trained with the triplet loss."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import nn

import cdkernels
from cdkernels.data.loading.loader import BatchPlan, ImageLoader, augmented
from cdkernels.data.loading.samplers import identity_batches
from cdkernels.trainers.options import option
from cdkernels.trainers.registry import Method
from cdkernels.trainers.settings import Settings
from cdkernels.trainers.stage import Epoch, Stage


@dataclass(frozen=True, kw_only=True)
class ToySettings(Settings):
    method: ClassVar[str] = "toy"
    recipes: ClassVar[dict] = {"small": {"epochs": 1, "iters": 5}, "paper": {}}

    images: str = option("", "labelled data", is_data=True)


class Embedding(Stage):
    name, is_main = "toy", True

    def __init__(self, network, architecture, loader, settings):
        self.network, self.architecture, self.loader = network, architecture, loader
        self.epochs, self.steps = settings.epochs, settings.iters
        self.optimizer = torch.optim.Adam(network.parameters(), settings.lr)

    def begin_epoch(self, epoch, rng):
        rows = identity_batches(self.loader.ids, None, self.steps, 16, 4, rng)
        return Epoch(augmented(BatchPlan(self.loader, rows, rng)), [self.loader.ids[rows]])

    def losses(self, forward, batch, step):
        return {"loss": cdkernels.TripletLoss(0.3)(forward(batch[0]), batch[1])}

    def rate_factor(self, step, group):
        return 1

    def evaluate(self, draw):
        return {}


def toy_network(architecture):
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * architecture["pixels"], 8))


def train(settings, data, run):
    loader = ImageLoader(data["images"][0].split("train", labelled=True), settings.loading)
    architecture = {"pixels": settings.height * settings.width}
    run.open()
    run.reseed("network")
    stage = Embedding(run.place(toy_network(architecture)), architecture, loader, settings)
    return {"loss": run.fit(stage)[-1]["loss"]}


METHOD = Method(ToySettings, train)
