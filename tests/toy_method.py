"""The least that a method must supply: a linear embedding, trained with the triplet loss."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import nn

import cdkernels
from cdkernels.data.samplers import identity_batches
from cdkernels.trainers.features import Draw, Feed, augmented
from cdkernels.trainers.options import option
from cdkernels.trainers.reid import RetrievalMethod
from cdkernels.trainers.settings import Settings
from cdkernels.trainers.stage import Epoch, Stage


@dataclass(frozen=True, kw_only=True)
class ToySettings(Settings):
    method: ClassVar[str] = "toy"
    recipes: ClassVar[dict] = {"small": {"epochs": 1, "iters": 5}, "paper": {}}

    images: str = option("", "labelled data", is_data=True)


class Embedding(Stage):
    name, is_main = "toy", True

    def __init__(self, network, architecture, feed, settings):
        self.network, self.architecture, self.feed = network, architecture, feed
        self.epochs, self.steps = settings.epochs, settings.iters
        self.optimizer = torch.optim.Adam(network.parameters(), settings.lr)

    def begin_epoch(self, epoch, rng):
        rows = identity_batches(self.feed.ids, None, self.steps, 16, 4, rng)
        return Epoch(augmented(Draw(self.feed, rows, rng)), [self.feed.ids[rows]])

    def losses(self, forward, batch, step):
        return {"loss": cdkernels.TripletLoss(0.3)(forward(batch[0]), batch[1])}

    def rate_factor(self, step, group):
        return 1

    def evaluate(self, draw):
        return {}


class Toy(RetrievalMethod):
    settings = ToySettings

    def train(self, settings, data, open_run):
        feed = Feed(data["images"][0].split("train", labelled=True), settings)
        architecture, run = {"pixels": settings.height * settings.width}, open_run()
        run.reseed("network")
        stage = Embedding(run.place(self.rebuild(architecture)), architecture, feed, settings)
        return {"loss": run.fit(stage)[-1]["loss"]}

    def rebuild(self, architecture):
        return nn.Sequential(nn.Flatten(), nn.Linear(3 * architecture["pixels"], 8))
