"""Runs a network over whole splits, and scores retrieval with the result."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

import cdkernels
from cdkernels.data.image_set import Domain, ImageSet
from cdkernels.data.loaders import MemoryLoader
from cdkernels.trainers.settings import Settings


class Feed:
    """An ImageSet with the loader that a recipe reads it through."""

    def __init__(self, images: ImageSet, settings: Settings) -> None:
        self.images = images
        self.batches = MemoryLoader(images, settings.height, settings.width).batches
        self._batch_size = settings.test_batch_size

    @property
    def ids(self) -> np.ndarray:
        assert self.images.ids is not None
        return self.images.ids

    @torch.no_grad()
    def apply(self, function: Callable[[Tensor], Any], place: Callable[[Tensor], Tensor]) -> Tensor:
        """function(batch) for every image in order, without augmentation."""
        count = len(self.images)
        rows = np.split(np.arange(count), range(self._batch_size, count, self._batch_size))
        batches = tqdm(
            self.batches(rows), "features", len(rows), leave=False, disable=None, delay=2
        )
        return torch.cat([function(place(batch)) for batch in batches])


class RetrievalTest:
    """A domain's queries and gallery."""

    def __init__(self, domain: Domain, settings: Settings) -> None:
        self.query = Feed(domain.split("query", labelled=True), settings)
        self.gallery = Feed(domain.split("gallery", labelled=True), settings)

    def score(self, query: Tensor, gallery: Tensor, rerank: bool = False) -> dict[str, float]:
        cmc, mean_ap = cdkernels.evaluate_retrieval(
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

    def features(
        self, function: Callable[[Tensor], Any], place: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        return self.query.apply(function, place), self.gallery.apply(function, place)
