"""Runs a network over whole splits, and scores retrieval with the result."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import cdkernels
from cdkernels._console import progress
from cdkernels.data.image_set import Domain, ImageSet
from cdkernels.data.samplers import augmentation_seeds
from cdkernels.trainers import processes
from cdkernels.trainers.plots import plot_neighbours
from cdkernels.trainers.settings import Settings

Place = Callable[[Any], Any]  # moves a batch to the network's device


@dataclass(frozen=True)
class Deployed:
    """A trained network for one domain, in eval mode. It gives features, or (features, logits)."""

    network: nn.Module
    settings: Settings
    device: torch.device
    classes: list[str] | None  # their names, for a classifier

    def place(self, x: Tensor) -> Tensor:
        return x.to(
            self.device,
            memory_format=torch.channels_last if x.dim() == 4 else torch.preserve_format,
        )


class Feed:
    """An ImageSet with the loader that a recipe reads it through."""

    def __init__(self, images: ImageSet, settings: Settings) -> None:
        self.images, self._loader = images, settings.loader(images)
        self._batch_size = settings.test_batch_size

    @property
    def ids(self) -> np.ndarray:
        assert self.images.ids is not None
        return self.images.ids

    def augmented(
        self, rows: np.ndarray, rng: np.random.Generator, parts: int = 1
    ) -> Iterator[Any]:
        """This process's share of each training batch, for `rows` as [steps, batch]."""
        seeds = augmentation_seeds(rows, rng)
        return self._loader.batches(processes.share(rows, parts), processes.share(seeds, parts))

    def inputs(self, rows: np.ndarray, place: Place) -> Iterator[tuple[Tensor, ...]]:
        """The network's arguments for these rows, batch by batch and without augmentation."""
        plan = np.split(rows, range(self._batch_size, len(rows), self._batch_size))
        for batch in progress(
            self._loader.batches(plan), "features", len(plan), leave=False, delay=2
        ):
            yield tuple(map(place, [batch] if isinstance(batch, Tensor) else batch))

    @torch.no_grad()
    def apply(
        self, function: Callable[..., Any], place: Place, rows: np.ndarray | None = None
    ) -> Tensor:
        """function(*inputs) for these rows, or all, in order. The processes share the work."""
        return processes.map_rows(
            lambda own: torch.cat([function(*inputs) for inputs in self.inputs(own, place)]),
            np.arange(len(self.images)) if rows is None else rows,
        )


class RetrievalTest:
    """A domain's queries and gallery."""

    def __init__(self, domain: Domain, settings: Settings) -> None:
        self.query = Feed(domain.split("query", labelled=True), settings)
        self.gallery = Feed(domain.split("gallery", labelled=True), settings)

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

    def features(self, function: Callable[[Tensor], Any], place: Place) -> tuple[Tensor, Tensor]:
        return self.query.apply(function, place), self.gallery.apply(function, place)

    def plot(self, path: Path, query: Tensor, gallery: Tensor) -> None:
        plot_neighbours(path, self.query.images, self.gallery.images, query, gallery)
