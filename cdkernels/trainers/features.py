"""Runs a network over whole splits, and scores retrieval with the result."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

import cdkernels
from cdkernels.data.image_set import Domain, ImageSet
from cdkernels.data.loaders import MemoryLoader
from cdkernels.data.pictures import PictureLoader
from cdkernels.trainers.settings import Settings

Place = Callable[[Any], Any]  # moves a batch to the network's device


class Feed:
    """An ImageSet with the loader that a recipe reads it through."""

    def __init__(self, images: ImageSet, settings: Settings) -> None:
        self.images = images
        self.batches: Callable[..., Iterator[Any]]
        if transform := settings.transform():
            self.batches = PictureLoader(images, transform, settings.workers).batches
        else:
            self.batches = MemoryLoader(images, settings.height, settings.width).batches
        self._batch_size = settings.test_batch_size

    @property
    def ids(self) -> np.ndarray:
        assert self.images.ids is not None
        return self.images.ids

    @torch.no_grad()
    def apply(
        self, function: Callable[[Any], Any], place: Place, rows: np.ndarray | None = None
    ) -> Tensor:
        """function(batch) for these rows, or all, in order and without augmentation."""
        rows = np.arange(len(self.images)) if rows is None else rows
        plan = np.split(rows, range(self._batch_size, len(rows), self._batch_size))
        batches = tqdm(
            self.batches(plan), "features", len(plan), leave=False, disable=None, delay=2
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

    def features(self, function: Callable[[Tensor], Any], place: Place) -> tuple[Tensor, Tensor]:
        return self.query.apply(function, place), self.gallery.apply(function, place)
