"""What the re-identification methods share: images in, features out, and retrieval scores."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

import cdkernels
from cdkernels._console import say
from cdkernels._errors import InputError
from cdkernels.data.image_set import Domain
from cdkernels.data.summary import why_unscorable, without_junk
from cdkernels.models.reid import ReidNetwork
from cdkernels.trainers import processes
from cdkernels.trainers.features import Feed, Use
from cdkernels.trainers.log import Record
from cdkernels.trainers.method import Architecture, Method, S, Scores, Signature
from cdkernels.trainers.plots import plot_history, try_drawing
from cdkernels.trainers.run import Run
from cdkernels.trainers.settings import Settings
from cdkernels.trainers.sheets import Cell, draw_sheet
from cdkernels.trainers.stage import Stage, Trunk

if TYPE_CHECKING:
    from cdkernels.trainers.deployed import Deployed


class RetrievalTest:
    """A domain's queries and gallery."""

    def __init__(self, domain: Domain, settings: Settings, use: Use = "scoring") -> None:
        query, gallery = (domain.split(name, labelled=True) for name in ("query", "gallery"))
        if reason := why_unscorable(domain):
            raise InputError(f"{domain.path} {reason}")
        self.query, self.gallery = (Feed(without_junk(x), settings, use) for x in (query, gallery))

    def features(self, network: nn.Module, **options: Any) -> tuple[Tensor, Tensor]:
        """`options` are those of `Feed.extract`."""
        return self.query.extract(network, **options), self.gallery.extract(network, **options)

    def score(self, query: Tensor, gallery: Tensor, rerank: bool | str = False) -> dict[str, float]:
        cmc, mean_ap = cdkernels.evaluate_retrieval(
            query,
            gallery,
            self.query.ids,
            self.gallery.ids,
            self.query.images.cameras,
            self.gallery.images.cameras,
            rerank=rerank,
            progress=sys.stderr.isatty(),
            group=processes.group(),
        )
        ranks = {f"rank{k}": float(cmc[min(k, len(cmc)) - 1]) for k in (1, 5, 10)}
        return {"mAP": float(mean_ap), **ranks}

    def plot(self, path: Path, query_features: Tensor, gallery_features: Tensor) -> None:
        """Eight queries beside their ten nearest gallery images, without those that scoring ignores."""
        queries, gallery = self.query.images, self.gallery.images
        rows = np.unique(np.linspace(0, len(queries) - 1, 8).astype(np.int64))
        orders = torch.cdist(query_features[rows], gallery_features).argsort(1).cpu().numpy()
        lines = []
        for row, order in zip(rows, orders, strict=True):
            same = self.gallery.ids == self.query.ids[row]
            if queries.cameras is not None and gallery.cameras is not None:
                order = order[~(same & (gallery.cameras == queries.cameras[row]))[order]]
            nearest = [
                Cell(gallery.picture(k), "royalblue" if same[k] else "orange") for k in order[:10]
            ]
            lines.append([Cell(queries.picture(row), "black"), *nearest])
        title = "Query, then its nearest gallery images (blue: same identity; orange: another)"
        draw_sheet(path, title, lines)


def test_of(target: Domain, settings: Settings) -> RetrievalTest | None:
    if not target.has_labelled("query", "gallery"):  # any other reason was said when it was read
        say(f"{target.path} has no labelled query and gallery, so it cannot be scored")
    return None if why_unscorable(target) else RetrievalTest(target, settings)


def final_scores(records: list[Record]) -> Scores:
    """The last epoch's. The best is only mentioned, since test labels picked it."""
    if not (scored := [record for record in records if "mAP" in record]):
        return {}
    best = max(scored, key=lambda record: record["mAP"])
    say(f"best epoch, picked with the target's test labels: {best['epoch']}, mAP {best['mAP']:.1%}")
    return {key: scored[-1][key] for key in ("mAP", "rank1", "rank5", "rank10")}


def retrieval_weights(network: nn.Module) -> dict[str, Tensor]:
    """Without what only training used. A ResNet's keys become torchvision's."""
    state = network.state_dict()
    stem = "conv." if "conv.conv1.weight" in state else ""
    used = {
        key: value for key, value in state.items() if not key.startswith(("idm", "classifier."))
    }
    return {key.removeprefix(stem): value for key, value in used.items()}


class ReidStage(Stage):
    """A stage that trains a `ReidNetwork` on `images` at each step, and scores it on one test."""

    network: ReidNetwork
    panels: Sequence[tuple[str, Sequence[str]]]  # of history.png: titles and their logged values

    def __init__(self, run: Run, network: ReidNetwork, test: RetrievalTest | None, images: int):
        self.run, self.network, self._test, self._images = run, network, test, images

    def trunk(self) -> Trunk:
        segments = [getattr(self.network, name) for name in self.network.stage_names]
        return Trunk(segments, self.network.trunk_output, self._images)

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


class RetrievalMethod(Method[S]):
    """A method whose deployed network turns images into features."""

    def signature(self, settings: S, architecture: Architecture) -> Signature:
        def example(rows: int) -> tuple[Tensor, ...]:
            return (torch.rand(rows, 3, settings.height, settings.width),)

        return Signature(("images",), ("features",), example)

    def score(
        self, test: RetrievalTest, query: Tensor, gallery: Tensor, rerank: bool | str
    ) -> Scores:
        return test.score(query, gallery, rerank)

    def evaluate(
        self, model: "Deployed", data: Domain, *, rerank: bool | str, plot: Path | None
    ) -> Scores:
        test = RetrievalTest(data, model.settings, "once")
        if rerank == "camera" and test.query.images.cameras is None:
            raise InputError(
                f"re-ranking by camera needs each image's camera; {data.path} gives none"
            )
        features = test.features(model.network, dtype=model.dtype)
        if plot:
            try_drawing(plot, test.plot, *features)
        return self.score(test, *features, rerank)
