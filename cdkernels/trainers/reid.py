"""What the re-identification methods share: images in, features out, and retrieval scores."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

import cdkernels
from cdkernels.data.image_set import Domain
from cdkernels.trainers import processes
from cdkernels.trainers.features import Feed, Use
from cdkernels.trainers.method import Architecture, Method, S, Scores, Signature
from cdkernels.trainers.settings import Settings
from cdkernels.trainers.sheets import Cell, draw_sheet

if TYPE_CHECKING:
    from cdkernels.trainers.deployed import Deployed


class RetrievalTest:
    """A domain's queries and gallery."""

    def __init__(self, domain: Domain, settings: Settings, use: Use = "scoring") -> None:
        self.query = Feed(domain.split("query", labelled=True), settings, use)
        self.gallery = Feed(domain.split("gallery", labelled=True), settings, use)

    def features(self, network: nn.Module, **options: Any) -> tuple[Tensor, Tensor]:
        """`options` are those of `Feed.extract`."""
        return self.query.extract(network, **options), self.gallery.extract(network, **options)

    def score(self, query: Tensor, gallery: Tensor, rerank: bool = False) -> dict[str, float]:
        cmc, mean_ap = processes.on_first(
            cdkernels.evaluate_retrieval,
            query,
            gallery,
            self.query.ids,
            self.gallery.ids,
            self.query.images.cameras,
            self.gallery.images.cameras,
            rerank=rerank,
            progress=sys.stderr.isatty(),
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


class RetrievalMethod(Method[S]):
    """A method whose deployed network turns images into features."""

    def signature(self, settings: S, architecture: Architecture) -> Signature:
        def example(rows: int) -> tuple[Tensor, ...]:
            return (torch.rand(rows, 3, settings.height, settings.width),)

        return Signature(("images",), ("features",), example)

    def score(self, test: RetrievalTest, query: Tensor, gallery: Tensor, rerank: bool) -> Scores:
        return test.score(query, gallery, rerank)

    def evaluate(
        self, model: "Deployed", data: Domain, *, rerank: bool, plot: Path | None
    ) -> Scores:
        test = RetrievalTest(data, model.settings, "once")
        features = test.features(model.network, dtype=model.dtype)
        if plot:
            test.plot(plot, *features)
        return self.score(test, *features, rerank)
